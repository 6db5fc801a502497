//! One thread's product of two matrices of f32 or f64.

use super::vector;
use crate::primitives::tiling::Matrix;
use crate::simd::Real;
use opdock_sdk::program::Number;

/// `sums = alpha * a @ b + beta * sums`. With a `beta` of 0, `sums` is not read.
#[derive(Clone, Copy)]
pub struct Product {
    pub a: Matrix,
    pub b: Matrix,
    pub sums: Matrix,
    pub alpha: f64,
    pub beta: f64,
}

/// The form of `matrixmultiply`'s functions: the sizes, and then each matrix with its two steps.
type Gemm<T> =
    unsafe fn(usize, usize, usize, T, *const T, isize, isize, *const T, isize, isize, T, *mut T, isize, isize);

impl Product {
    fn transposed(self) -> Self {
        Self { a: self.b.transposed(), b: self.a.transposed(), sums: self.sums.transposed(), ..self }
    }

    /// # Safety
    /// The matrices have the type `number` and sizes that agree. `sums` is apart from the others, and this thread's.
    pub unsafe fn run(self, number: Number) {
        // SAFETY: the caller's promise.
        unsafe {
            match number {
                Number::F64 => self.run_with(matrixmultiply::dgemm),
                _ => self.run_with(matrixmultiply::sgemm),
            }
        }
    }

    /// # Safety
    /// As for `run`.
    #[rustfmt::skip]
    unsafe fn run_with<T: Real>(self, gemm: Gemm<T>) {
        // `matrixmultiply` would pad a vector to a whole register tile.
        if let Some(product) = [self, self.transposed()].into_iter().find(vector::suits) {
            // SAFETY: the caller's promise.
            return unsafe { vector::multiply::<T>(product) };
        }
        let Self { a, b, sums, alpha, beta } = self;
        // SAFETY: the caller's promise.
        unsafe {
            gemm(
                a.rows, a.columns, b.columns,
                T::from_f64(alpha), a.start.cast(), a.row_step, a.column_step,
                b.start.cast(), b.row_step, b.column_step,
                T::from_f64(beta), sums.start.cast(), sums.row_step, sums.column_step,
            );
        }
    }
}
