//! A few row vectors times a matrix, which is read once, in the order of its memory.

use super::product::Product;
use crate::simd::{self, Kernel, Memory, Real, Simd};
use std::marker::PhantomData;

/// How many columns are summed at once.
const WIDTH: usize = 512;
/// A lane sums this many terms before it starts afresh, which slows the growth of the error.
const TERMS: usize = 256;
/// With more rows, packing the matrix beats taking dot products.
const MOST_ROWS: usize = 4;
/// Independent sums, to hide the latency of an addition.
const CHAINS: usize = 4;

pub fn suits(product: &Product) -> bool {
    let Product { a, b, .. } = product;
    if has_dots(product) { a.rows <= MOST_ROWS.min(b.columns) } else { a.rows == 1 && b.column_step == 1 }
}

fn has_dots(Product { a, b, .. }: &Product) -> bool {
    a.column_step == 1 && b.row_step == 1
}

/// # Safety
/// As for `multiply::run`, and the product `suits`.
pub unsafe fn multiply<T: Real>(product: Product) {
    simd::run(Multiply::<T>(product, PhantomData));
}

struct Multiply<T>(Product, PhantomData<T>);

impl<T: Real> Kernel for Multiply<T> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self) {
        let Product { a, b, .. } = self.0;
        // SAFETY: the promise made to `multiply`.
        unsafe {
            if has_dots(&self.0) {
                for column in 0..b.columns {
                    for row in 0..a.rows {
                        self.finish(row, column, dot::<T, T::Vector<S>>(a.at(row, 0), b.at(0, column), a.columns));
                    }
                }
            } else {
                for first in (0..b.columns).step_by(WIDTH) {
                    self.sum_rows(first, WIDTH.min(b.columns - first));
                }
            }
        }
    }
}

impl<T: Real> Multiply<T> {
    /// # Safety
    /// The columns are in the product, which has one row, and whose `b` has contiguous rows.
    #[inline(always)]
    unsafe fn sum_rows(&self, first: usize, width: usize) {
        let Product { a, b, .. } = self.0;
        let mut totals = [T::default(); WIDTH];
        // SAFETY: every row is one of `b`, and every column is among the `width` from `first`.
        unsafe {
            for start in (0..b.rows).step_by(TERMS) {
                let mut sums = [T::default(); WIDTH];
                for row in start..b.rows.min(start + TERMS) {
                    let (factor, terms) = (*a.at::<T>(0, row), b.at::<T>(row, first));
                    for (column, sum) in sums[..width].iter_mut().enumerate() {
                        *sum = *sum + factor * *terms.add(column);
                    }
                }
                for (total, &sum) in totals.iter_mut().zip(&sums[..width]) {
                    *total = *total + sum;
                }
            }
            for (column, &total) in totals[..width].iter().enumerate() {
                self.finish(0, first + column, total);
            }
        }
    }

    /// # Safety
    /// The element is in the product.
    #[inline(always)]
    unsafe fn finish(&self, row: usize, column: usize, sum: T) {
        let Product { sums, alpha, beta, .. } = self.0;
        let place = sums.at::<T>(row, column);
        let scaled = T::from_f64(alpha) * sum;
        // SAFETY: the element is in `sums`, which is this thread's.
        unsafe { *place = if beta == 0.0 { scaled } else { scaled + T::from_f64(beta) * *place } };
    }
}

/// # Safety
/// Both have `count` elements.
#[inline(always)]
unsafe fn dot<T: Real, V: Memory<T>>(a: *const T, b: *const T, count: usize) -> T {
    let group = CHAINS * V::LANES;
    let mut total = V::zero();
    let mut done = 0;
    // SAFETY: every load ends within `count`.
    unsafe {
        while count - done >= group {
            let mut sums = [V::zero(); CHAINS];
            for _ in 0..TERMS.min((count - done) / group) {
                for sum in &mut sums {
                    *sum = V::load(a.add(done)).mul_add(V::load(b.add(done)), *sum);
                    done += V::LANES;
                }
            }
            total = total + ((sums[0] + sums[1]) + (sums[2] + sums[3]));
        }
        while done < count {
            let lanes = V::LANES.min(count - done);
            total = V::load_first(a.add(done), lanes).mul_add(V::load_first(b.add(done), lanes), total);
            done += lanes;
        }
    }
    total.sum()
}
