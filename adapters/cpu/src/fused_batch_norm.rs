//! The pieces of the fused batch norm, one element at a time.

use opdock_sdk::compose::Array;
use opdock_sdk::ops::*;
use opdock_sdk::{Call, Packing, Registrar, Result, Tensor, try_filled};

pub fn register(registrar: &mut Registrar) -> Result {
    registrar.kernel::<FusedBatchNormElemt>("cpu", elemt)?;
    registrar.kernel::<FusedBatchNormBackwardReduce>("cpu", backward_reduce)?;
    registrar.kernel::<FusedBatchNormBackwardElemt>("cpu", backward_elemt)
}

/// Gives an element's byte and bit in the mask, with both tensors in row-major order.
fn locate(input: &Tensor, mask: &Tensor) -> impl Fn(usize) -> (usize, usize) + use<> {
    let packing = Packing::of(input, mask).expect("the validator accepts no other mask");
    let [_, channels, positions] = Packing::unpacked_shape(input).map(|size| size as usize);
    move |index| {
        let (n, c, s) = (index / positions / channels, index / positions % channels, index % positions);
        match packing {
            Packing::Positions => ((n * channels + c) * positions.div_ceil(8) + s / 8, s % 8),
            Packing::Channels => ((n * channels.div_ceil(8) + c / 8) * positions + s, c % 8),
        }
    }
}

fn elemt(call: &Call, args: &opdock_fused_batch_norm_elemt_args) -> Result {
    let [_, channels, positions] = Packing::unpacked_shape(args.input).map(|size| size as usize);
    let optional = |tensor: Option<&Tensor>| tensor.map(|tensor| call.read(tensor)).transpose();
    let (weight, bias, residual) = (optional(args.weight)?, optional(args.bias)?, optional(args.residual)?);
    let (mean, invstd) = (call.read(args.mean)?, call.read(args.invstd)?);
    let mut values = call.read(args.input)?;
    for (index, value) in values.iter_mut().enumerate() {
        let c = index / positions % channels;
        let scale = invstd[c] * weight.as_ref().map_or(1.0, |it| it[c]);
        let shift = bias.as_ref().map_or(0.0, |it| it[c]) + residual.as_ref().map_or(0.0, |it| it[index]);
        let sum = (*value - mean[c]) * scale + shift;
        *value = if sum <= 0.0 { 0.0 } else { sum };
    }
    call.write(args.output, &values)?;
    let Some(mask) = args.mask else { return Ok(()) };
    let mut bytes = try_filled(0.0, mask.len())?;
    for (byte, bit) in (0..values.len()).filter(|&index| values[index] != 0.0).map(locate(args.input, mask)) {
        bytes[byte] += f64::from(1 << bit);
    }
    call.write(mask, &bytes)
}

fn masked<'a>(call: &'a Call, grad_output: &Tensor, mask: &Tensor) -> Result<Array<'a>> {
    let (mut values, bytes) = (call.read(grad_output)?, call.read(mask)?);
    for (index, (byte, bit)) in (0..values.len()).map(locate(grad_output, mask)).enumerate() {
        if bytes[byte] as u8 >> bit & 1 == 0 {
            values[index] = 0.0;
        }
    }
    let masked = Array::scratch(call, grad_output.dtype(), grad_output.shape())?;
    call.write(&masked.output(), &values)?;
    Ok(masked)
}

fn backward_reduce(call: &Call, args: &opdock_fused_batch_norm_backward_reduce_args) -> Result {
    let grad_output = &masked(call, args.grad_output, args.mask)?.input();
    call.dispatch::<BatchNormBackwardReduce>(&opdock_batch_norm_backward_reduce_args { grad_output, ..args.unfused() })
}

fn backward_elemt(call: &Call, args: &opdock_fused_batch_norm_backward_elemt_args) -> Result {
    let grad_output = &masked(call, args.grad_output, args.mask)?.input();
    if let Some(unfused) = args.unfused() {
        call.dispatch::<BatchNormBackwardElemt>(&opdock_batch_norm_backward_elemt_args { grad_output, ..unfused })?;
    }
    args.grad_residual.map_or(Ok(()), |grad_residual| call.write(grad_residual, &call.read(grad_output)?))
}
