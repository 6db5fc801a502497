//! `map_reduce`. With too few results to keep the device busy, each is split, and a second launch merges the parts.
//! The split depends only on the call and the device, so every run gives the same bits.

mod plan;
mod reduction;

use super::grid::{Attempt, with_largest_group};
use super::nest::{Launch, Nest, Operand, Order};
use super::target::Target;
use opdock_sdk::compose::Combine;
use opdock_sdk::ops::opdock_map_reduce_args;
use opdock_sdk::program::{Builder, Element, Program};
use opdock_sdk::{Call, Result};
use plan::{Method, Plan};
use reduction::{Positions, Reduction};

/// The bytes of the widest result.
const WORD: u64 = 8;

pub fn map_reduce(call: &Call, args: &opdock_map_reduce_args) -> Result {
    let target = Target::of(call)?;
    target.check_f64(args.program.uses_f64())?;
    let nest = Nest::new(&args.as_map(), args.inputs[0].shape(), args.positions.map(|positions| &**positions));
    let reduction = Reduction {
        combine: Combine::new(args.reduction).expect("the validator accepts no other reduction"),
        positions: if args.positions.is_some() { Positions::Counted } else { Positions::None },
        kept: args.dimensions.trailing_zeros() as usize,
    };
    reduce(&target, &nest, reduction, true)
}

fn reduce(target: &Target, nest: &Nest, reduction: Reduction, may_split: bool) -> Result {
    with_largest_group(target.properties, |group| {
        let plan = Plan::new(target.properties, nest, reduction, group, may_split);
        if plan.method == Method::Groups {
            let totals_bytes = WORD * (nest.output_count * group) as u64;
            if let Some(refusal) = Attempt::refuse_local(target.properties, totals_bytes, group) {
                return Ok(refusal);
            }
        }
        if plan.splits.groups == 1 {
            launch(target, nest, reduction, &plan, 0)
        } else {
            split(target, nest, reduction, &plan)
        }
    })
}

/// Launches the plan. Dimension 1 of the grid has the splits, whose results lie `split_step` elements apart.
fn launch(target: &Target, nest: &Nest, reduction: Reduction, plan: &Plan, split_step: u64) -> Result<Attempt> {
    let (kept, rank) = (reduction.kept, nest.shape.len());
    let fields =
        [kept as u64 + 1, plan.units, plan.shares.each, plan.steps, plan.splits.each, split_step, plan.cut, plan.order];
    let launch = Launch {
        kernel: plan.method.kernel(),
        variant: reduction.variant(),
        order: Order::new(kept - 1, rank - 1, (0..kept).rev().chain((kept..rank).rev())),
        plan: &fields,
        groups: [plan.shares.groups, plan.splits.groups],
        group: plan.group,
    };
    // SAFETY: the plan's units and steps cover the nest, and with several splits the outputs have room for each.
    unsafe {
        nest.launch(target, launch, |source| {
            reduction.define(source, nest.program);
            plan.method.append(source, nest);
        })
    }
}

/// Reduces each split into scratch memory, and then reduces those results into the outputs.
fn split(target: &Target, nest: &Nest, reduction: Reduction, plan: &Plan) -> Result<Attempt> {
    let kept = reduction.kept;
    let splits = plan.splits.groups;
    let results = nest.count(0..kept);
    let merging_program = merging_program(target, nest.program, reduction)?;
    let scratch = target.call.scratch((WORD * results * splits) as usize * nest.output_count)?;

    // The parts are row-major over the splits and then the kept dimensions.
    let mut written_steps = vec![0; nest.shape.len()];
    opdock_sdk::row_major_strides(&nest.shape[..kept], &mut written_steps[..kept]);
    let read_steps = [&written_steps[..kept], &[results as i64]].concat();
    let parts = |steps| {
        let buffer = scratch.base();
        (0..).zip(merging_program.loads()).map(move |(slot, load)| {
            let start = slot * WORD / load.dtype.size() as u64 * results * splits;
            Operand { buffer, start: start as i64, steps }
        })
    };

    let merging_shape = [&nest.shape[..kept], &[splits as i64]].concat();
    let merging_nest = Nest {
        program: merging_program,
        shape: &merging_shape,
        operands: parts(&read_steps).chain(nest.outputs().iter().copied()).collect(),
        output_count: nest.output_count,
        integers: &[],
        reals: &[],
    };
    let mut splitting_nest = Nest { operands: nest.operands.clone(), ..*nest };
    splitting_nest.operands.splice(nest.inputs().len()..nest.tensors().len(), parts(&written_steps));
    if let refusal @ Attempt::NeedsSmallerGroup(_) = launch(target, &splitting_nest, reduction, plan, results)? {
        return Ok(refusal);
    }

    let positions = if reduction.positions == Positions::None { Positions::None } else { Positions::Given };
    reduce(target, &merging_nest, Reduction { positions, ..reduction }, false)?;
    Ok(Attempt::Launched)
}

/// Loads each of `program`'s results in its widened type, and then any positions, and stores the results.
fn merging_program(target: &Target, program: &Program, reduction: Reduction) -> Result<&'static Program> {
    let builder = Builder::default();
    for store in program.instructions().rev().take(program.stores().len()) {
        builder.store(store.slot, store.element, builder.load(store.slot, store.number()));
    }
    if reduction.positions != Positions::None {
        builder.load(1, Element::I64);
    }
    target.call.program(&builder.finish())
}
