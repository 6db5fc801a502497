//! What makes a call of layer, RMS or group norm valid.

use crate::ops::expect::{any_float, exactly, finite_and_not_negative, floats};
use opdock_sdk::ops::*;
use opdock_sdk::{Result, Tensor, TensorArgument, ensure};

/// The shapes that follow from the input.
struct Shapes<'a> {
    input: &'a Tensor,
    statistics: Vec<i64>,
    parameters: i64,
}

impl<'a> Shapes<'a> {
    fn of_rows(input: &'a Tensor) -> Result<Self> {
        floats("input", input, 1..=15)?;
        let (&width, rows) = input.shape().split_last().expect("it has a dimension");
        Ok(Self { input, statistics: rows.into(), parameters: width })
    }

    fn of_groups(input: &'a Tensor, mean: &Tensor) -> Result<Self> {
        floats("input", input, 2..=5)?;
        let (batch, channels) = (input.shape()[0], input.shape()[1]);
        ensure!(
            matches!(*mean.shape(), [_, groups] if groups > 0 && channels % groups == 0),
            "argument 'mean': expected the shape [{batch}, a divisor of {channels}], got {mean}"
        );
        Ok(Self { input, statistics: vec![batch, mean.shape()[1]], parameters: channels })
    }

    fn data<'b>(&self, name: &str, tensor: impl TensorArgument<'b>) -> Result {
        exactly(name, tensor, self.input.dtype(), self.input.shape())
    }

    fn statistic(&self, name: &str, tensor: &Tensor) -> Result {
        exactly(name, tensor, self.input.dtype().statistics(), &self.statistics)
    }

    fn parameter<'b>(&self, name: &str, tensor: impl TensorArgument<'b>) -> Result {
        any_float(name, tensor, &[self.parameters])
    }

    fn forward(&self, args: &opdock_layer_norm_args) -> Result {
        self.parameter("weight", args.weight)?;
        self.parameter("bias", args.bias)?;
        self.data("output", args.output)?;
        self.statistic("mean", args.mean)?;
        self.statistic("invstd", args.invstd)?;
        finite_and_not_negative("eps", args.eps)
    }

    fn backward(&self, args: &opdock_layer_norm_backward_args) -> Result {
        self.data("grad_output", args.grad_output)?;
        self.parameter("weight", args.weight)?;
        self.statistic("mean", args.mean)?;
        self.statistic("invstd", args.invstd)?;
        self.data("grad_input", args.grad_input)?;
        self.parameter("grad_weight", args.grad_weight)?;
        self.parameter("grad_bias", args.grad_bias)
    }
}

pub fn layer(args: &opdock_layer_norm_args) -> Result {
    Shapes::of_rows(args.input)?.forward(args)
}

pub fn layer_backward(args: &opdock_layer_norm_backward_args) -> Result {
    Shapes::of_rows(args.input)?.backward(args)
}

/// Group norm has the arguments of layer norm.
pub fn group(args: &opdock_layer_norm_args) -> Result {
    Shapes::of_groups(args.input, args.mean)?.forward(args)
}

pub fn group_backward(args: &opdock_layer_norm_backward_args) -> Result {
    Shapes::of_groups(args.input, args.mean)?.backward(args)
}

pub fn rms(args: &opdock_rms_norm_args) -> Result {
    let shapes = Shapes::of_rows(args.input)?;
    shapes.parameter("weight", args.weight)?;
    shapes.data("output", args.output)?;
    shapes.statistic("invrms", args.invrms)?;
    finite_and_not_negative("eps", args.eps)
}

pub fn rms_backward(args: &opdock_rms_norm_backward_args) -> Result {
    let shapes = Shapes::of_rows(args.input)?;
    shapes.data("grad_output", args.grad_output)?;
    shapes.parameter("weight", args.weight)?;
    shapes.statistic("invrms", args.invrms)?;
    shapes.data("grad_input", args.grad_input)?;
    shapes.parameter("grad_weight", args.grad_weight)
}
