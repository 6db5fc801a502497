//! Softmax, its logarithm, and their gradients.

use crate::ops::expect::{exactly, floats, known_flags};
use opdock_sdk::ops::*;
use opdock_sdk::{Registrar, Result, Tensor, ensure};

pub fn register(registrar: &mut Registrar) -> Result {
    registrar.define::<Softmax>(|_, args| validate("input", args.input, args.output, args.dimension, args.flags))?;
    registrar.define::<SoftmaxBackward>(|_, args| {
        validate("grad_input", args.grad_input, args.output, args.dimension, args.flags)?;
        exactly("grad_output", args.grad_output, args.output.dtype(), args.output.shape())
    })
}

fn validate(name: &str, input: &Tensor, output: &Tensor, dimension: i64, flags: i64) -> Result {
    floats(name, input, 1..=15)?;
    let is_widened = output.dtype() == input.dtype().statistics();
    exactly("output", output, if is_widened { output.dtype() } else { input.dtype() }, input.shape())?;
    let last = input.shape().len() as i64 - 1;
    ensure!((0..=last).contains(&dimension), "argument 'dimension': expected 0 to {last} for {input}, got {dimension}");
    known_flags(flags, OPDOCK_SOFTMAX_LOG)
}
