//! The tensors and counters of a program's call, as the operands of a nest of loops.

use super::nest::{Nest, Restrided, step_of};
use opdock_sdk::abi::*;
use opdock_sdk::ops::{Map, opdock_map_args};
use opdock_sdk::{List, Operator, Output, Result, Tensor};

/// Numbered in this order: inputs, outputs, counters.
pub struct Operands<'a> {
    args: opdock_map_args<'a>,
    /// The program's own, and then any that the operator adds.
    outputs: &'a [&'a Output],
    counters: &'a [i64],
    ndim: usize,
}

impl<'a> Operands<'a> {
    pub fn new(args: opdock_map_args<'a>, outputs: &'a [&'a Output]) -> Self {
        let counters = args.counters.map_or(&[][..], List::items);
        Self { args, outputs, counters, ndim: outputs[0].shape().len() }
    }

    pub fn count(&self) -> usize {
        self.tensor_count() + self.args.program.raw().counters as usize
    }

    fn tensor_count(&self) -> usize {
        self.args.inputs.len() + self.outputs.len()
    }

    fn tensor(&self, operand: usize) -> &'a Tensor {
        let inputs = self.args.inputs.items();
        inputs.get(operand).copied().unwrap_or_else(|| self.outputs[operand - inputs.len()])
    }

    pub fn step(&self, operand: usize, dim: usize) -> i64 {
        match operand.checked_sub(self.tensor_count()) {
            Some(counter) => self.counters[counter * (1 + self.ndim) + 1 + dim],
            None => step_of(self.tensor(operand), dim, self.ndim),
        }
    }

    /// Gives `run` the arguments over the loops of `nest`, with every one of `outputs`.
    ///
    /// # Safety
    /// `nest` was made from `step` over the call's shape. `output_shape` is its shape, with 1 where outputs do not move.
    pub unsafe fn over(
        &self,
        nest: &Nest,
        output_shape: &[i64],
        run: impl FnOnce(&opdock_map_args) -> Result,
    ) -> Result {
        let input_count = self.args.inputs.len();
        let tensors = Vec::from_iter((0..self.tensor_count()).map(|operand| {
            let shape = if operand < input_count { &*nest.shape } else { output_shape };
            // SAFETY: the loops visit the tensor's own elements, and the validator has checked their count.
            unsafe { Restrided::new(self.tensor(operand), shape, &nest.steps[operand]) }
        }));
        let mut inputs = [tensors[0].input(); OPDOCK_MAX_INPUTS as usize];
        let mut outputs = [self.outputs[0]; OPDOCK_MAX_OUTPUTS as usize];
        for (operand, tensor) in tensors.iter().enumerate() {
            match operand.checked_sub(input_count) {
                None => inputs[operand] = tensor.input(),
                // SAFETY: the operands after the inputs are outputs.
                Some(output) => outputs[output] = unsafe { tensor.output() },
            }
        }
        let mut counters = Vec::new();
        for (old, steps) in self.counters.chunks(1 + self.ndim).zip(&nest.steps[tensors.len()..]) {
            counters.push(old[0]);
            counters.extend_from_slice(steps);
        }
        run(&opdock_map_args {
            struct_size: Map::ARGS_SIZE,
            program: self.args.program,
            inputs: &List::new(&inputs[..input_count]),
            integers: Some(self.args.integers.unwrap_or(&List::new(&[]))),
            reals: Some(self.args.reals.unwrap_or(&List::new(&[]))),
            counters: Some(&List::new(&counters)),
            outputs: &List::new(&outputs[..self.outputs.len()]),
        })
    }
}
