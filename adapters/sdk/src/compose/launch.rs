//! The primitives that need no program, and the commonest programs, on arrays.

use super::array::{Array, Descriptor};
use super::pass::{Combine, Pass};
use crate::call::Call;
use crate::error::Result;
use crate::list::List;
use crate::ops::operator::Operator;
use crate::ops::*;

/// Copies `from` to `to`. It broadcasts and casts as needed.
pub fn copy<'a>(call: &'a Call, to: &Array<'a>, from: &Array<'a>) -> Result {
    let pass = Pass::new(call);
    pass.store(to, pass.load(from));
    pass.map()
}

/// Sets every element to `value`.
pub fn fill<'a>(call: &'a Call, to: &Array<'a>, value: f64) -> Result {
    let pass = Pass::new(call);
    pass.store(to, pass.real(to.number(), value));
    pass.map()
}

/// The same elements in row-major order under another shape: a view if there is one, and otherwise a copy.
pub fn reshape<'a>(call: &'a Call, array: &Array<'a>, shape: &[i64]) -> Result<Array<'a>> {
    if let Some(view) = array.view(shape) {
        return Ok(view);
    }
    let dense = Array::scratch(call, array.dtype(), array.shape())?;
    copy(call, &dense, array)?;
    Ok(dense.view(shape).expect("a row-major array has a view of any shape"))
}

/// `output = alpha * a @ b`, plus `beta * c` if `addend` is `(beta, c)`.
pub fn matmul(call: &Call, output: &Array, alpha: f64, a: &Array, b: &Array, addend: Option<(f64, &Array)>) -> Result {
    let c = addend.map(|(_, c)| c.describe());
    call.dispatch::<Matmul>(&opdock_matmul_args {
        struct_size: Matmul::ARGS_SIZE,
        a: a.describe().input(),
        b: b.describe().input(),
        c: c.as_ref().map(Descriptor::input),
        alpha,
        beta: addend.map_or(0.0, |(beta, _)| beta),
        output: output.describe().output(),
    })
}

/// `output[p] = input[indices[0][p], ..., p]`, with `OPDOCK_INDEX_*` flags.
pub fn gather(call: &Call, output: &Array, input: &Array, indices: &[&Array], flags: i64) -> Result {
    let indices = Vec::from_iter(indices.iter().map(|index| index.describe()));
    call.dispatch::<Gather>(&opdock_gather_args {
        struct_size: Gather::ARGS_SIZE,
        input: input.describe().input(),
        indices: &List::new(&Vec::from_iter(indices.iter().map(Descriptor::input))),
        flags,
        output: output.describe().output(),
    })
}

/// Writes `input[p]` to `output[indices[0][p], ..., p]`, or combines the two, with `OPDOCK_INDEX_*` flags.
pub fn scatter(
    call: &Call,
    output: &Array,
    input: &Array,
    indices: &[&Array],
    combine: Option<Combine>,
    flags: i64,
) -> Result {
    let indices = Vec::from_iter(indices.iter().map(|index| index.describe()));
    call.dispatch::<Scatter>(&opdock_scatter_args {
        struct_size: Scatter::ARGS_SIZE,
        input: input.describe().input(),
        indices: &List::new(&Vec::from_iter(indices.iter().map(Descriptor::input))),
        reduction: combine.map_or(0, |combine| combine as i64),
        flags,
        output: output.describe().output(),
    })
}

/// Combines the values along `dim`, up to and including each position.
pub fn scan(call: &Call, output: &Array, input: &Array, dim: usize, combine: Combine) -> Result {
    call.dispatch::<Scan>(&opdock_scan_args {
        struct_size: Scan::ARGS_SIZE,
        input: &input.input(),
        dimension: dim as i64,
        reduction: combine as i64,
        output: &output.output(),
        positions: None,
    })
}

/// Sorts along `dim`, ascending and stable. `positions` is i64.
pub fn sort(call: &Call, values: &Array, positions: &Array, input: &Array, dim: usize) -> Result {
    call.dispatch::<Sort>(&opdock_sort_args {
        struct_size: Sort::ARGS_SIZE,
        input: &input.input(),
        dimension: dim as i64,
        flags: 0,
        values: Some(&values.output()),
        positions: Some(&positions.output()),
    })
}
