//! Sums each row's gradients, and updates the row or stores the sum.

use super::buffer::{FLOATS_PER_LINE, Shared};
use super::job::Job;
use super::rows::{self, Table, Weight, convert, prefetch_row, with_element};
use super::sgd;
use super::terms::Terms;
use super::tiles::{Pass, Tile, for_each_tile};
use crate::simd::{self, Kernel, Memory, Simd, prefetch_to_level_2};
use opdock_sdk::Tensor;
use opdock_sdk::embedding::{Noise, Update, ValueType};
use std::marker::PhantomData;
use std::slice;

/// Where the sums go.
#[derive(Clone, Copy)]
pub enum Sink<'a> {
    Update(Update<'a>),
    Store { rows: &'a Tensor, gradients: &'a Tensor, first_row: usize, first_element: usize },
}

impl Sink<'_> {
    /// Where the sums go that follow `count` others.
    #[inline(always)]
    pub fn after(mut self, count: usize, width: usize) -> Self {
        if let Self::Store { first_row, first_element, .. } = &mut self {
            (*first_row, *first_element) = (*first_row + count, *first_element + count * width);
        }
        self
    }
}

/// The length of the scratch that `reduce` takes.
pub fn floats_needed(table: Table) -> usize {
    (2 * table.width).next_multiple_of(FLOATS_PER_LINE)
}

/// `terms` are look-ups of the job's table, with those of a row adjacent. Unless `repeats`, a row has only one.
///
/// # Safety
/// The terms' gradients have been written. Their rows lie in the table, and no other thread uses those or `scratch`.
/// A `Store` has room for them.
pub unsafe fn reduce(job: &Job, terms: Terms, repeats: bool, scratch: Shared<f32>, sink: Sink) {
    let Job { index, table, .. } = *job;
    match sink {
        // SAFETY: the caller's promise.
        Sink::Update(Update { states: None, noise: None, learning_rate, .. }) => unsafe {
            sgd::step(table, terms, repeats, learning_rate);
        },
        Sink::Update(update) => with_element!(table.dtype, T => {
            simd::run(Step { index, table, terms, update, scratch, element: PhantomData::<T> });
        }),
        Sink::Store { rows, gradients, first_row, first_element } => {
            let rows = rows.address::<i64>().wrapping_add(first_row);
            let gradients = gradients.address::<f32>().wrapping_add(first_element);
            simd::run(Store { terms, width: table.width, rows, gradients });
        }
    }
}

struct Store<'a> {
    terms: Terms<'a>,
    width: usize,
    rows: *mut i64,
    gradients: *mut f32,
}

impl Kernel for Store<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self) {
        let Self { mut terms, width, mut rows, mut gradients } = self;
        while let Some(mut burst) = terms.take_burst() {
            while let Some(run) = burst.take(1) {
                // SAFETY: the promise made to `reduce`.
                unsafe {
                    rows.write(run.items()[0].row.into());
                    run.sum_into::<S>(gradients);
                    (rows, gradients) = (rows.add(1), gradients.add(width));
                }
            }
        }
    }
}

/// Any optimizer and rounding.
struct Step<'a, T> {
    index: usize,
    table: Table,
    terms: Terms<'a>,
    update: Update<'a>,
    scratch: Shared<f32>,
    element: PhantomData<T>,
}

impl<T: Weight> Kernel for Step<'_, T> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self) {
        let Self { index, table, mut terms, update, scratch, .. } = self;
        let width = table.width;
        let states = update.states.map(|states| (states[index].address::<f32>(), states[index].strides()[0] as isize));
        let state_of = |row: u32| states.map(|(first, stride)| first.wrapping_offset(row as isize * stride));
        let noise = if size_of::<T>() == 2 { update.noise.map(|noise| noise.at(index as u64)) } else { None };
        let unrounded = noise.map(|_| scratch.nth(1, width).as_ptr());
        // The look-ups of a bag often have one gradient, whose mean square is then worked out once.
        let (mut last_sum, mut mean_square) = (std::ptr::null(), 0.0);
        while let Some(mut burst) = terms.take_burst() {
            burst.for_each_row_ahead(|row| {
                prefetch_row(table.row::<T>(row), width);
                if let Some(state) = state_of(row) {
                    prefetch_to_level_2(state);
                }
            });
            while let Some(run) = burst.take(1) {
                let row = run.items()[0].row;
                let (weights, mut rate) = (table.row::<T>(row), update.learning_rate);
                // SAFETY: the promise made to `reduce`, whose scratch has two rows. There is a state for each row.
                unsafe {
                    let sum = run.sum::<S>(scratch.as_ptr());
                    if let Some(state) = state_of(row) {
                        if sum != last_sum || sum == scratch.as_ptr() {
                            mean_square = rows::dot::<S, f32>(sum, slice::from_raw_parts(sum, width)) / width as f32;
                            last_sum = sum;
                        }
                        *state += mean_square;
                        rate /= (*state).sqrt() + update.eps;
                    }
                    for_each_tile::<T::Vector<S>, T>(width, Descend { weights, gradient: sum, rate, unrounded });
                    if let (Some(noise), Some(unrounded)) = (noise, unrounded) {
                        let is_f16 = table.dtype == ValueType::F16;
                        round(slice::from_raw_parts_mut(unrounded, width), noise.at(row.into()), is_f16);
                        convert::<T::Vector<S>, f32, T>(unrounded, weights, width, 1.0);
                    }
                }
            }
        }
    }
}

#[inline(always)]
fn round(values: &mut [f32], noise: Noise, is_f16: bool) {
    for (column, value) in values.iter_mut().enumerate() {
        let column = column as u32;
        *value = if is_f16 { noise.round_to_f16(*value, column) } else { noise.round_to_bf16(*value, column) };
    }
}

/// Works out `weights - rate * gradient`, and writes it to `unrounded`, or else to `weights`.
#[derive(Clone, Copy)]
struct Descend<T> {
    weights: *mut T,
    gradient: *const f32,
    rate: f32,
    unrounded: Option<*mut f32>,
}

impl<T: Weight> Pass<T> for Descend<T> {
    #[inline(always)]
    unsafe fn run<V: Memory<T> + Memory<f32>, const N: usize>(self, tile: Tile<N>) {
        let Self { weights, gradient, rate, unrounded } = self;
        // SAFETY: the caller's promise.
        unsafe {
            let mut values = tile.load_all::<V, T>(weights);
            tile.add::<V, f32>(&mut values, gradient, -rate);
            match unrounded {
                Some(unrounded) => tile.store_all(unrounded, &values),
                None => tile.store_all(weights, &values),
            }
        }
    }
}
