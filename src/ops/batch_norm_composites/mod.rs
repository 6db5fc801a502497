//! The pieces of batch norm, made of the five primitives. The SDK makes the whole layer of these.

mod backward;
mod channels;
mod forward;
mod mask;
mod merge;
mod moments_from_stats;
mod parameter;

use crate::registry::{self, has_primitives};
use crate::runtime::Context;
use opdock_sdk::ops::opdock_batch_norm_moments_args;
use opdock_sdk::{Call, Error, Registrar, Result, ops};

pub fn register(registrar: &mut Registrar) -> Result {
    registrar.composite::<ops::BatchNormMoments>(moments)?;
    registrar.composite_of_primitives::<ops::BatchNormStats>(forward::stats)?;
    registrar.composite_of_primitives::<ops::BatchNormElemt>(forward::elemt)?;
    registrar.composite_of_primitives::<ops::BatchNormGatherStatsWithCounts>(merge::gather_stats)?;
    registrar.composite_of_primitives::<ops::BatchNormMergeMoments>(merge::merge_moments)?;
    registrar.composite_of_primitives::<ops::BatchNormBackwardReduce>(backward::reduce)?;
    registrar.composite_of_primitives::<ops::BatchNormBackwardElemt>(backward::elemt)?;
    registrar.composite_of_primitives::<ops::FusedBatchNormElemt>(forward::fused_elemt)?;
    registrar.composite_of_primitives::<ops::FusedBatchNormBackwardReduce>(backward::fused_reduce)?;
    registrar.composite_of_primitives::<ops::FusedBatchNormBackwardElemt>(backward::fused_elemt)
}

/// Prefers a device's own `batch_norm_stats` to its primitives, so it also serves devices that have none.
fn moments(call: &Call, args: &opdock_batch_norm_moments_args) -> Result {
    let kind = Context::of(call).device.kind;
    let has_stats = registry::read().op("batch_norm_stats")?.native_kernel(kind).is_some();
    let is_forced = registry::read().op("batch_norm_moments")?.switches.has(registry::Switch::ForceFallback);
    match (has_stats, has_primitives(kind) && !is_forced) {
        (true, true) => moments_from_stats::on_device(call, args),
        (true, false) => moments_from_stats::on_host(call, args),
        (false, true) => forward::moments(call, args),
        (false, false) => Err(Error::unsupported("it needs a kernel for batch_norm_stats, or the five primitives")),
    }
}
