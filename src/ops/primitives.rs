//! What makes a call of a primitive valid.

use super::expect::broadcasts;
use opdock_sdk::abi::*;
use opdock_sdk::compose::Combine;
use opdock_sdk::ops::*;
use opdock_sdk::program::Element;
use opdock_sdk::{Call, DType, Error, Registrar, Result, Tensor, ensure};

pub fn register(registrar: &mut Registrar) -> Result {
    registrar.define::<Map>(map)?;
    registrar.define::<MapReduce>(map_reduce)?;
    registrar.define::<Matmul>(matmul)?;
    registrar.define::<Gather>(gather)?;
    registrar.define::<Scatter>(scatter)
}

fn all_broadcast(name: &str, tensors: &[&Tensor], shape: &[i64]) -> Result {
    for (item, tensor) in tensors.iter().enumerate() {
        ensure!(
            broadcasts(tensor.shape(), shape),
            "argument '{name}': item {item}, {tensor}, cannot be broadcast to {shape:?}"
        );
    }
    Ok(())
}

/// Broadcasting can make more positions than any one tensor has.
fn countable<'a>(sizes: impl IntoIterator<Item = &'a i64>) -> Result {
    let bytes = sizes.into_iter().try_fold(size_of::<f64>() as i64, |bytes, &size| bytes.checked_mul(size.max(1)));
    ensure!(bytes.is_some(), "the broadcast shape has 2^60 elements or more");
    Ok(())
}

fn element(name: &str, tensor: &Tensor) -> Result<Element> {
    Element::new(tensor.dtype()).ok_or_else(|| {
        Error::invalid(format!("argument '{name}': expected bool, u8, a signed integer or a float, got {tensor}"))
    })
}

/// `accesses` are the program's loads or its stores.
fn match_program(name: &str, tensors: &[&Tensor], accesses: &[opdock_instruction]) -> Result {
    ensure!(
        tensors.len() == accesses.len(),
        "argument '{name}': the program has {}, got {}",
        accesses.len(),
        tensors.len()
    );
    for (item, (tensor, access)) in tensors.iter().zip(accesses).enumerate() {
        let dtype = DType::from(access.dtype);
        ensure!(tensor.dtype() == dtype, "argument '{name}': item {item} is {dtype} in the program, got {tensor}");
    }
    Ok(())
}

/// What `map` and `map_reduce` both require.
fn program_arguments(args: &opdock_map_args) -> Result {
    match_program("inputs", args.inputs, args.program.loads())?;
    match_program("outputs", args.outputs.tensors(), args.program.stores())?;
    let shape = args.outputs[0].shape();
    for (item, output) in args.outputs.iter().enumerate().skip(1) {
        ensure!(
            output.shape() == shape,
            "argument 'outputs': item {item} is {output}, but the first has the shape {shape:?}"
        );
    }
    let program = args.program.raw();
    let lists = [
        ("integers", args.integers.map(|list| list.len()), program.integers),
        ("reals", args.reals.map(|list| list.len()), program.reals),
        ("counters", args.counters.map(|list| list.len()), program.counters * (1 + shape.len() as i64)),
    ];
    for (name, given, needed) in lists {
        let given = given.unwrap_or(0);
        ensure!(given as i64 == needed, "argument '{name}': the program needs {needed} numbers, got {given}");
    }
    Ok(())
}

fn map(_: &Call, args: &opdock_map_args) -> Result {
    program_arguments(args)?;
    all_broadcast("inputs", args.inputs, args.outputs[0].shape())?;
    countable(args.outputs[0].shape())
}

fn combine(reduction: i64) -> Result<Combine> {
    Combine::new(reduction).ok_or_else(|| {
        Error::invalid(format!("argument 'reduction': expected a sum, product, minimum or maximum, got {reduction}"))
    })
}

fn map_reduce(_: &Call, args: &opdock_map_reduce_args) -> Result {
    program_arguments(&args.as_map())?;
    ensure!(!args.inputs.is_empty(), "argument 'inputs': there must be one at least, to give the shape");
    let output = args.outputs[0];
    let ndim = output.shape().len();
    let most = OPDOCK_MAX_DIMS as usize - 1;
    ensure!(ndim <= most, "argument 'outputs': expected at most {most} dimensions, got {output}");
    let dimensions = args.dimensions;
    ensure!(
        dimensions >> ndim == 0,
        "argument 'dimensions': {dimensions:#b} names one that the output, {output}, lacks"
    );
    let has_room = (0..ndim).all(|dim| !args.reduces(dim) || output.shape()[dim] == 1);
    ensure!(has_room, "argument 'outputs': expected a size of 1 in the dimensions {dimensions:#b}, got {output}");
    let shape = Vec::from_iter(args.shape());
    all_broadcast("inputs", args.inputs, &shape)?;
    countable(&shape)?;

    let is_extreme = matches!(combine(args.reduction)?, Combine::Min | Combine::Max);
    let reduces_nothing = (0..ndim).any(|dim| args.reduces(dim) && shape[dim] == 0);
    ensure!(!(is_extreme && reduces_nothing), "there is no minimum or maximum of nothing: the shape is {shape:?}");
    if args.positions.is_some() {
        ensure!(
            is_extreme && args.outputs.len() == 1,
            "argument 'positions': it needs a minimum or maximum, and one output"
        );
    }
    super::expect::exactly("positions", args.positions, DType::I64, output.shape())
}

/// A tensor's batch, rows and columns.
fn matrices<'a>(name: &str, tensor: &'a Tensor) -> Result<(&'a [i64], i64, i64)> {
    match tensor.shape() {
        [batch @ .., rows, columns] => Ok((batch, *rows, *columns)),
        _ => Err(Error::invalid(format!("argument '{name}': expected at least 2 dimensions, got {tensor}"))),
    }
}

fn matmul(_: &Call, args: &opdock_matmul_args) -> Result {
    let opdock_matmul_args { a, b, c, alpha, beta, output, .. } = *args;
    let (a_batch, rows, depth) = matrices("a", a)?;
    let (b_batch, b_depth, columns) = matrices("b", b)?;
    let (batch, output_rows, output_columns) = matrices("output", output)?;
    ensure!(depth == b_depth && a.dtype() == b.dtype(), "{a} and {b} cannot be multiplied");
    let widened = element("a", a)?.widened();
    let fits =
        (output_rows, output_columns) == (rows, columns) && broadcasts(a_batch, batch) && broadcasts(b_batch, batch);
    ensure!(
        fits && [a.dtype(), widened.dtype()].contains(&output.dtype()),
        "argument 'output': {output} cannot hold the product of {a} and {b}"
    );
    countable(output.shape().iter().chain([&depth]))?;
    match c {
        Some(c) => {
            let fits = c.dtype() == output.dtype() && broadcasts(c.shape(), output.shape());
            ensure!(fits, "argument 'c': {c} cannot be added to {output}");
        }
        None => {
            ensure!(beta == 0.0, "argument 'c': it is NULL, but beta is {beta}");
        }
    }
    let fits_i64 = |factor: f64| factor.fract() == 0.0 && (i64::MIN as f64..i64::MAX as f64).contains(&factor);
    ensure!(
        widened.is_float() || (fits_i64(alpha) && fits_i64(beta)),
        "alpha and beta must be whole numbers that fit i64 for {a}, got {alpha} and {beta}"
    );
    Ok(())
}

/// `table` is the tensor that is indexed, and `values` the other one.
fn indexing(table_name: &str, table: &Tensor, values: &Tensor, indices: &[&Tensor], flags: i64) -> Result {
    element(table_name, table)?;
    ensure!(table.dtype() == values.dtype(), "the input and the output must have one dtype, got {table} and {values}");
    let count = indices.len();
    let most = OPDOCK_MAX_INDEX_TENSORS as usize;
    ensure!((1..=most).contains(&count), "argument 'indices': expected 1 to {most} tensors, got {count}");
    for (item, index) in indices.iter().enumerate() {
        let is_index = matches!(index.dtype(), DType::I32 | DType::I64);
        ensure!(is_index, "argument 'indices': item {item} must be i32 or i64, got {index}");
    }
    let shape = values.shape();
    all_broadcast("indices", indices, shape)?;
    ensure!(
        table.shape().len() == count + shape.len() && broadcasts(&table.shape()[count..], shape),
        "argument '{table_name}': expected {count} dimensions to index, and then the sizes {shape:?} or 1; got {table}"
    );
    countable(table.shape()[..count].iter().chain(shape))?;
    let unknown = flags & !(OPDOCK_INDEX_FROM_END | OPDOCK_INDEX_SKIP | OPDOCK_INDEX_ANY_ORDER);
    ensure!(unknown == 0, "argument 'flags': unknown flags {unknown:#x}");
    Ok(())
}

fn gather(_: &Call, args: &opdock_gather_args) -> Result {
    ensure!(args.flags & OPDOCK_INDEX_ANY_ORDER == 0, "argument 'flags': OPDOCK_INDEX_ANY_ORDER is for scatter");
    indexing("input", args.input, args.output, args.indices, args.flags)
}

fn scatter(_: &Call, args: &opdock_scatter_args) -> Result {
    if args.reduction != 0 {
        combine(args.reduction)?;
    }
    indexing("output", args.output, args.input, args.indices, args.flags)
}
