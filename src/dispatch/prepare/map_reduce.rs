//! `map_reduce`: the kept dimensions and then the reduced ones, each in the order of the largest input's memory.

use super::nest::{Dims, Nest, outermost_first, step_of};
use super::operands::Operands;
use opdock_sdk::ops::{opdock_map_args, opdock_map_reduce_args};
use opdock_sdk::{List, Result};

/// Gives `run` the simple form of a call that is not empty.
pub fn simplify(args: &opdock_map_reduce_args, run: impl FnOnce(&opdock_map_reduce_args) -> Result) -> Result {
    let shape = Dims::from_iter(args.shape());
    let with_positions = args.positions.map(|positions| [args.outputs[0], positions]);
    let outputs = with_positions.as_ref().map_or(args.outputs.items(), |both| both);
    let operands = Operands::new(args.as_map(), outputs);
    let (nest, kept) = loops(args, &shape, &operands);

    let mut output_shape = nest.shape;
    output_shape[kept..].fill(1);
    let invoke = |simple: &opdock_map_args| {
        let (outputs, positions) = simple.outputs.split_at(args.outputs.len());
        run(&opdock_map_reduce_args {
            program: simple.program,
            inputs: simple.inputs,
            integers: simple.integers,
            reals: simple.reals,
            counters: simple.counters,
            dimensions: (1 << nest.shape.len()) - (1 << kept),
            outputs: &List::new(outputs),
            positions: positions.first().copied(),
            ..*args
        })
    };
    // SAFETY: the nest covers the call's shape, and outputs move only in the kept loops.
    unsafe { operands.over(&nest, &output_shape, invoke) }
}

/// The nest, and how many of its loops are kept.
fn loops(args: &opdock_map_reduce_args, shape: &[i64], operands: &Operands) -> (Nest, usize) {
    // The last of equals wins, so going backwards prefers the first.
    let largest = args.inputs.iter().rev().max_by_key(|input| input.len()).expect("the validator asks for an input");
    let memory_step = |dim| match step_of(largest, dim, shape.len()) {
        0 => i64::MAX,
        step => step,
    };
    let kept_dims = outermost_first((0..shape.len()).filter(|&dim| !args.reduces(dim)), memory_step);
    let reduced_dims = (0..shape.len()).filter(|&dim| args.reduces(dim));
    // Positions are counted in the caller's order.
    let reduced_dims = match args.positions {
        Some(_) => Dims::from_iter(reduced_dims),
        None => outermost_first(reduced_dims, memory_step),
    };

    let step = |operand, dim| operands.step(operand, dim);
    let mut nest = Nest::new(operands.count());
    nest.append(shape, &kept_dims, step);
    nest.add_loop_if_only(0);
    let kept = nest.shape.len();
    nest.append(shape, &reduced_dims, step);
    nest.add_loop_if_only(kept);
    (nest, kept)
}
