//! SGD with rounding to nearest. It needs nothing of a whole row, so sums go from registers straight to the weights.

use super::rows::{Table, Weight, with_element};
use super::terms::{EMPTY_SUM, Terms};
use super::tiles::{Pass, Tile, for_each_tile};
use crate::simd::{self, Kernel, Memory, Simd};
use std::marker::PhantomData;

/// # Safety
/// As for `update::reduce`.
pub unsafe fn step(table: Table, terms: Terms, repeats: bool, learning_rate: f32) {
    with_element!(table.dtype, T => match repeats {
        true => simd::run(Step::<T, true> { table, terms, learning_rate, element: PhantomData }),
        false => simd::run(Step::<T, false> { table, terms, learning_rate, element: PhantomData }),
    });
}

#[derive(Clone, Copy)]
struct Step<'a, T, const REPEATS: bool> {
    table: Table,
    terms: Terms<'a>,
    learning_rate: f32,
    element: PhantomData<T>,
}

impl<T: Weight, const REPEATS: bool> Kernel for Step<'_, T, REPEATS> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(mut self) {
        while let Some(terms) = self.terms.take_burst() {
            // SAFETY: the promise made to `step`; gradients are as wide as the table.
            unsafe { for_each_tile::<T::Vector<S>, T>(self.table.width, Self { terms, ..self }) };
        }
    }
}

impl<T: Weight, const REPEATS: bool> Pass<T> for Step<'_, T, REPEATS> {
    #[inline(always)]
    unsafe fn run<V: Memory<T> + Memory<f32>, const N: usize>(self, tile: Tile<N>) {
        let Self { table, terms, learning_rate, .. } = self;
        terms.for_each_row_ahead(|row| tile.prefetch_to_level_2::<V, T>(table.row(row)));
        let (items, mut index) = (terms.items(), 0);
        while index < items.len() {
            let (row, mut sums) = (items[index].row, [V::splat(EMPTY_SUM); N]);
            // SAFETY: the caller's promise.
            unsafe {
                loop {
                    if REPEATS {
                        terms.prefetch_gradient::<V, N>(tile, index);
                    }
                    tile.add::<V, f32>(&mut sums, terms.gradient_of(&items[index]), items[index].factor);
                    index += 1;
                    if !REPEATS || index == items.len() || items[index].row != row {
                        break;
                    }
                }
                let weights = table.row::<T>(row);
                for (vector, sum) in sums.iter_mut().enumerate() {
                    *sum = sum.mul_add(V::splat(-learning_rate), tile.load(weights, vector));
                }
                tile.store_all(weights, &sums);
            }
        }
    }
}
