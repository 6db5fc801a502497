//! Layer, RMS and group norm, and their gradients.

mod composite;
mod validate;

use super::register::layer;
use composite::Norm;
use opdock_sdk::compose::Array;
use opdock_sdk::ops::*;
use opdock_sdk::{Call, Output, Registrar, Result, Tensor};

pub fn register(registrar: &mut Registrar) -> Result {
    layer::<LayerNorm>(registrar, |_, args| validate::layer(args), |call, args| forward(call, args, None))?;
    layer::<LayerNormBackward>(
        registrar,
        |_, args| validate::layer_backward(args),
        |call, args| backward(call, args, None),
    )?;
    layer::<RmsNorm>(registrar, |_, args| validate::rms(args), rms_forward)?;
    layer::<RmsNormBackward>(registrar, |_, args| validate::rms_backward(args), rms_backward)?;
    layer::<GroupNorm>(
        registrar,
        |_, args| validate::group(&as_layer(args)),
        |call, args| forward(call, &as_layer(args), Some(args.mean.shape()[1])),
    )?;
    layer::<GroupNormBackward>(
        registrar,
        |_, args| validate::group_backward(&as_layer_backward(args)),
        |call, args| backward(call, &as_layer_backward(args), Some(args.mean.shape()[1])),
    )
}

/// Gives a call's tensors the dimensions of its data: `[rows..., W]`, or `[N, G, channels, ...]` for group norm.
struct Views<'a> {
    call: &'a Call,
    input: &'a Tensor,
    groups: Option<i64>,
}

impl<'a> Views<'a> {
    fn data(&self, array: Array<'a>) -> Array<'a> {
        self.groups.map_or(array.clone(), |groups| array.split(1, groups))
    }

    fn parameter(&self, array: Array<'a>) -> Array<'a> {
        let ndim = self.input.shape().len();
        match self.groups {
            Some(groups) => array.split(0, groups).unsqueeze_many(2, ndim - 2).unsqueeze(0),
            None => array.unsqueeze_many(0, ndim - 1),
        }
    }

    fn norm(&self, weight: Option<&'a Tensor>, mean: Option<Array<'a>>, invstd: Array<'a>) -> Norm<'a> {
        let input = self.data(Array::of(self.input));
        let (first_normalized, ndim) = (invstd.ndim(), input.ndim());
        let statistic = |array: Array<'a>| array.unsqueeze_many(first_normalized, ndim - first_normalized);
        let weight = weight.map(|weight| self.parameter(Array::of(weight)));
        Norm { call: self.call, first_normalized, input, weight, mean: mean.map(statistic), invstd: statistic(invstd) }
    }

    /// `results` are the gradients of the input, the weight and the bias.
    fn gradients(&self, norm: &Norm<'a>, grad_output: &'a Tensor, results: [Option<&'a Output>; 3]) -> Result {
        let grad_output = self.data(Array::of(grad_output));
        let [grad_input, parameters @ ..] = results.map(|result| result.map(Array::of_output));
        if let Some(grad_input) = grad_input {
            norm.input_gradient(&grad_output, &self.data(grad_input))?;
        }
        let [weight, bias] = parameters.map(|array| array.map(|array| self.parameter(array)));
        norm.parameter_gradients(&grad_output, weight, bias)
    }
}

fn forward(call: &Call, args: &opdock_layer_norm_args, groups: Option<i64>) -> Result {
    let views = Views { call, input: args.input, groups };
    let norm = views.norm(args.weight, Some(Array::of_output(args.mean)), Array::of_output(args.invstd));
    let bias = args.bias.map(|bias| views.parameter(Array::of(bias)));
    norm.forward(bias.as_ref(), args.eps, &views.data(Array::of_output(args.output)))
}

fn backward(call: &Call, args: &opdock_layer_norm_backward_args, groups: Option<i64>) -> Result {
    let views = Views { call, input: args.input, groups };
    let norm = views.norm(args.weight, Some(Array::of(args.mean)), Array::of(args.invstd));
    views.gradients(&norm, args.grad_output, [args.grad_input, args.grad_weight, args.grad_bias])
}

fn rms_forward(call: &Call, args: &opdock_rms_norm_args) -> Result {
    let norm = Views { call, input: args.input, groups: None }.norm(args.weight, None, Array::of_output(args.invrms));
    norm.forward(None, args.eps, &Array::of_output(args.output))
}

fn rms_backward(call: &Call, args: &opdock_rms_norm_backward_args) -> Result {
    let views = Views { call, input: args.input, groups: None };
    let norm = views.norm(args.weight, None, Array::of(args.invrms));
    views.gradients(&norm, args.grad_output, [args.grad_input, args.grad_weight, None])
}

/// Group norm's arguments differ from layer norm's only in their shapes.
fn as_layer<'a>(args: &opdock_group_norm_args<'a>) -> opdock_layer_norm_args<'a> {
    let opdock_group_norm_args { struct_size, input, weight, bias, eps, output, mean, invstd } = *args;
    opdock_layer_norm_args { struct_size, input, weight, bias, eps, output, mean, invstd }
}

fn as_layer_backward<'a>(args: &opdock_group_norm_backward_args<'a>) -> opdock_layer_norm_backward_args<'a> {
    opdock_layer_norm_backward_args {
        struct_size: args.struct_size,
        grad_output: args.grad_output,
        input: args.input,
        weight: args.weight,
        mean: args.mean,
        invstd: args.invstd,
        grad_input: args.grad_input,
        grad_weight: args.grad_weight,
        grad_bias: args.grad_bias,
    }
}
