//! `map`: one shape for every tensor, in the order of the first output's memory.

use super::nest::{Nest, outermost_first};
use super::operands::Operands;
use opdock_sdk::Result;
use opdock_sdk::ops::opdock_map_args;

/// Gives `run` the simple form of a call that is not empty.
pub fn simplify(args: &opdock_map_args, run: impl FnOnce(&opdock_map_args) -> Result) -> Result {
    let first = args.outputs[0];
    let operands = Operands::new(*args, args.outputs);
    let order = outermost_first(0..first.shape().len(), |dim| first.strides()[dim]);
    let mut nest = Nest::new(operands.count());
    nest.append(first.shape(), &order, |operand, dim| operands.step(operand, dim));
    nest.add_loop_if_only(0);
    // SAFETY: the nest covers the outputs' shape, to which the inputs are broadcast.
    unsafe { operands.over(&nest, &nest.shape, run) }
}
