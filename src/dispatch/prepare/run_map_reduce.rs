//! Runs a `map_reduce` in a form that its kernel takes: as it is, rewritten, or split. A split call is a `map` into
//! temporaries and then a bare reduction of each, a piece at a time.

use super::map_reduce::simplify;
use super::nest::Dims;
use super::pieces::{Piece, capacity, shaped};
use super::run_map::{self, may_retry, with_arrays};
use super::target::Target;
use crate::program::{Adapted, adapt, conversion, create, require, suits};
use crate::runtime::scratch::name_limit;
use opdock_sdk::abi::OPDOCK_REDUCE_PRODUCT;
use opdock_sdk::compose::{Array, Pass, copy, fill, gather};
use opdock_sdk::ops::{MapReduce, opdock_map_args, opdock_map_reduce_args};
use opdock_sdk::program::{Instruction, Number, Opcode, Program};
use opdock_sdk::{DType, List, Result};

pub fn run(target: &Target, args: &opdock_map_reduce_args) -> Result {
    if args.outputs[0].is_empty() {
        return Ok(());
    }
    if args.shape().any(|size| size == 0) {
        let identity = if args.reduction == OPDOCK_REDUCE_PRODUCT { 1.0 } else { 0.0 };
        return args.outputs.iter().try_for_each(|output| fill(target.call(), &Array::of_output(output), identity));
    }
    let abilities = target.abilities();
    if suits(args.program, abilities) {
        return run_whole(target, args);
    }
    if !abilities.single_steps
        && let Adapted::Whole(program) = adapt(args.program, abilities)?
    {
        return run_whole(target, &opdock_map_reduce_args { program, ..*args });
    }
    simplify(args, |simple| Reduction::new(target, simple).run())
}

fn run_whole(target: &Target, args: &opdock_map_reduce_args) -> Result {
    let is_bare = args.program.raw().count == 2;
    simplify(args, |simple| match target.invoke::<MapReduce>(simple) {
        Err(error) if may_retry(args.program, &error) && !is_bare => {
            target.retry(&error, || Reduction::new(target, simple).run())
        }
        outcome => outcome,
    })
}

/// Where one reduction leaves its results.
struct Results<'a> {
    outputs: Vec<Array<'a>>,
    positions: Option<Array<'a>>,
}

impl<'a> Results<'a> {
    fn each(&self, view: impl Fn(&Array<'a>) -> Array<'a>) -> Self {
        Self { outputs: self.outputs.iter().map(&view).collect(), positions: self.positions.as_ref().map(view) }
    }
}

/// A call in the simple form. The reduced part of it for one result is called a row.
struct Reduction<'a> {
    target: &'a Target<'a>,
    args: &'a opdock_map_reduce_args<'a>,
    inputs: Vec<Array<'a>>,
    results: Results<'a>,
    whole: Piece,
}

impl<'a> Reduction<'a> {
    fn new(target: &'a Target<'a>, args: &'a opdock_map_reduce_args<'a>) -> Self {
        let outputs = args.outputs.iter().map(|output| Array::of_output(output)).collect();
        let results = Results { outputs, positions: args.positions.map(Array::of_output) };
        let inputs = args.inputs.iter().map(|input| Array::of(input)).collect();
        Self { target, args, inputs, results, whole: Piece::whole(args.inputs[0].shape()) }
    }

    fn run(&self) -> Result {
        if let Some(inputs) = self.stored_inputs() {
            return self.reduce(&inputs, &self.results);
        }
        let numbers = Vec::from_iter(self.results.outputs.iter().map(Array::number));
        let capacity = capacity(self.target.call(), numbers.iter().map(|number| number.size()).sum())?;
        let values = Values { program: with_wide_stores(self.args.program)?, memory: self.scratch(capacity)? };
        let row_length = self.whole.count() / self.results.outputs[0].len();
        self.whole.cut(capacity.max(row_length)).try_for_each(|rows| {
            let results = self.results.each(|array| rows.part_of(array));
            if row_length > capacity {
                return self.reduce_long_row(&values, rows.cut(capacity), &results);
            }
            self.reduce(&self.compute(&values, &rows)?, &results)
        })
    }

    /// The input for each output, if the program only stores what it loads.
    fn stored_inputs(&self) -> Option<Vec<Array<'a>>> {
        let stores = self.args.program.stores().iter();
        stores.map(|store| self.inputs.get(store.operands[0] as usize).cloned()).collect()
    }

    /// For each output, room for that many values of its widened type, or for the whole call if that is less.
    fn scratch(&self, count: i64) -> Result<Vec<Array<'a>>> {
        let shape = [count.min(self.whole.count())];
        let room = |output: &Array| Array::scratch(self.target.call(), output.number().dtype(), &shape);
        self.results.outputs.iter().map(room).collect::<Result<_>>().map_err(name_limit)
    }

    /// What the program stores over a piece.
    fn compute(&self, values: &Values<'a>, piece: &Piece) -> Result<Vec<Array<'a>>> {
        let inputs = Vec::from_iter(self.inputs.iter().map(|input| piece.part_of(input)));
        let outputs = Vec::from_iter(values.memory.iter().map(|memory| shaped(memory, &piece.sizes)));
        let counters = piece.counters(self.args.counters.map_or(&[], List::items));
        let counters = List::new(&counters);
        let args = opdock_map_args { program: values.program, counters: Some(&counters), ..self.args.as_map() };
        with_arrays(args, &inputs, &outputs, |args| run_map::run_for(self.target, args))?;
        Ok(outputs)
    }

    /// One launch for each output.
    fn reduce(&self, values: &[Array], results: &Results) -> Result {
        let positions = results.positions.as_ref().map(Array::output);
        for (values, output) in values.iter().zip(&results.outputs) {
            let program = conversion(values.element(), output.element())?;
            require(program.opcodes(), self.target.abilities().opcodes)?;
            let (input, output) = (values.input(), output.output());
            let (inputs, outputs) = ([&*input], [&*output]);
            let args = opdock_map_reduce_args {
                program,
                inputs: &List::new(&inputs),
                integers: None,
                reals: None,
                counters: None,
                outputs: &List::new(&outputs),
                positions: positions.as_deref(),
                ..*self.args
            };
            let invoke = || simplify(&args, |simple| self.target.invoke::<MapReduce>(simple));
            self.target.run_part::<MapReduce>(&args, invoke)?;
            self.target.note_output_written();
        }
        Ok(())
    }

    /// Reduces each piece of one row, and then the pieces' results.
    fn reduce_long_row(
        &self,
        values: &Values<'a>,
        pieces: impl ExactSizeIterator<Item = Piece>,
        results: &Results<'a>,
    ) -> Result {
        let call = self.target.call();
        let count = pieces.len() as i64;
        let positions =
            if results.positions.is_some() { Some(Array::scratch(call, DType::I64, &[count])?) } else { None };
        let partial = Results { outputs: self.scratch(count)?, positions };
        let mut shape = Dims::from_iter(self.whole.sizes.iter().map(|_| 1));
        let mut earlier = 0;
        for (index, piece) in (0..).zip(pieces) {
            let own = partial.each(|array| shaped(&array.narrow(0, index, 1), &shape));
            self.reduce(&self.compute(values, &piece)?, &own)?;
            if let Some(position) = &own.positions {
                let pass = Pass::new(call);
                pass.store(position, pass.load(position) + pass.integer(Number::I64, earlier));
                pass.map()?;
            }
            earlier += piece.count();
        }
        *shape.last_mut().expect("a dimension is reduced") = count;
        self.reduce(&partial.each(|array| shaped(array, &shape)).outputs, results)?;

        // So far the position is that of the winning piece.
        let (Some(output), Some(of_pieces)) = (&results.positions, &partial.positions) else { return Ok(()) };
        let output = output.view(&[1]).expect("a row has one result");
        let winner = Array::scratch(call, DType::I64, &[1])?;
        copy(call, &winner, &output)?;
        gather(call, &output, &of_pieces.unsqueeze(1), &[&winner], 0)
    }
}

/// The `map` that computes what is to be reduced, and the room for each of its outputs.
struct Values<'a> {
    program: &'static Program,
    memory: Vec<Array<'a>>,
}

/// Values are combined before they are rounded to an output's type.
fn with_wide_stores(program: &Program) -> Result<&'static Program> {
    let widen = |instruction: Instruction| match instruction.opcode {
        Opcode::Store => Instruction { element: instruction.number().into(), ..instruction }.raw(),
        _ => instruction.raw(),
    };
    create(&Vec::from_iter(program.instructions().map(widen)))
}
