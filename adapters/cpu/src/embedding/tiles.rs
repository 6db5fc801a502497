//! Splits a row of any width into tiles whose sums stay in registers.
//!
//! The loops over a tile are unrolled, and hold nothing that can be decided outside them.

use super::rows::Weight;
use crate::simd::{CACHE_LINE, Memory, Vector, prefetch, prefetch_to_level_2};

/// The most vectors in a tile: half of AVX2's registers.
const MAX_VECTORS: usize = 8;

/// `count` columns from `column` on, in `N` vectors. If they do not fill those, the last vector overlaps the one
/// before, so a pass must load all of a row's vectors before it stores any. Only a lone vector is partly empty.
#[derive(Clone, Copy)]
pub struct Tile<const N: usize> {
    column: usize,
    count: usize,
}

impl<const N: usize> Tile<N> {
    /// For a row that is already in a cache. It need not be valid.
    #[inline(always)]
    pub fn prefetch<V: Vector, T>(self, row: *const T) {
        self.for_each_line::<V, T>(row, prefetch);
    }

    /// For a row that comes from memory. It need not be valid.
    #[inline(always)]
    pub fn prefetch_to_level_2<V: Vector, T>(self, row: *const T) {
        self.for_each_line::<V, T>(row, prefetch_to_level_2);
    }

    #[inline(always)]
    fn for_each_line<V: Vector, T>(self, row: *const T, visit: impl Fn(*const T)) {
        let first = row.wrapping_add(self.column);
        for line in 0..(N * V::LANES * size_of::<T>()).div_ceil(CACHE_LINE) {
            visit(first.wrapping_byte_add(line * CACHE_LINE));
        }
        // A row need not start on a line.
        visit(first.wrapping_add(self.count - 1));
    }

    #[inline(always)]
    fn column_of<V: Vector>(self, vector: usize) -> usize {
        self.column + if N > 1 && vector == N - 1 { self.count - V::LANES } else { vector * V::LANES }
    }

    /// # Safety
    /// `row` has the tile's columns, and `vector < N`.
    #[inline(always)]
    pub unsafe fn load<V: Memory<T>, T: Weight>(self, row: *const T, vector: usize) -> V {
        // SAFETY: the caller's promise.
        unsafe {
            let from = row.add(self.column_of::<V>(vector));
            if N == 1 && self.count < V::LANES { V::load_first(from, self.count) } else { V::load(from) }
        }
    }

    /// # Safety
    /// As for `load`.
    #[inline(always)]
    unsafe fn store<V: Memory<T>, T: Weight>(self, row: *mut T, vector: usize, value: V) {
        // SAFETY: the caller's promise.
        unsafe {
            let to = row.add(self.column_of::<V>(vector));
            if N == 1 && self.count < V::LANES { value.store_first(to, self.count) } else { value.store(to) }
        }
    }

    /// # Safety
    /// `row` has the tile's columns.
    #[inline(always)]
    pub unsafe fn load_all<V: Memory<T>, T: Weight>(self, row: *const T) -> [V; N] {
        let mut values = [V::zero(); N];
        for (vector, value) in values.iter_mut().enumerate() {
            // SAFETY: the caller's promise.
            *value = unsafe { self.load(row, vector) };
        }
        values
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
        let left = (width - column).div_ceil(V::LANES);
        // Two stay for the last tile, so that its last vector has one to overlap.
        let vectors = if left <= MAX_VECTORS { left } else { MAX_VECTORS.min(left - 2) };
        let count = (width - column).min(vectors * V::LANES);
        // SAFETY: the tile lies within the width.
        unsafe {
            match vectors {
                1 => pass.run::<V, 1>(Tile { column, count }),
                2 => pass.run::<V, 2>(Tile { column, count }),
                3 => pass.run::<V, 3>(Tile { column, count }),
                4 => pass.run::<V, 4>(Tile { column, count }),
                5 => pass.run::<V, 5>(Tile { column, count }),
                6 => pass.run::<V, 6>(Tile { column, count }),
                7 => pass.run::<V, 7>(Tile { column, count }),
                _ => pass.run::<V, MAX_VECTORS>(Tile { column, count }),
            }
        }
        column += count;
    }
}
