//! Look-ups as terms of their rows' gradients, and ways to sum them.

use super::buffer::Shared;
use super::gradients::Gradients;
use super::lookahead::{self, BURST, DISTANCE};
use super::lookups::SKIPPED;
use super::rows::prefetch_row;
use super::sort::Item;
use super::tiles::{Pass, Tile, for_each_tile};
use crate::simd::{self, Kernel, Memory, Simd, Vector};

/// What a sum starts from. Unlike 0, it changes no number that is added to it, so a sum may be made in two stages.
pub const EMPTY_SUM: f32 = -0.0;
/// How many terms ahead a gradient is brought from a lower cache to the first.
const GRADIENT_LOOKAHEAD: usize = 8;

/// Those of `all` from `start` to `end`. The later ones are there to be fetched ahead.
#[derive(Clone, Copy)]
pub struct Terms<'a> {
    all: &'a [Item],
    start: usize,
    end: usize,
    gradients: Gradients,
    width: usize,
}

impl<'a> Terms<'a> {
    /// `gradients` has a row of `width` for each of the items' bags.
    pub fn new(items: &'a [Item], gradients: Gradients, width: usize) -> Self {
        Self { all: items, start: 0, end: items.len(), gradients, width }
    }

    #[inline(always)]
    pub fn items(self) -> &'a [Item] {
        &self.all[self.start..self.end]
    }

    /// Splits off at least `least` terms, or all, up to the end of a row's.
    #[inline(always)]
    pub fn take(&mut self, least: usize) -> Option<Self> {
        let Self { all, start, end, .. } = *self;
        if start == end {
            return None;
        }
        self.start = end.min(start + least);
        while self.start < end && all[self.start].row == all[self.start - 1].row {
            self.start += 1;
        }
        Some(Self { start, end: self.start, ..*self })
    }

    /// Splits off a burst of terms. If gradients come from memory, it fetches those of the terms `ahead` of them.
    #[inline(always)]
    pub fn take_burst(&mut self) -> Option<Self> {
        let burst = self.take(BURST)?;
        if self.gradients.are_cold {
            for item in burst.ahead() {
                prefetch_row(self.gradient_of(item), self.width);
            }
        }
        Some(burst)
    }

    /// The terms to fetch for, before these are added.
    #[inline(always)]
    fn ahead(self) -> &'a [Item] {
        &self.all[lookahead::before(self.start..self.end, 0..self.all.len())]
    }

    /// Visits the rows to fetch before this burst is added, each once: a line on its way is slow to ask for again.
    #[inline(always)]
    pub fn for_each_row_ahead(self, mut visit: impl FnMut(u32)) {
        // The terms that make a burst longer than `BURST` add no row.
        let (mut rows, mut count, mut last) = ([0; BURST + DISTANCE + 1], 0, SKIPPED);
        for item in self.ahead() {
            rows[count] = item.row;
            count += usize::from(item.row != last);
            last = item.row;
        }
        for &row in &rows[..count] {
            visit(row);
        }
    }

    #[inline(always)]
    pub fn gradient_of(self, item: &Item) -> *const f32 {
        self.gradients.row(item.bag)
    }

    /// Fetches the gradient of a term that follows the one at `index`.
    #[inline(always)]
    pub fn prefetch_gradient<V: Vector, const N: usize>(self, tile: Tile<N>, index: usize) {
        if let Some(item) = self.all.get(self.start + index + GRADIENT_LOOKAHEAD) {
            tile.prefetch::<V, f32>(self.gradient_of(item));
        }
    }

    /// The sum of all the terms. It is in `room`, unless it is one bag's gradient as that stands.
    ///
    /// # Safety
    /// The gradients have been written, `room` is as wide, and nothing else uses it.
    #[inline(always)]
    pub unsafe fn sum<S: Simd>(self, room: *mut f32) -> *const f32 {
        match self.items() {
            [only] if only.factor == 1.0 => self.gradient_of(only),
            _ => {
                // SAFETY: the caller's promise.
                unsafe { self.sum_into::<S>(room) };
                room
            }
        }
    }

    /// # Safety
    /// As for `sum`.
    #[inline(always)]
    pub unsafe fn sum_into<S: Simd>(self, room: *mut f32) {
        // SAFETY: the caller's promise.
        unsafe { for_each_tile::<S::F32, f32>(self.width, Sum(self, room)) };
    }

    /// Makes each row of `sums` the sum of the terms that name it, which may come in any order.
    ///
    /// # Safety
    /// The gradients have been written, `sums` has those rows, and nothing else uses it.
    pub unsafe fn sum_by_row(self, sums: Shared<f32>) {
        // SAFETY: the caller's promise.
        simd::run(SumByRow(self, unsafe { sums.filled(EMPTY_SUM) }.as_mut_ptr()));
    }
}

#[derive(Clone, Copy)]
struct Sum<'a>(Terms<'a>, *mut f32);

impl Pass<f32> for Sum<'_> {
    #[inline(always)]
    unsafe fn run<V: Memory<f32>, const N: usize>(self, tile: Tile<N>) {
        let (Self(terms, to), mut sums) = (self, [V::splat(EMPTY_SUM); N]);
        // SAFETY: the caller's promise.
        unsafe {
            for (index, item) in terms.items().iter().enumerate() {
                terms.prefetch_gradient::<V, N>(tile, index);
                tile.add::<V, f32>(&mut sums, terms.gradient_of(item), item.factor);
            }
            tile.store_all(to, &sums);
        }
    }
}

#[derive(Clone, Copy)]
struct SumByRow<'a>(Terms<'a>, *mut f32);

impl Kernel for SumByRow<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self) {
        let Self(mut terms, rows) = self;
        while let Some(burst) = terms.take_burst() {
            // SAFETY: the promise made to `sum_by_row`.
            unsafe { for_each_tile::<S::F32, f32>(terms.width, Self(burst, rows)) };
        }
    }
}

impl Pass<f32> for SumByRow<'_> {
    #[inline(always)]
    unsafe fn run<V: Memory<f32>, const N: usize>(self, tile: Tile<N>) {
        let Self(terms, rows) = self;
        for item in terms.items() {
            let row = rows.wrapping_add(item.row as usize * terms.width);
            // SAFETY: the caller's promise.
            unsafe {
                let mut sums = tile.load_all::<V, f32>(row);
                tile.add::<V, f32>(&mut sums, terms.gradient_of(item), item.factor);
                tile.store_all(row, &sums);
            }
        }
    }
}
