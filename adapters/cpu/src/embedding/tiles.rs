//! Splits a row of any width into tiles whose sums stay in registers.
//!
//! A look-up mostly waits for its page and cache lines. The fewer instructions each takes, the more of them the
//! processor has in flight, so the loops over a tile are unrolled and hold nothing that can be decided outside them.

use super::rows::Weight;
use crate::simd::{CACHE_LINE, Memory, Vector, prefetch};

/// `N` vectors of columns, from `column` on. If `N` is 1, it may have only `count` of them.
#[derive(Clone, Copy)]
pub struct Tile<const N: usize> {
    column: usize,
    count: usize,
}

impl<const N: usize> Tile<N> {
    /// `row` need not be valid.
    #[inline(always)]
    pub fn prefetch<V: Vector, T>(self, row: *const T) {
        let (first, bytes) = (row.wrapping_add(self.column), N * V::LANES * size_of::<T>());
        for line in 0..bytes.div_ceil(CACHE_LINE) {
            prefetch(first.wrapping_byte_add(line * CACHE_LINE));
        }
        // A row need not start on a line.
        prefetch(first.wrapping_byte_add(bytes - 1));
    }

    /// # Safety
    /// `row` has the tile's columns, and `vector < N`.
    #[inline(always)]
    pub unsafe fn load<V: Memory<T>, T: Weight>(self, row: *const T, vector: usize) -> V {
        // SAFETY: the caller's promise.
        unsafe {
            let from = row.add(self.column + vector * V::LANES);
            if N == 1 && self.count < V::LANES { V::load_first(from, self.count) } else { V::load(from) }
        }
    }

    /// # Safety
    /// As for `load`.
    #[inline(always)]
    pub unsafe fn store<V: Memory<T>, T: Weight>(self, row: *mut T, vector: usize, value: V) {
        // SAFETY: the caller's promise.
        unsafe {
            let to = row.add(self.column + vector * V::LANES);
            if N == 1 && self.count < V::LANES { value.store_first(to, self.count) } else { value.store(to) }
        }
    }

    /// `sums += row * factor`.
    ///
    /// # Safety
    /// `row` has the tile's columns.
    #[inline(always)]
    pub unsafe fn add<V: Memory<T>, T: Weight>(self, sums: &mut [V; N], row: *const T, factor: f32) {
        for (vector, sum) in sums.iter_mut().enumerate() {
            // SAFETY: the caller's promise.
            *sum = unsafe { self.load::<V, T>(row, vector) }.mul_add(V::splat(factor), *sum);
        }
    }

    /// # Safety
    /// `row` has the tile's columns.
    #[inline(always)]
    pub unsafe fn store_all<V: Memory<T>, T: Weight>(self, row: *mut T, sums: &[V; N]) {
        for (vector, &sum) in sums.iter().enumerate() {
            // SAFETY: the caller's promise.
            unsafe { self.store(row, vector, sum) };
        }
    }
}

/// Work to do for each tile of rows of `T`.
pub trait Pass<T: Weight>: Copy {
    /// # Safety
    /// Every row that the pass uses has the tile's columns.
    unsafe fn run<V: Memory<T> + Memory<f32>, const N: usize>(self, tile: Tile<N>);
}

/// # Safety
/// Every row that the pass uses has `width` columns.
#[inline(always)]
pub unsafe fn for_each_tile<V: Memory<T> + Memory<f32>, T: Weight>(width: usize, pass: impl Pass<T>) {
    let mut column = 0;
    while column < width {
        let vectors = 1 << ((width - column) / V::LANES).clamp(1, 8).ilog2();
        let count = (width - column).min(vectors * V::LANES);
        // SAFETY: the tile lies within the width.
        unsafe {
            match vectors {
                8 => pass.run::<V, 8>(Tile { column, count }),
                4 => pass.run::<V, 4>(Tile { column, count }),
                2 => pass.run::<V, 2>(Tile { column, count }),
                _ => pass.run::<V, 1>(Tile { column, count }),
            }
        }
        column += count;
    }
}
