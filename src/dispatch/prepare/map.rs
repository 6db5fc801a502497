//! `map`: one shape for every tensor, in the order of the first output's memory.

use super::nest::{Nest, outermost_first};
use super::operands::Operands;
use super::target::Target;
use opdock_sdk::Result;
use opdock_sdk::ops::{Map, opdock_map_args};

pub fn run(target: &Target, args: &opdock_map_args) -> Result {
    let first = args.outputs[0];
    if first.is_empty() {
        return Ok(());
    }
    let operands = Operands::new(opdock_map_args { program: target.adapt(args.program)?, ..*args }, args.outputs);
    let order = outermost_first(0..first.shape().len(), |dim| first.strides()[dim]);
    let mut nest = Nest::new(operands.count());
    nest.append(first.shape(), &order, |operand, dim| operands.step(operand, dim));
    nest.have_more_than(0);
    // SAFETY: the nest covers the outputs' shape, to which the inputs are broadcast.
    unsafe { operands.over(&nest, &nest.shape, |simple| target.invoke::<Map>(simple)) }
}
