//! Runs a `map` in a form that its kernel takes: as it is, rewritten, or as single steps and a piece at a time.

use super::map::simplify;
use super::nest::Dims;
use super::pieces::{Piece, capacity, shaped};
use super::target::{Target, is_decline};
use crate::program::{Adapted, Place, Step, Steps, adapt, suits};
use crate::runtime::scratch::name_limit;
use opdock_sdk::abi::OPDOCK_PROGRAM_USES_F64;
use opdock_sdk::compose::Array;
use opdock_sdk::ops::{Map, opdock_map_args};
use opdock_sdk::program::{Element, Opcode, Program};
use opdock_sdk::{Abilities, Call, Error, List, Result};

pub fn run(target: &Target, args: &opdock_map_args) -> Result {
    if args.outputs[0].is_empty() {
        return Ok(());
    }
    if suits(args.program, target.abilities()) {
        return run_whole(target, args);
    }
    match adapt(args.program, target.abilities())? {
        Adapted::Whole(program) => run_whole(target, &opdock_map_args { program, ..*args }),
        Adapted::Split(steps) => simplify(args, |simple| run_steps(target, &steps, simple)),
    }
}

fn run_whole(target: &Target, args: &opdock_map_args) -> Result {
    simplify(args, |simple| target.invoke::<Map>(simple).or_else(|error| retry_in_steps(target, simple, error)))
}

/// Whether splitting a program may get past a kernel's error. The usual reason to decline f64 holds for a step too.
pub fn may_retry(program: &Program, error: &Error) -> bool {
    is_decline(error) && program.raw().flags & OPDOCK_PROGRAM_USES_F64 == 0
}

/// `args` are simple.
#[cold]
fn retry_in_steps(target: &Target, args: &opdock_map_args, error: Error) -> Result {
    if !may_retry(args.program, &error) {
        return Err(error);
    }
    match adapt(args.program, Abilities { single_steps: true, ..target.abilities() }) {
        // Otherwise the program is one step already.
        Ok(Adapted::Split(split)) if split.steps.len() > 1 || split.steps[0].program.id() != args.program.id() => {
            target.retry(&error, || run_steps(target, &split, args))
        }
        _ => Err(error),
    }
}

/// Runs a part of another primitive's call, with the same device's kernel for `map`.
pub fn run_for(target: &Target, args: &opdock_map_args) -> Result {
    target.run_part::<Map>(args, || run(&target.for_map(args)?, args))
}

/// Gives `run` these arrays as the tensors of `args`.
pub fn with_arrays(
    args: opdock_map_args,
    inputs: &[Array],
    outputs: &[Array],
    run: impl FnOnce(&opdock_map_args) -> Result,
) -> Result {
    let inputs = Vec::from_iter(inputs.iter().map(Array::input));
    let outputs = Vec::from_iter(outputs.iter().map(Array::output));
    run(&opdock_map_args {
        inputs: &List::new(&Vec::from_iter(inputs.iter().map(|input| &**input))),
        outputs: &List::new(&Vec::from_iter(outputs.iter().map(|output| &**output))),
        ..args
    })
}

/// `args` are simple.
fn run_steps(target: &Target, steps: &Steps, args: &opdock_map_args) -> Result {
    let varying = steps.temporaries.iter().filter(|temporary| !temporary.is_uniform);
    let capacity = capacity(target.call(), varying.map(|it| it.element.size()).sum())?;
    let mut pieces = Piece::whole(args.outputs[0].shape()).cut(capacity);
    let largest = pieces.clone().next().expect("the call is not empty").count();
    let memory = allocate(target.call(), steps, largest).map_err(name_limit)?;
    let mut run = Run { target, args, held: memory.clone(), memory };
    pieces.try_for_each(|piece| {
        let counters = piece.counters(args.counters.map_or(&[], List::items));
        steps.steps.iter().try_for_each(|step| run.step(step, &piece, &counters))
    })
}

/// Room for each temporary. Those of one type share an allocation.
fn allocate<'a>(call: &'a Call, steps: &Steps, count: i64) -> Result<Vec<Array<'a>>> {
    // Rounded up, so that each of the large ones starts on a boundary of 64 bytes.
    let room = |is_uniform: bool| if is_uniform { 1 } else { (count + 63) / 64 * 64 };
    let mut elements: Vec<Element> = Vec::new();
    let mut arrays = vec![None; steps.temporaries.len()];
    for temporary in &steps.temporaries {
        if !elements.contains(&temporary.element) {
            elements.push(temporary.element);
        }
    }
    for element in elements {
        let mut sharers = Vec::from_iter(steps.temporaries.iter().enumerate().filter(|(_, it)| it.element == element));
        sharers.sort_by_key(|(_, temporary)| temporary.is_uniform);
        let total = sharers.iter().map(|(_, temporary)| room(temporary.is_uniform)).sum();
        let memory = Array::scratch(call, element.dtype(), &[total])?;
        let mut start = 0;
        for (index, temporary) in sharers {
            arrays[index] = Some(memory.narrow(0, start, room(temporary.is_uniform)));
            start += room(temporary.is_uniform);
        }
    }
    Ok(arrays.into_iter().flatten().collect())
}

struct Run<'a> {
    target: &'a Target<'a>,
    args: &'a opdock_map_args<'a>,
    /// For each temporary: its room, and the view of that which holds its present value.
    memory: Vec<Array<'a>>,
    held: Vec<Array<'a>>,
}

impl<'a> Run<'a> {
    fn array(&self, place: Place, piece: &Piece) -> Array<'a> {
        match place {
            Place::Input(slot) => piece.part_of(&Array::of(self.args.inputs[slot])),
            Place::Output(slot) => piece.part_of(&Array::of_output(self.args.outputs[slot])),
            Place::Temporary(index) => self.held[index].clone(),
        }
    }

    fn step(&mut self, step: &Step, piece: &Piece, counters: &[i64]) -> Result {
        let inputs = Vec::from_iter(step.inputs.iter().map(|&place| self.array(place, piece)));
        let numbers = self.numbers(step, piece, counters);
        if let Place::Temporary(index) = step.output {
            // What is the same all along a dimension is computed once.
            let moves = |dim: usize| numbers.counter.get(1 + dim).is_some_and(|&step| step != 0);
            let varies = |dim: usize| moves(dim) || inputs.iter().any(|input| input.size(dim) != 1);
            let sizes = piece.sizes.iter().enumerate().map(|(dim, &size)| if varies(dim) { size } else { 1 });
            self.held[index] = shaped(&self.memory[index], &Dims::from_iter(sizes));
        }
        let args = opdock_map_args {
            program: step.program,
            integers: Some(&List::new(numbers.integer.as_slice())),
            reals: Some(&List::new(numbers.real.as_slice())),
            counters: Some(&List::new(numbers.counter)),
            ..*self.args
        };
        with_arrays(args, &inputs, &[self.array(step.output, piece)], |args| {
            self.target.run_part::<Map>(args, || simplify(args, |simple| self.target.invoke::<Map>(simple)))
        })?;
        if let Place::Output(_) = step.output {
            self.target.note_output_written();
        }
        Ok(())
    }

    fn numbers<'c>(&self, step: &Step, piece: &Piece, counters: &'c [i64]) -> Numbers<'c> {
        let none = Numbers::default();
        let Some(source) = step.source else { return none };
        let length = 1 + piece.sizes.len();
        match (source.opcode, source.number().is_float()) {
            (Opcode::Counter, _) => Numbers { counter: &counters[source.slot * length..][..length], ..none },
            (Opcode::Scalar, true) => Numbers { real: self.args.reals.map(|reals| reals[source.slot]), ..none },
            (Opcode::Scalar, false) => Numbers { integer: self.args.integers.map(|list| list[source.slot]), ..none },
            (_, true) => Numbers { real: Some(source.real), ..none },
            (_, false) => Numbers { integer: Some(source.integer), ..none },
        }
    }
}

/// What a step is given besides tensors.
#[derive(Default)]
struct Numbers<'a> {
    integer: Option<i64>,
    real: Option<f64>,
    counter: &'a [i64],
}
