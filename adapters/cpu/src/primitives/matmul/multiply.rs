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
    // SAFETY: the routine is that of the matrices' type.
    unsafe {
        match number {
            Number::F64 => run_with(product, matrixmultiply::dgemm),
            Number::F32 => run_with(product, matrixmultiply::sgemm),
            Number::I64 | Number::I32 | Number::Bool => unreachable!("the library multiplies integers itself"),
        }
    }
}

/// # Safety
/// As for `run`.
#[rustfmt::skip]
unsafe fn run_with<T: Real>(product: Product, gemm: Gemm<T>) {
    // `matrixmultiply` would pad a vector to a whole register tile.
    if let Some(product) = [product, product.transposed()].into_iter().find(vector::suits) {
        // SAFETY: the product suits, and transposing it keeps its elements.
        return unsafe { vector::multiply::<T>(product) };
    }
    let Product { a, b, sums, alpha, beta } = product;
    // SAFETY: each matrix is given with its own sizes and steps, and only `sums` is written.
    unsafe {
        gemm(
            a.rows, a.columns, b.columns,
            T::from_f64(alpha), a.start.cast(), a.row_step, a.column_step,
            b.start.cast(), b.row_step, b.column_step,
            T::from_f64(beta), sums.start.cast(), sums.row_step, sums.column_step,
        );
    }
}
