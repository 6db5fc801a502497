//! A call's sizes and steps. This is the host's side of kernels/matmul.cl.

use crate::kernels::target::first_element;
use opdock_sdk::ops::opdock_matmul_args;
use opdock_sdk::{Native, Tensor};

#[derive(Clone, Copy, Debug)]
pub struct Operand {
    pub buffer: Native,
    pub start: i64,
    pub batch_steps: [i64; 2],
    pub row_step: i64,
    pub column_step: i64,
}

impl Operand {
    pub const ABSENT: Self =
        Self { buffer: std::ptr::null_mut(), start: 0, batch_steps: [0; 2], row_step: 0, column_step: 0 };

    fn of(tensor: &Tensor) -> Self {
        let steps = tensor.strides();
        let (buffer, start) = (tensor.start().base, first_element(tensor));
        Self { buffer, start, batch_steps: [steps[0], steps[1]], row_step: steps[2], column_step: steps[3] }
    }

    fn transposed(self) -> Self {
        Self { row_step: self.column_step, column_step: self.row_step, ..self }
    }

    pub fn words(&self) -> [i64; 5] {
        [self.start, self.batch_steps[0], self.batch_steps[1], self.row_step, self.column_step]
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Product {
    pub batch: [u64; 2],
    pub rows: u64,
    pub columns: u64,
    pub depth: u64,
    pub a: Operand,
    pub b: Operand,
    pub c: Option<Operand>,
    pub output: Operand,
    pub alpha: f64,
    pub beta: f64,
}

impl Product {
    pub fn of(args: &opdock_matmul_args) -> Self {
        let size = |dim: usize| args.output.shape()[dim] as u64;
        Self {
            batch: [size(0), size(1)],
            rows: size(2),
            columns: size(3),
            depth: args.a.shape()[3] as u64,
            a: Operand::of(args.a),
            b: Operand::of(args.b),
            c: args.c.map(Operand::of),
            output: Operand::of(args.output),
            alpha: args.alpha,
            beta: args.beta,
        }
    }

    /// The same call, with rows and columns in each other's roles.
    pub fn transposed(self) -> Self {
        Self {
            rows: self.columns,
            columns: self.rows,
            a: self.b.transposed(),
            b: self.a.transposed(),
            c: self.c.map(Operand::transposed),
            output: self.output.transposed(),
            ..self
        }
    }

    pub fn matrices(&self) -> u64 {
        self.batch[0] * self.batch[1]
    }

    /// The number of the output's elements.
    pub fn elements(&self) -> u64 {
        self.matrices() * self.rows * self.columns
    }

    /// The plain sums, written to `buffer` in row-major order.
    pub fn summed_into(self, buffer: Native) -> Self {
        let row_step = self.columns as i64;
        let matrix = (self.rows * self.columns) as i64;
        let batch_steps = [matrix * self.batch[1] as i64, matrix];
        Self {
            c: None,
            output: Operand { buffer, start: 0, batch_steps, row_step, column_step: 1 },
            alpha: 1.0,
            ..self
        }
    }
}
