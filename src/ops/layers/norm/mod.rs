//! Layer, RMS and group norm, and their gradients.

mod validate;

use opdock_sdk::ops::*;
use opdock_sdk::{Registrar, Result};

pub fn register(registrar: &mut Registrar) -> Result {
    registrar.define::<LayerNorm>(|_, args| validate::layer(args))?;
    registrar.define::<LayerNormBackward>(|_, args| validate::layer_backward(args))?;
    registrar.define::<RmsNorm>(|_, args| validate::rms(args))?;
    registrar.define::<RmsNormBackward>(|_, args| validate::rms_backward(args))?;
    registrar.define::<GroupNorm>(|_, args| validate::group(&as_layer(args)))?;
    registrar.define::<GroupNormBackward>(|_, args| validate::group_backward(&as_layer_backward(args)))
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
