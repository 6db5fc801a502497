//! `matmul`: four dimensions in every tensor. Integers, and products of nothing, are left to other primitives.

use super::nest::{Dims, Nest, outermost_first, step_of};
use super::row_major;
use super::target::Target;
use opdock_sdk::compose::{Array, Combine, Pass, fill};
use opdock_sdk::ops::{Matmul, opdock_matmul_args};
use opdock_sdk::program::{Expr, Number};
use opdock_sdk::{Call, Result, Tensor, View};

// The operands of the nest.
const A: usize = 0;
const B: usize = 1;
const C: usize = 2;
const OUTPUT: usize = 3;

/// The loops that a kernel runs: two over the batch, and the rows.
const KERNEL_LOOPS: usize = 3;

pub fn run(target: &Target, args: &opdock_matmul_args) -> Result {
    if args.output.is_empty() {
        return Ok(());
    }
    let args = &opdock_matmul_args { c: if args.beta == 0.0 { None } else { args.c }, ..*args };
    if args.a.is_empty() {
        return scale_addend(target.call(), args);
    }
    let nest = loops_over_rows(args);
    let outer_count = nest.shape[..nest.shape.len().saturating_sub(KERNEL_LOOPS)].iter().product();
    for outer in 0..outer_count {
        run_block(target, args, &nest, outer)?;
        target.note_output_written();
    }
    Ok(())
}

/// The loops over the batch, and then one over the rows, which takes in any batch that shares its `b`.
fn loops_over_rows(args: &opdock_matmul_args) -> Nest {
    let shape = args.output.shape();
    let rows = shape.len() - 2;
    let mut order = outermost_first(0..rows, |dim| args.output.strides()[dim]);
    order.push(rows);
    let tensors = [Some(args.a), Some(args.b), args.c, Some(&**args.output)];
    let mut nest = Nest::new(tensors.len());
    nest.append(shape, &order, |operand, dim| match tensors[operand] {
        Some(_) if operand == B && dim == rows => 0,
        Some(tensor) => step_of(tensor, dim, shape.len()),
        None => 0,
    });
    if nest.steps[B].last() != Some(&0) {
        nest.append_single();
    }
    nest
}

/// Runs the kernel's loops at position `outer` of the loops around them.
fn run_block(target: &Target, args: &opdock_matmul_args, nest: &Nest, outer: i64) -> Result {
    let outer_loops = nest.shape.len().saturating_sub(KERNEL_LOOPS);
    let inner = |values: &Dims, padding: i64| {
        let mut padded = [padding; 4];
        padded[KERNEL_LOOPS + outer_loops - values.len()..KERNEL_LOOPS].copy_from_slice(&values[outer_loops..]);
        padded
    };
    let depth = *args.a.shape().last().expect("a matrix has dimensions");
    let columns = *args.output.shape().last().expect("a matrix has dimensions");
    let block = |operand: usize, tensor: &Tensor| {
        let (mut shape, mut strides) = (inner(&nest.shape, 1), inner(&nest.steps[operand], 0));
        shape[3] = if operand == A { depth } else { columns };
        strides[3] = step_of(tensor, 1, 2);
        if operand == B {
            (shape[2], strides[2]) = (depth, step_of(tensor, 0, 2));
        }
        let mut start = tensor.start();
        let mut rest = outer;
        for (size, step) in nest.shape[..outer_loops].iter().zip(&*nest.steps[operand]) {
            start = start.plus(rest % size * step * tensor.element_size() as i64);
            rest /= size;
        }
        // SAFETY: the nest and the matrix's own dimensions visit the tensor's elements. Only `output` is written.
        unsafe { View::new(tensor.raw().device, start, tensor.dtype(), &shape, Some(&strides)) }
    };
    let c = args.c.map(|c| block(C, c));
    let c = c.as_deref().map(|c| &**c);
    let simple = opdock_matmul_args {
        a: &block(A, args.a),
        b: &block(B, args.b),
        c,
        output: &block(OUTPUT, args.output),
        ..*args
    };
    if !args.a.dtype().is_float() {
        return multiply_integers(target.call(), &simple);
    }
    let invoke = || target.invoke::<Matmul>(&simple).or_else(|error| row_major::retry(target, &simple, error));
    target.run_part::<Matmul>(&simple, invoke)
}

fn times<'a>(first: Expr<'a>, second: Expr<'a>) -> Expr<'a> {
    if first.number() == Number::Bool { first & second } else { first * second }
}

fn scaled<'a, 'b>(pass: &'b Pass<'a>, factor: f64, array: &Array<'a>) -> Expr<'b> {
    times(pass.load(array), pass.real(array.number(), factor))
}

/// With a depth of 0, only `beta * c` is left.
fn scale_addend(call: &Call, args: &opdock_matmul_args) -> Result {
    let output = Array::of_output(args.output);
    let Some(c) = args.c else { return fill(call, &output, 0.0) };
    let pass = Pass::new(call);
    pass.store(&output, scaled(&pass, args.beta, &Array::of(c)));
    pass.map()
}

fn multiply_integers(call: &Call, args: &opdock_matmul_args) -> Result {
    let output = Array::of_output(args.output);
    let sums = if args.c.is_some() { output.scratch_like(call, output.dtype())? } else { output.clone() };
    let pass = Pass::new(call);
    let a = scaled(&pass, args.alpha, &Array::of(args.a).unsqueeze(4));
    pass.store(&sums.unsqueeze(3), times(a, pass.load(&Array::of(args.b).unsqueeze(2))));
    pass.reduce(Combine::Sum, &[3])?;

    let Some(c) = args.c else { return Ok(()) };
    let pass = Pass::new(call);
    let (sum, addend) = (pass.load(&sums), scaled(&pass, args.beta, &Array::of(c)));
    pass.store(&output, if sum.number() == Number::Bool { sum | addend } else { sum + addend });
    pass.map()
}
