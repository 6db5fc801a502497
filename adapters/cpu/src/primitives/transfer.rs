//! Moves a matrix of a tensor's elements to and from a dense array of their widened type.

use super::element::{Stored, with_stored};
use super::tiling::{Matrix, Ramp};
use crate::simd::{self, Kernel, Simd};
use opdock_sdk::program::Element;

/// The columns that a transposition reads at once: no more than a cache has ways.
const STRIP: usize = 8;

/// Widens a matrix into a dense array.
///
/// # Safety
/// `from` is readable and has the type `element`. `to` is apart from it, and has room for as many widened elements.
pub unsafe fn load(element: Element, from: Matrix, to: *mut u8) {
    with_stored!(element, T => simd::run(Load::<T> { from: simplified(from), to: to.cast() }));
}

/// Narrows a dense array into a matrix.
///
/// # Safety
/// `to` is writable and has the type `element`. `from` is apart from it, and has as many widened elements.
pub unsafe fn store(element: Element, from: *const u8, to: Matrix) {
    with_stored!(element, T => simd::run(Store::<T> { from: from.cast(), to: simplified(to) }));
}

/// Writes a ramp's values to a dense array.
///
/// # Safety
/// `to` has room for the ramp's values.
pub unsafe fn count(ramp: Ramp, to: *mut i64) {
    simd::run(Count { ramp, to });
}

/// The same elements in the same order, as one row if they can be.
fn simplified(matrix: Matrix) -> Matrix {
    if matrix.columns == 1 {
        matrix.transposed()
    } else if matrix.row_step == matrix.column_step.wrapping_mul(matrix.columns as isize) {
        Matrix { rows: 1, columns: matrix.rows * matrix.columns, ..matrix }
    } else {
        matrix
    }
}

struct Load<T: Stored> {
    from: Matrix,
    to: *mut T::Wide,
}

impl<T: Stored> Kernel for Load<T> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self) {
        let Matrix { rows, columns, row_step, column_step, .. } = self.from;
        if row_step == 1 && column_step.unsigned_abs() > 1 && rows >= STRIP {
            // SAFETY: the promise made to `load`.
            return unsafe { self.transpose() };
        }
        for row in 0..rows {
            // SAFETY: the promise made to `load`.
            unsafe {
                let (from, to) = (self.from.at::<T>(row, 0), self.to.add(row * columns));
                match column_step {
                    1 => T::widen_run::<S>(from, to, columns),
                    0 => {
                        let value = (*from).widen();
                        for column in 0..columns {
                            *to.add(column) = value;
                        }
                    }
                    _ => {
                        for column in 0..columns {
                            *to.add(column) = (*from.offset(column as isize * column_step)).widen();
                        }
                    }
                }
            }
        }
    }
}

impl<T: Stored> Load<T> {
    /// Reads a few contiguous columns at a time. Read by rows, their cache lines might all fall in one set.
    ///
    /// # Safety
    /// As for `load`.
    #[inline(always)]
    unsafe fn transpose(&self) {
        let Matrix { rows, columns, .. } = self.from;
        let whole = columns - columns % STRIP;
        // SAFETY: the loops below keep to the rows and columns, which both sides have.
        let copy =
            |row, column| unsafe { *self.to.add(row * columns + column) = (*self.from.at::<T>(row, column)).widen() };
        for first in (0..whole).step_by(STRIP) {
            for row in 0..rows {
                (0..STRIP).for_each(|column| copy(row, first + column));
            }
        }
        for column in whole..columns {
            (0..rows).for_each(|row| copy(row, column));
        }
    }
}

struct Store<T: Stored> {
    from: *const T::Wide,
    to: Matrix,
}

impl<T: Stored> Kernel for Store<T> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self) {
        let Matrix { rows, columns, column_step, .. } = self.to;
        for row in 0..rows {
            // SAFETY: the promise made to `store`.
            unsafe {
                let (from, to) = (self.from.add(row * columns), self.to.at::<T>(row, 0));
                if column_step == 1 {
                    T::narrow_run::<S>(from, to, columns);
                    continue;
                }
                for column in 0..columns {
                    *to.offset(column as isize * column_step) = T::narrow(*from.add(column));
                }
            }
        }
    }
}

struct Count {
    ramp: Ramp,
    to: *mut i64,
}

impl Kernel for Count {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self) {
        let Ramp { start, rows, columns, row_step, column_step } = self.ramp;
        for row in 0..rows {
            let mut value = start.wrapping_add(row_step.wrapping_mul(row as i64));
            for column in 0..columns {
                // SAFETY: the promise made to `count`.
                unsafe { *self.to.add(row * columns + column) = value };
                value = value.wrapping_add(column_step);
            }
        }
    }
}
