//! `batch_norm_moments` from a device's own `batch_norm_stats`, which makes the pass over the data.

use super::channels::{Data, not_negative};
use super::forward::{store_moments, write_count};
use opdock_sdk::compose::{Array, Pass};
use opdock_sdk::ops::*;
use opdock_sdk::{Call, Operator, Result, try_filled};

/// Too small to hide any variance that matters, yet it keeps the `invstd` of a constant channel finite.
const EPS: f64 = 1e-30;

/// The mean and `invstd`.
fn stats<'a>(call: &'a Call, args: &opdock_batch_norm_moments_args, data: &Data) -> Result<[Array<'a>; 2]> {
    let [mean, invstd] = data.scratch_statistics(call)?;
    call.dispatch::<BatchNormStats>(&opdock_batch_norm_stats_args {
        struct_size: BatchNormStats::ARGS_SIZE,
        input: args.input,
        eps: EPS,
        mean: &mean.output(),
        invstd: &invstd.output(),
    })?;
    Ok([mean, invstd])
}

pub fn on_device(call: &Call, args: &opdock_batch_norm_moments_args) -> Result {
    let data = Data::of(args.input);
    if data.count == 0 {
        return super::forward::moments(call, args);
    }
    let [mean, invstd] = stats(call, args, &data)?;
    let pass = Pass::new(call);
    let mean = pass.load(&mean);
    let deviation = 1.0 / pass.load(&invstd);
    let m2 = not_negative(deviation * deviation - EPS) * pass.integer(data.number(), data.count);
    store_moments(&pass, args.moments, [mean, mean.like(0.0), m2]);
    pass.map()?;
    write_count(call, args.count, data.count)
}

/// For a device without primitives: the host converts two values for each channel.
pub fn on_host(call: &Call, args: &opdock_batch_norm_moments_args) -> Result {
    let data = Data::of(args.input);
    let [mean, invstd] = stats(call, args, &data)?;
    let channels = data.channels() as usize;
    let count = data.count as f64;
    let mut moments = try_filled(0.0, args.moments.len())?;
    if count > 0.0 {
        let (means, rest) = moments.split_at_mut(channels);
        means.copy_from_slice(&call.read(&mean.input())?);
        for (squared_distances, invstd) in rest[channels..].iter_mut().zip(call.read(&invstd.input())?) {
            let variance = invstd.powi(-2) - EPS;
            // Not `max`, which would lose a NaN.
            *squared_distances = if variance < 0.0 { 0.0 } else { variance * count };
        }
    }
    call.write(args.moments, &moments)?;
    call.write(args.count, &[count])
}
