//! Convolution and its gradients.
//!
//! The composites split the channels by group: data is `[N, G, channels, size...]`, and the weight is
//! `[G, outputs, channels, taps...]`.

mod backward_input;
mod backward_weight;
mod columns;
mod fold;
mod forward;
mod problem;
mod validate;

use super::register::layer;
use opdock_sdk::compose::Array;
use opdock_sdk::ops::*;
use opdock_sdk::{Call, Registrar, Result};
use problem::Problem;

pub fn register(registrar: &mut Registrar) -> Result {
    layer::<Convolution>(registrar, |_, args| validate::forward(args).map(drop), convolve)?;
    layer::<ConvolutionBackwardInput>(registrar, |_, args| validate::backward_input(args).map(drop), input_gradient)?;
    layer::<ConvolutionBackwardWeight>(registrar, |_, args| validate::backward_weight(args).map(drop), weight_gradient)
}

fn convolve(call: &Call, args: &opdock_convolution_args) -> Result {
    let arrays = [Array::of(args.input), Array::of(args.weight), Array::of_output(args.output)];
    let bias = args.bias.map(|bias| Array::of(bias).split(0, args.groups));
    forward::run(call, &Problem::grouped(arrays, args.groups, validate::forward(args)?), bias.as_ref())
}

fn input_gradient(call: &Call, args: &opdock_convolution_backward_input_args) -> Result {
    let arrays = [Array::of_output(args.grad_input), Array::of(args.weight), Array::of(args.grad_output)];
    let bias = args.bias.map(|bias| Array::of(bias).split(0, args.groups));
    backward_input::run(call, &Problem::grouped(arrays, args.groups, validate::backward_input(args)?), bias.as_ref())
}

fn weight_gradient(call: &Call, args: &opdock_convolution_backward_weight_args) -> Result {
    let arrays = [Array::of(args.input), Array::of_output(args.grad_weight), Array::of(args.grad_output)];
    backward_weight::run(call, &Problem::grouped(arrays, args.groups, validate::backward_weight(args)?))
}
