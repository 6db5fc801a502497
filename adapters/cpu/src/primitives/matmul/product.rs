//! One thread's product of two matrices of f32 or f64.

use crate::primitives::tiling::Matrix;

/// `sums = alpha * a @ b + beta * sums`. With a `beta` of 0, `sums` is not read.
#[derive(Clone, Copy)]
pub struct Product {
    pub a: Matrix,
    pub b: Matrix,
    pub sums: Matrix,
    pub alpha: f64,
    pub beta: f64,
}

impl Product {
    pub fn transposed(self) -> Self {
        Self { a: self.b.transposed(), b: self.a.transposed(), sums: self.sums.transposed(), ..self }
    }
}
