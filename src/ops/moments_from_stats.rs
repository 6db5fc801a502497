//! `batch_norm_moments` for a device that has only `batch_norm_stats`: the pass over the data stays on the device,
//! and the host converts two values for each channel.

use super::batch_norm::Channels;
use crate::context::Context;
use crate::dispatch::native_kernel;
use crate::fallback::{HostCopy, Staging};
use crate::{args::Args, registry};
use opdock_sdk::abi::*;
use opdock_sdk::{Call, Error, Operator, Registrar, Result, Transfer, View, ops};

/// Too small to hide any variance that matters, yet it keeps the `invstd` of a constant channel finite.
const EPS: f64 = 1e-30;

pub fn register(registrar: &mut Registrar) -> Result {
    registrar.composite::<ops::BatchNormMoments>(run)
}

fn run(call: &Call, args: &opdock_batch_norm_moments_args) -> Result {
    let context = Context::of(call);
    let stats_op = registry::read().op("batch_norm_stats")?;
    if native_kernel(stats_op, context.device.kind).is_none() {
        return Err(Error::unsupported("it needs a kernel for batch_norm_stats"));
    }
    let Channels { count: channels, statistics } = Channels::of_input(args.input)?;
    let row_bytes = channels as usize * statistics.size();
    let scratch = call.scratch(2 * row_bytes)?;
    // SAFETY: the scratch memory holds both rows.
    let [mean, invstd] = [0, row_bytes as u64].map(|offset| unsafe {
        View::new(context.device.location, scratch.base(), offset, statistics, &[channels], None)
    });
    call.dispatch::<ops::BatchNormStats>(&opdock_batch_norm_stats_args {
        struct_size: ops::BatchNormStats::ARGS_SIZE,
        input: args.input,
        eps: EPS,
        mean: &mean,
        invstd: &invstd,
    })?;
    let mut rows = vec![0u8; 2 * row_bytes];
    let (to, bytes) = (rows.as_mut_ptr().cast(), rows.len() as u64);
    let download =
        Transfer { to, to_offset: 0, from: scratch.base(), from_offset: 0, bytes, direction: OPDOCK_COPY_TO_HOST };
    // SAFETY: both sides hold two rows, and outlive the wait.
    unsafe { call.copy(download) }.and(call.synchronize())?;
    let values: Vec<f64> = rows.chunks(statistics.size()).filter_map(|element| statistics.decode(element)).collect();
    let (means, invstds) = values.split_at(channels as usize);
    write_moments(&context, args, means, invstds)
}

fn write_moments(context: &Context, args: &opdock_batch_norm_moments_args, means: &[f64], invstds: &[f64]) -> Result {
    let count = args.input.len().checked_div(means.len()).unwrap_or(0);
    let squared_distances = invstds.iter().map(|invstd| match invstd.powi(-2) - EPS {
        variance if count == 0 || variance < 0.0 => 0.0,
        variance => variance * count as f64,
    });
    let means = means.iter().map(|&mean| if count == 0 { 0.0 } else { mean });
    let moments = means.chain(invstds.iter().map(|_| 0.0)).chain(squared_distances);

    // With its input left out, the call's own copy on the host holds just the two outputs.
    let words = [ops::BatchNormMoments::ARGS_SIZE, 0, &raw const *args.moments as u64, &raw const *args.count as u64];
    let op = registry::read().op("batch_norm_moments")?;
    // SAFETY: both tensors are validated, and the empty slot is never read as one.
    let copy = HostCopy::read(op, context, unsafe { Args::new(&words) }, Staging::Inputs)?;
    let values = [moments.collect(), vec![count as f64]];
    for ((_, tensor), values) in copy.args().tensors(&op.schema).zip(values) {
        let size = tensor.dtype().size();
        for (offset, value) in tensor.offsets().zip(values) {
            // SAFETY: this is one element of a tensor on the host.
            let element =
                unsafe { std::slice::from_raw_parts_mut(tensor.address::<u8>().offset(offset * size as isize), size) };
            tensor.dtype().encode(value, element);
        }
    }
    copy.write_back(context)
}
