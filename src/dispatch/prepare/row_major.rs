//! Tries a declined `matmul` again, with copies of the matrices that are not row-major.

use super::run_map::{self, with_arrays};
use super::target::{Target, is_decline};
use crate::program::conversion;
use opdock_sdk::compose::Array;
use opdock_sdk::ops::{Map, Matmul, opdock_map_args, opdock_matmul_args};
use opdock_sdk::{DType, Error, List, Operator, Result, Tensor};

/// `args` are simple, and the kernel has answered them with `error`.
#[cold]
pub fn retry(target: &Target, args: &opdock_matmul_args, error: Error) -> Result {
    let tensors = [Some(args.a), Some(args.b), args.c, Some(&**args.output)];
    // The usual reason to decline f64 holds for any layout.
    if !is_decline(&error) || args.a.dtype() == DType::F64 || tensors.into_iter().flatten().all(is_row_major) {
        return Err(error);
    }
    target.retry(&error, || multiply_copies(target, args))
}

/// Whether each matrix is. The batch may have any strides.
fn is_row_major(tensor: &Tensor) -> bool {
    tensor.strides()[2..] == [tensor.shape()[3], 1]
}

/// Only the last launch writes the output, so the call can be declined until then.
fn multiply_copies(target: &Target, args: &opdock_matmul_args) -> Result {
    let (a, b) = (packed(target, args.a)?.input(), packed(target, args.b)?.input());
    let c = args.c.map(|c| packed(target, c)).transpose()?.map(|c| c.input());
    let args = opdock_matmul_args { a: &a, b: &b, c: c.as_deref(), ..*args };
    if is_row_major(args.output) {
        return target.invoke::<Matmul>(&args);
    }
    let product = Array::scratch(target.call(), args.output.dtype(), args.output.shape())?;
    target.invoke::<Matmul>(&opdock_matmul_args { output: &product.output(), ..args })?;
    copy(target, Array::of_output(args.output), product)
}

/// The tensor, or a row-major copy. A matrix that the batch shares is copied once.
fn packed<'a>(target: &'a Target, tensor: &'a Tensor) -> Result<Array<'a>> {
    let array = Array::of(tensor);
    if is_row_major(tensor) {
        return Ok(array);
    }
    let shared_dims = (0..2).filter(|&dim| tensor.strides()[dim] == 0);
    let distinct = shared_dims.clone().fold(array, |array, dim| array.narrow(dim, 0, 1));
    let memory = Array::scratch(target.call(), tensor.dtype(), distinct.shape())?;
    copy(target, memory.clone(), distinct)?;
    Ok(shared_dims.fold(memory, |memory, dim| memory.stepped(dim, 0, tensor.shape()[dim], 0)))
}

/// Declines if the device's `map` does, since copying on the host would cost more than multiplying there.
fn copy(target: &Target, to: Array, from: Array) -> Result {
    let args = opdock_map_args {
        struct_size: Map::ARGS_SIZE,
        program: conversion(from.element(), to.element())?,
        inputs: &List::new(&[]),
        integers: None,
        reals: None,
        counters: None,
        outputs: &List::new(&[]),
    };
    with_arrays(args, &[from], &[to], |args| run_map::run_for(target, args))
}
