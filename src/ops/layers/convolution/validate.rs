//! What makes a call of a convolution or of its gradients valid.

use crate::ops::expect::exactly;
use crate::ops::layers::window::{Axis, check_list, spatial_sizes};
use opdock_sdk::ops::*;
use opdock_sdk::{IntegerList, Result, Tensor, ensure};

/// A tensor, and the name of its argument.
type Named<'a> = (&'static str, &'a Tensor);

/// What the three operators share. Each writes one of the tensors, or rather its gradient, and reads the other two.
pub struct Arguments<'a> {
    input: Named<'a>,
    weight: Named<'a>,
    output: Named<'a>,
    stride: &'a [i64],
    padding: &'a [i64],
    padding_after: Option<&'a IntegerList<'a>>,
    dilation: &'a [i64],
    groups: i64,
}

macro_rules! arguments {
    ($args:ident, $input:ident, $weight:ident, $output:ident) => {
        Arguments {
            input: (stringify!($input), $args.$input),
            weight: (stringify!($weight), $args.$weight),
            output: (stringify!($output), $args.$output),
            stride: $args.stride,
            padding: $args.padding,
            padding_after: $args.padding_after,
            dilation: $args.dilation,
            groups: $args.groups,
        }
    };
}

/// Each of these three gives the spatial dimensions of a valid call.
pub fn forward(args: &opdock_convolution_args) -> Result<Vec<Axis>> {
    let axes = arguments!(args, input, weight, output).axes()?;
    exactly("bias", args.bias, args.output.dtype(), &args.output.shape()[1..2])?;
    Ok(axes)
}

pub fn backward_input(args: &opdock_convolution_backward_input_args) -> Result<Vec<Axis>> {
    let axes = arguments!(args, grad_input, weight, grad_output).axes()?;
    exactly("bias", args.bias, args.grad_input.dtype(), &args.grad_input.shape()[1..2])?;
    Ok(axes)
}

pub fn backward_weight(args: &opdock_convolution_backward_weight_args) -> Result<Vec<Axis>> {
    arguments!(args, input, grad_weight, grad_output).axes()
}

impl Arguments<'_> {
    fn axes(&self) -> Result<Vec<Axis>> {
        let (input_name, input) = self.input;
        let sizes = spatial_sizes(input_name, input)?;
        self.check_weight()?;
        check_list("stride", self.stride, sizes.len(), 1)?;
        check_list("padding", self.padding, sizes.len(), 0)?;
        let padding_after = self.padding_after.map_or(self.padding, |list| list);
        check_list("padding_after", padding_after, sizes.len(), -i64::from(i32::MAX))?;
        check_list("dilation", self.dilation, sizes.len(), 1)?;

        let (weight_name, weight) = self.weight;
        let mut axes = Vec::with_capacity(sizes.len());
        let mut shape = vec![input.shape()[0], weight.shape()[0]];
        for (dim, &size) in sizes.iter().enumerate() {
            let (stride, padding, dilation) = (self.stride[dim], self.padding[dim], self.dilation[dim]);
            let axis = Axis { size, count: 0, taps: weight.shape()[2 + dim], stride, padding, dilation };
            let padded = size.saturating_add(padding + padding_after[dim]);
            ensure!(
                axis.span() <= padded,
                "argument '{weight_name}': its window spans {} positions in dimension {}, but {input} has {padded} with \
                 its padding",
                axis.span(),
                2 + dim
            );
            let count = (padded - axis.span()) / stride + 1;
            axes.push(Axis { count, ..axis });
            shape.push(count);
        }
        exactly(self.output.0, self.output.1, input.dtype(), &shape)?;
        Ok(axes)
    }

    fn check_weight(&self) -> Result {
        let (input, groups) = (self.input.1, self.groups);
        let channels = input.shape()[1];
        ensure!(
            groups > 0 && channels % groups == 0,
            "argument 'groups': expected a divisor of the {channels} channels of {input}, got {groups}"
        );
        let (name, weight) = self.weight;
        let shape = weight.shape();
        let fits = weight.dtype() == input.dtype()
            && shape.len() == input.shape().len()
            && shape[0] % groups == 0
            && shape[1] == channels / groups;
        ensure!(
            fits,
            "argument '{name}': expected {}[a multiple of {groups}, {}, window...] for {input}, got {weight}",
            input.dtype(),
            channels / groups
        );
        check_list(name, &shape[2..], shape.len() - 2, 1)
    }
}
