//! Runs a product with the routine that suits its shape.

use super::product::Product;
use super::vector;
use crate::simd::Real;
use opdock_sdk::program::Number;

/// The form of `matrixmultiply`'s functions: the sizes, and then each matrix with its two steps.
type Gemm<T> =
    unsafe fn(usize, usize, usize, T, *const T, isize, isize, *const T, isize, isize, T, *mut T, isize, isize);

/// # Safety
/// The matrices have the type `number` and sizes that agree. `sums` is apart from the others, and this thread's.
pub unsafe fn run(product: Product, number: Number) {
    // SAFETY: the caller's promise.
    unsafe {
        match number {
            Number::F64 => run_with(product, matrixmultiply::dgemm),
            _ => run_with(product, matrixmultiply::sgemm),
        }
    }
}

/// # Safety
/// As for `run`.
#[rustfmt::skip]
unsafe fn run_with<T: Real>(product: Product, gemm: Gemm<T>) {
    // `matrixmultiply` would pad a vector to a whole register tile.
    if let Some(product) = [product, product.transposed()].into_iter().find(vector::suits) {
        // SAFETY: the caller's promise.
        return unsafe { vector::multiply::<T>(product) };
    }
    let Product { a, b, sums, alpha, beta } = product;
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
