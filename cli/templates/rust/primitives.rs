//! The five primitives, as plain loops. Replace them one at a time with launches on your chip.

use crate::interpreter::{Interpreter, OPCODES};
use crate::value::{Value, load, store};
use opdock_sdk::compose::Combine;
use opdock_sdk::index::OutOfRange;
use opdock_sdk::ops::*;
use opdock_sdk::program::Element;
use opdock_sdk::{Abilities, Call, Registrar, Result, Tensor};

pub fn register(registrar: &mut Registrar, kind: &str) -> Result {
    // A library of version 1.0 does not know them, and runs everything on the host.
    if !registrar.has_primitives() {
        return Ok(());
    }
    let abilities = Abilities { opcodes: OPCODES, single_steps: false };
    registrar.program_kernel::<Map>(kind, abilities, map)?;
    registrar.program_kernel::<MapReduce>(kind, abilities, map_reduce)?;
    registrar.kernel::<Matmul>(kind, matmul)?;
    registrar.kernel::<Gather>(kind, gather)?;
    registrar.kernel::<Scatter>(kind, scatter)
}

/// Moves to the next position in row-major order. After the last it starts again, and gives `false`.
fn advance(position: &mut [i64], shape: &[i64]) -> bool {
    for (at, &size) in position.iter_mut().zip(shape).rev() {
        *at += 1;
        if *at < size {
            return true;
        }
        *at = 0;
    }
    false
}

/// A kernel is never given an empty shape.
fn for_each_position(shape: &[i64], mut visit: impl FnMut(&[i64])) {
    let mut position = vec![0; shape.len()];
    visit(&position);
    while advance(&mut position, shape) {
        visit(&position);
    }
}

fn map(_: &Call, args: &opdock_map_args) -> Result {
    let mut interpreter = Interpreter::new(*args);
    for_each_position(args.outputs[0].shape(), |position| {
        for (output, &value) in args.outputs.iter().zip(interpreter.run(position)) {
            store(output, position, value);
        }
    });
    Ok(())
}

/// The result of the next `count` values, and where among them a minimum or maximum first occurs.
/// Halving keeps a sum's error from growing with the count.
fn reduce(count: i64, how: Combine, next: &mut impl FnMut() -> Value) -> (Value, i64) {
    if count == 1 {
        return (next(), 0);
    }
    let (first, first_at) = reduce(count / 2, how, next);
    let (second, second_at) = reduce(count - count / 2, how, next);
    (first.combine(second, how), if second.beats(first, how) { count / 2 + second_at } else { first_at })
}

fn map_reduce(_: &Call, args: &opdock_map_reduce_args) -> Result {
    let how = Combine::new(args.reduction).expect("the library has checked it");
    let mut interpreter = Interpreter::new(args.as_map());
    // The reduced dimensions come last, so each result is that of consecutive positions.
    let shape = args.inputs[0].shape();
    let count = (args.inputs[0].len() / args.outputs[0].len()) as i64;
    let mut position = vec![0; shape.len()];
    for (slot, output) in args.outputs.iter().enumerate() {
        for_each_position(output.shape(), |kept| {
            let (result, at) = reduce(count, how, &mut || {
                let value = interpreter.run(&position)[slot];
                advance(&mut position, shape);
                value
            });
            store(output, kept, result);
            if let Some(positions) = args.positions {
                store(positions, kept, Value::Integer(at));
            }
        });
    }
    Ok(())
}

fn matmul(_: &Call, args: &opdock_matmul_args) -> Result {
    let (shape, depth) = (args.output.shape(), args.a.shape()[3]);
    for_each_position(&shape[..2], |batch| {
        let at = |row, column| [batch[0], batch[1], row, column];
        let column_of_b = |column| Vec::from_iter((0..depth).map(|inner| load(args.b, &at(inner, column)).real()));
        let columns = Vec::from_iter((0..shape[3]).map(column_of_b));
        for row in 0..shape[2] {
            let row_of_a = Vec::from_iter((0..depth).map(|inner| load(args.a, &at(row, inner)).real()));
            for (column, column_of_b) in (0..).zip(&columns) {
                let product = args.alpha * row_of_a.iter().zip(column_of_b).map(|(a, b)| a * b).sum::<f64>();
                let sum = args.c.map_or(product, |c| product + args.beta * load(c, &at(row, column)).real());
                store(args.output, &at(row, column), Value::F64(sum).cast(Element::of(args.output)));
            }
        }
    });
    Ok(())
}

/// Gives `visit` each position of `shape`, and its place in the indexed `table` unless an index is out of range.
fn for_each_place(
    table: &Tensor,
    indices: &[&Tensor],
    flags: i64,
    shape: &[i64],
    mut visit: impl FnMut(&[i64], Option<&[i64]>),
) -> Result {
    let mut place = vec![0; table.shape().len()];
    let mut first_fault = None;
    for_each_position(shape, |position| {
        place[indices.len()..].copy_from_slice(position);
        let mut fault = None;
        for (item, (index, &size)) in indices.iter().zip(table.shape()).enumerate() {
            let value = load(index, position).integer();
            place[item] = if value < 0 && flags & OPDOCK_INDEX_FROM_END != 0 { value + size } else { value };
            if !(0..size).contains(&place[item]) {
                fault.get_or_insert(OutOfRange { item, value, size });
            }
        }
        visit(position, if fault.is_none() { Some(&place) } else { None });
        first_fault = first_fault.or(fault);
    });
    match first_fault {
        Some(fault) if flags & OPDOCK_INDEX_SKIP == 0 => Err(fault.into()),
        _ => Ok(()),
    }
}

fn gather(_: &Call, args: &opdock_gather_args) -> Result {
    let zero = Value::Integer(0).cast(Element::of(args.output));
    for_each_place(args.input, args.indices, args.flags, args.output.shape(), |position, place| {
        store(args.output, position, place.map_or(zero, |place| load(args.input, place)));
    })
}

fn scatter(_: &Call, args: &opdock_scatter_args) -> Result {
    let how = Combine::new(args.reduction);
    for_each_place(args.output, args.indices, args.flags, args.input.shape(), |position, place| {
        let Some(place) = place else { return };
        let value = load(args.input, position);
        store(args.output, place, how.map_or(value, |how| load(args.output, place).combine(value, how)));
    })
}
