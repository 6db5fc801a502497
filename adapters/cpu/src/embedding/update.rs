//! Sums each row's gradients, and updates the row or stores the sum.

use super::rows::{self, Table, Terms, Weight, convert, prefetch_row, with_element};
use super::sort::Item;
use crate::simd::{self, Kernel, Memory, Simd, Vector, prefetch};
use opdock_sdk::embedding::Update;
use opdock_sdk::{DType, Tensor};
use std::marker::PhantomData;

/// How many look-ups ahead a row is fetched.
const PREFETCH_DISTANCE: usize = 8;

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
    with_element!(table.dtype, T => simd::run(Reduce { index, table, items, gradients, sink, element: PhantomData::<T> }));
}

/// The look-ups of one row.
#[derive(Clone, Copy)]
struct Run<'a> {
    /// They are the first `count` of these.
    items: &'a [Item],
    count: usize,
    gradients: *const f32,
    width: usize,
}

impl Run<'_> {
    #[inline(always)]
    fn gradient_of(self, item: &Item) -> *const f32 {
        self.gradients.wrapping_add(item.bag as usize * self.width)
    }

    #[inline(always)]
    fn ahead_of(&self, index: usize) -> &Item {
        &self.items[(index + PREFETCH_DISTANCE).min(self.items.len() - 1)]
    }
}

impl Terms<f32> for Run<'_> {
    #[inline(always)]
    fn count(self) -> usize {
        self.count
    }

    #[inline(always)]
    unsafe fn term(self, index: usize) -> Option<(*const f32, f32)> {
        Some((self.gradient_of(&self.items[index]), self.items[index].factor))
    }

    #[inline(always)]
    fn upcoming(self, index: usize) -> *const f32 {
        self.gradient_of(self.ahead_of(index))
    }
}

struct Reduce<'a, T> {
    index: usize,
    table: Table,
    items: &'a [Item],
    gradients: &'a [f32],
    sink: Sink<'a>,
    element: PhantomData<T>,
}

impl<T: Weight> Kernel for Reduce<'_, T> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self) {
        let Self { index, table, mut items, gradients, mut sink, .. } = self;
        let width = table.width;
        let mut scratch = vec![0.0; 2 * width];
        let (sum, unrounded) = scratch.split_at_mut(width);
        while let Some(first) = items.first() {
            let mut run = Run { items, count: 0, gradients: gradients.as_ptr(), width };
            let mut fetched = first.row;
            while run.count < items.len() && items[run.count].row == first.row {
                let upcoming = run.ahead_of(run.count).row;
                if let (Sink::Update(update), true) = (&sink, upcoming != fetched) {
                    prefetch_row(table.row::<T>(upcoming), width);
                    if let Some(states) = update.states {
                        prefetch(state_of(states[index], upcoming));
                    }
                    fetched = upcoming;
                }
                run.count += 1;
            }
            items = &items[run.count..];
            // SAFETY: the promise made to `reduce`; gradients and scratch rows are as wide as the table.
            unsafe {
                let gradient: &[f32] = if run.count == 1 && first.factor == 1.0 {
                    prefetch_row(run.upcoming(0), width);
                    &gradients[first.bag as usize * width..][..width]
                } else {
                    rows::sum::<S, f32>(run, sum);
                    sum
                };
                match &mut sink {
                    Sink::Update(update) => step::<S, T>(update, index, table, first.row, gradient, unrounded),
                    Sink::Store { rows, gradients, first_row, first_element } => {
                        rows.address::<i64>().add(*first_row).write(first.row.into());
                        gradients.address::<f32>().add(*first_element).copy_from(gradient.as_ptr(), width);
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
