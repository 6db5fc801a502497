//! Softmax, its logarithm, and their gradients.

use super::register::layer;
use super::rows::row_tiles;
use super::scratch::wide;
use crate::ops::expect::{exactly, floats, known_flags};
use opdock_sdk::compose::{Array, Buffer, Combine, Pass};
use opdock_sdk::ops::*;
use opdock_sdk::{Call, Registrar, Result, Tensor, ensure};

pub fn register(registrar: &mut Registrar) -> Result {
    layer::<Softmax>(registrar, validate_forward, forward)?;
    layer::<SoftmaxBackward>(registrar, validate_backward, backward)
}

fn validate_forward(_: &Call, args: &opdock_softmax_args) -> Result {
    validate("input", args.input, args.output, args.dimension, args.flags)
}

fn validate_backward(_: &Call, args: &opdock_softmax_backward_args) -> Result {
    validate("grad_input", args.grad_input, args.output, args.dimension, args.flags)?;
    exactly("grad_output", args.grad_output, args.output.dtype(), args.output.shape())
}

fn validate(name: &str, input: &Tensor, output: &Tensor, dimension: i64, flags: i64) -> Result {
    floats(name, input, 1..=15)?;
    let is_widened = output.dtype() == input.dtype().statistics();
    exactly("output", output, if is_widened { output.dtype() } else { input.dtype() }, input.shape())?;
    let last = input.shape().len() as i64 - 1;
    ensure!((0..=last).contains(&dimension), "argument 'dimension': expected 0 to {last} for {input}, got {dimension}");
    known_flags(flags, OPDOCK_SOFTMAX_LOG)
}

fn forward(call: &Call, args: &opdock_softmax_args) -> Result {
    if args.input.is_empty() {
        return Ok(());
    }
    let (input, output) = (Array::of(args.input), Array::of_output(args.output));
    let dims = [args.dimension as usize];
    let mut buffers = [(); 2].map(|()| Buffer::new(call, wide(&input)));
    for tile in row_tiles(call, &input, &dims, 2)? {
        let (input, output) = (tile.of(&input), tile.of(&output));
        let order = input.memory_order();
        let greatest = buffers[0].take_in_order(&tile.shape, &order)?;
        let sums = buffers[1].take_in_order(&tile.shape, &order)?;

        let pass = Pass::new(call);
        pass.store(&greatest, pass.load(&input));
        pass.reduce(Combine::Max, &dims)?;

        let pass = Pass::new(call);
        pass.store(&sums, (pass.load(&input) - pass.load(&greatest)).exp());
        pass.reduce(Combine::Sum, &dims)?;

        let is_log = args.flags & OPDOCK_SOFTMAX_LOG != 0;
        if is_log {
            let pass = Pass::new(call);
            pass.store(&sums, pass.load(&sums).log());
            pass.map()?;
        }
        let pass = Pass::new(call);
        let (shifted, sum) = (pass.load(&input) - pass.load(&greatest), pass.load(&sums));
        pass.store(&output, if is_log { shifted - sum } else { shifted.exp() / sum });
        pass.map()?;
    }
    Ok(())
}

fn backward(call: &Call, args: &opdock_softmax_backward_args) -> Result {
    if args.output.is_empty() {
        return Ok(());
    }
    let arrays = [Array::of(args.grad_output), Array::of(args.output), Array::of_output(args.grad_input)];
    let dims = [args.dimension as usize];
    let is_log = args.flags & OPDOCK_SOFTMAX_LOG != 0;
    let mut buffer = Buffer::new(call, wide(&arrays[1]));
    for tile in row_tiles(call, &arrays[1], &dims, 1)? {
        let [grad_output, output, grad_input] = arrays.each_ref().map(|array| tile.of(array));
        let sums = buffer.take_in_order(&tile.shape, &output.memory_order())?;

        let pass = Pass::new(call);
        let gradient = pass.load(&grad_output);
        pass.store(&sums, if is_log { gradient } else { gradient * pass.load(&output) });
        pass.reduce(Combine::Sum, &dims)?;

        let pass = Pass::new(call);
        let (gradient, output, sum) = (pass.load(&grad_output), pass.load(&output), pass.load(&sums));
        pass.store(&grad_input, if is_log { gradient - output.exp() * sum } else { output * (gradient - sum) });
        pass.map()?;
    }
    Ok(())
}
