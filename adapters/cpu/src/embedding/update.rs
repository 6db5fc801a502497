//! Sums each row's gradients, and updates the row or stores the sum.

use super::rows::{self, Table, Weight, convert, prefetch_row, with_element};
use super::sort::Item;
use super::tiles::{Pass, Tile, for_each_tile};
use crate::simd::{self, Kernel, Memory, Simd, Vector, prefetch};
use opdock_sdk::embedding::Update;
use opdock_sdk::{DType, Tensor};
use std::marker::PhantomData;

/// How many look-ups ahead a row is fetched.
const PREFETCH_DISTANCE: usize = 12;
/// How many look-ups one tile takes before the next does, while their pages are still mapped.
const BLOCK: usize = 256;

/// Where the sums go.
#[derive(Clone, Copy)]
pub enum Sink<'a> {
    Update(Update<'a>),
    Store { rows: &'a Tensor, gradients: &'a Tensor, first_row: usize, first_element: usize },
}

/// `items` are sorted look-ups of `table`, which is the call's `index`th, and `gradients` has a row for each bag.
///
/// # Safety
/// The items' rows lie in the table and no other thread uses them. A `Store` has room for them.
pub unsafe fn reduce(index: usize, table: Table, items: &[Item], gradients: &[f32], sink: Sink) {
    let terms = Terms { items, count: items.len(), gradients: gradients.as_ptr(), width: table.width };
    with_element!(table.dtype, T => match sink {
        Sink::Update(Update { states: None, noise: None, learning_rate, .. }) => {
            simd::run(PlainSgd { table, terms, learning_rate, element: PhantomData::<T> });
        }
        _ => simd::run(ByRow { index, table, terms, sink, element: PhantomData::<T> }),
    });
}

/// The first `count` of `items`. The rest are there to be fetched ahead.
#[derive(Clone, Copy)]
struct Terms<'a> {
    items: &'a [Item],
    count: usize,
    gradients: *const f32,
    width: usize,
}

impl<'a> Terms<'a> {
    /// Splits off at least `least` terms, or all, up to the end of a row's.
    #[inline(always)]
    fn take(&mut self, least: usize) -> Self {
        let (items, mut count) = (self.items, least.min(self.count));
        while count < self.count && items[count].row == items[count - 1].row {
            count += 1;
        }
        (self.items, self.count) = (&items[count..], self.count - count);
        Self { items, count, ..*self }
    }

    #[inline(always)]
    fn gradient_of(self, item: &Item) -> *const f32 {
        self.gradients.wrapping_add(item.bag as usize * self.width)
    }

    #[inline(always)]
    fn ahead_of(self, index: usize) -> &'a Item {
        self.items.get(index + PREFETCH_DISTANCE).unwrap_or(&Item { row: 0, bag: 0, factor: 0.0 })
    }
}

/// SGD with rounding to nearest needs nothing of a whole row, so its sums go from registers straight to the weights.
#[derive(Clone, Copy)]
struct PlainSgd<'a, T> {
    table: Table,
    terms: Terms<'a>,
    learning_rate: f32,
    element: PhantomData<T>,
}

impl<T: Weight> Kernel for PlainSgd<'_, T> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(mut self) {
        while self.terms.count > 0 {
            let block = Self { terms: self.terms.take(BLOCK), ..self };
            // SAFETY: the promise made to `reduce`; gradients are as wide as the table.
            unsafe { for_each_tile::<T::Vector<S>, T>(self.table.width, block) };
        }
    }
}

impl<T: Weight> Pass<T> for PlainSgd<'_, T> {
    #[inline(always)]
    unsafe fn run<V: Memory<T> + Memory<f32>, const N: usize>(self, tile: Tile<N>) {
        let Self { table, terms, learning_rate, .. } = self;
        let (items, mut index) = (&terms.items[..terms.count], 0);
        while index < items.len() {
            let (row, mut sums) = (items[index].row, [V::zero(); N]);
            // SAFETY: the caller's promise.
            unsafe {
                while index < items.len() && items[index].row == row {
                    tile.prefetch::<V, T>(table.row(terms.ahead_of(index).row));
                    tile.prefetch::<V, f32>(terms.gradient_of(terms.ahead_of(index)));
                    tile.add::<V, f32>(&mut sums, terms.gradient_of(&items[index]), items[index].factor);
                    index += 1;
                }
                let weights = table.row::<T>(row);
                for (vector, sum) in sums.iter().enumerate() {
                    tile.store(weights, vector, sum.mul_add(V::splat(-learning_rate), tile.load(weights, vector)));
                }
            }
        }
    }
}

/// Sums the terms into a row of scratch.
#[derive(Clone, Copy)]
struct Sum<'a>(Terms<'a>, *mut f32);

impl Pass<f32> for Sum<'_> {
    #[inline(always)]
    unsafe fn run<V: Memory<f32>, const N: usize>(self, tile: Tile<N>) {
        let (Self(terms, to), mut sums) = (self, [V::zero(); N]);
        // SAFETY: the caller's promise.
        unsafe {
            for (index, item) in terms.items[..terms.count].iter().enumerate() {
                tile.prefetch::<V, f32>(terms.gradient_of(terms.ahead_of(index)));
                tile.add::<V, f32>(&mut sums, terms.gradient_of(item), item.factor);
            }
            tile.store_all(to, &sums);
        }
    }
}

/// Passes each row's whole sum to any sink.
struct ByRow<'a, T> {
    index: usize,
    table: Table,
    terms: Terms<'a>,
    sink: Sink<'a>,
    element: PhantomData<T>,
}

impl<T: Weight> Kernel for ByRow<'_, T> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self) {
        let Self { index, table, mut terms, mut sink, .. } = self;
        let width = table.width;
        let mut scratch = vec![0.0; 2 * width];
        let (sum, unrounded) = scratch.split_at_mut(width);
        while terms.count > 0 {
            let run = terms.take(1);
            let row = run.items[0].row;
            // SAFETY: the promise made to `reduce`; gradients and scratch rows are as wide as the table.
            unsafe {
                for_each_tile::<S::F32, f32>(width, Sum(run, sum.as_mut_ptr()));
                match &mut sink {
                    Sink::Update(update) => {
                        for term in run.count.saturating_sub(PREFETCH_DISTANCE)..run.count {
                            prefetch_row(table.row::<T>(run.ahead_of(term).row), width);
                            if let Some(states) = update.states {
                                prefetch(state_of(states[index], run.ahead_of(term).row));
                            }
                        }
                        step::<S, T>(update, index, table, row, sum, unrounded);
                    }
                    Sink::Store { rows, gradients, first_row, first_element } => {
                        rows.address::<i64>().add(*first_row).write(row.into());
                        gradients.address::<f32>().add(*first_element).copy_from(sum.as_ptr(), width);
                        (*first_row, *first_element) = (*first_row + 1, *first_element + width);
                    }
                }
            }
        }
    }
}

#[inline(always)]
fn state_of(states: &Tensor, row: u32) -> *mut f32 {
    states.address::<f32>().wrapping_offset(row as isize * states.strides()[0] as isize)
}

/// One optimizer step for one row.
///
/// # Safety
/// `row` lies in the table, no other thread uses it, and both slices are as wide as it.
#[inline(always)]
unsafe fn step<S: Simd, T: Weight>(
    update: &Update,
    index: usize,
    table: Table,
    row: u32,
    gradient: &[f32],
    unrounded: &mut [f32],
) {
    let (weights, mut rate) = (table.row::<T>(row), update.learning_rate);
    // SAFETY: the caller's promise, and there is a state for each row.
    unsafe {
        if let Some(states) = update.states {
            let state = state_of(states[index], row);
            *state += rows::dot::<S, f32>(gradient.as_ptr(), gradient) / table.width as f32;
            rate /= (*state).sqrt() + update.eps;
        }
        let Some(noise) = update.noise.filter(|_| size_of::<T>() == 2) else {
            return descend::<T::Vector<S>, T, T>(weights, gradient, rate, weights);
        };
        descend::<T::Vector<S>, T, f32>(weights, gradient, rate, unrounded.as_mut_ptr());
        let (noise, is_f16) = (noise.at(index as u64).at(row.into()), table.dtype == DType::F16);
        for (column, value) in unrounded.iter_mut().enumerate() {
            let column = column as u32;
            *value = if is_f16 { noise.round_to_f16(*value, column) } else { noise.round_to_bf16(*value, column) };
        }
        convert::<T::Vector<S>, f32, T>(unrounded.as_ptr(), weights, table.width, 1.0);
    }
}

/// `to = from - rate * gradient`.
///
/// # Safety
/// Both rows are as wide as `gradient`.
#[inline(always)]
unsafe fn descend<V, From, To>(from: *const From, gradient: &[f32], rate: f32, to: *mut To)
where
    V: Vector<Scalar = f32> + Memory<From> + Memory<To> + Memory<f32>,
    From: Weight,
    To: Weight,
{
    let (factor, width, gradient, mut column) = (V::splat(-rate), gradient.len(), gradient.as_ptr(), 0);
    // SAFETY: the caller's promise.
    unsafe {
        while column + V::LANES <= width {
            V::load(gradient.add(column)).mul_add(factor, V::load(from.add(column))).store(to.add(column));
            column += V::LANES;
        }
        if column < width {
            let count = width - column;
            let old = V::load_first(from.add(column), count);
            V::load_first(gradient.add(column), count).mul_add(factor, old).store_first(to.add(column), count);
        }
    }
}
