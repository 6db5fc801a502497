//! The batch-norm operators.
//!
//! Each is a reduction, a map or both. `schedule` divides those among threads, `layout` cuts the parts into tiles,
//! and `tile` has the vector loops.

mod layout;
mod per_channel;
mod schedule;
mod staging;
mod statistics;
mod tile;

use layout::Layout;
use opdock_sdk::abi::*;
use opdock_sdk::{Call, Registrar, Result, Tensor, composite, ensure, ops};
use per_channel::{get, get_count, set, set_count, total_count};
use schedule::Schedule;
use statistics::{Moments, Normalizer, Outcome, rounded};
use tile::Sums;

pub fn register(registrar: &mut Registrar) -> Result {
    registrar.kernel::<ops::BatchNormStats>("cpu", stats)?;
    registrar.kernel::<ops::BatchNormMoments>("cpu", moments)?;
    registrar.kernel::<ops::BatchNormGatherStatsWithCounts>("cpu", gather_stats_with_counts)?;
    registrar.kernel::<ops::BatchNormMergeMoments>("cpu", merge_moments)?;
    registrar.kernel::<ops::BatchNormElemt>("cpu", elemt)?;
    registrar.kernel::<ops::BatchNormBackwardReduce>("cpu", backward_reduce)?;
    registrar.kernel::<ops::BatchNormBackwardElemt>("cpu", backward_elemt)?;
    registrar.kernel::<ops::SyncBatchNormForward>("cpu", layer_forward)?;
    registrar.kernel::<ops::SyncBatchNormBackward>("cpu", layer_backward)
}

fn stats(call: &Call, args: &opdock_batch_norm_stats_args) -> Result {
    let layout = Layout::new(args.input, None, None);
    Schedule::new(call, &layout).reduce(&|channel| layout.first_input(channel), &|channel, sums| {
        let moments = Moments::from_sums(sums, layout.positions);
        set(args.mean, [channel], moments.mean());
        set(args.invstd, [channel], moments.invstd(args.eps));
    })
}

fn moments(call: &Call, args: &opdock_batch_norm_moments_args) -> Result {
    let layout = Layout::new(args.input, None, None);
    set_count(args.count, layout.positions as i64);
    Schedule::new(call, &layout).reduce(&|channel| layout.first_input(channel), &|channel, sums| {
        let moments = Moments::from_sums(sums, layout.positions).rounded(args.moments.dtype());
        for (row, value) in [moments.origin, moments.offset, moments.m2].into_iter().enumerate() {
            set(args.moments, [row, channel], value);
        }
    })
}

/// Merges the ranks that have elements, in order, and gives their total count.
fn merge_ranks(counts: &Tensor, outcome: &Outcome, of_rank: impl Fn(usize, usize, f64) -> Moments) -> Result<i64> {
    let total = total_count("counts", counts)?;
    for channel in 0..outcome.mean.len() {
        let ranks = (0..counts.len()).map(|rank| (rank, get_count(counts, rank))).filter(|&(_, count)| count > 0);
        let merged = ranks.map(|(rank, count)| of_rank(rank, channel, count as f64)).reduce(Moments::merge);
        outcome.write(channel, merged.unwrap_or_default());
    }
    Ok(total)
}

fn gather_stats_with_counts(_: &Call, args: &opdock_batch_norm_gather_stats_with_counts_args) -> Result {
    let opdock_batch_norm_gather_stats_with_counts_args {
        mean, invstd, running_mean, running_var, momentum, eps, ..
    } = *args;
    let outcome = Outcome { mean, invstd, running_mean, running_var, momentum, eps };
    merge_ranks(args.counts, &outcome, |rank, channel, count| {
        Moments::from_invstd(count, get(args.means, [rank, channel]), get(args.invstds, [rank, channel]), eps)
    })
    .map(drop)
}

fn merge_moments(_: &Call, args: &opdock_batch_norm_merge_moments_args) -> Result {
    let opdock_batch_norm_merge_moments_args { mean, invstd, running_mean, running_var, momentum, eps, .. } = *args;
    let outcome = Outcome { mean, invstd, running_mean, running_var, momentum, eps };
    let total = merge_ranks(args.counts, &outcome, |rank, channel, count| {
        let [origin, offset, m2] = [0, 1, 2].map(|row| get(args.moments, [rank, row, channel]));
        Moments { count, origin, offset, m2 }
    })?;
    set_count(args.count, total);
    Ok(())
}

fn elemt(call: &Call, args: &opdock_batch_norm_elemt_args) -> Result {
    let layout = Layout::new(args.input, None, Some(args.output));
    let normalizer = Normalizer { mean: args.mean, invstd: args.invstd, weight: args.weight };
    Schedule::new(call, &layout).map(&|channel| normalizer.forward(channel, args.bias))
}

fn write_parameter_gradients(channel: usize, sums: Sums, invstd: &Tensor, [weight, bias]: [Option<&Tensor>; 2]) {
    // An empty rank's share is 0 even where the batch's `invstd` is not finite.
    set(weight, [channel], if sums.quadratic == 0.0 { 0.0 } else { get(invstd, [channel]) * sums.quadratic });
    set(bias, [channel], sums.linear);
}

fn backward_reduce(call: &Call, args: &opdock_batch_norm_backward_reduce_args) -> Result {
    let layout = Layout::new(args.input, Some(args.grad_output), None);
    Schedule::new(call, &layout).reduce(&|channel| get(args.mean, [channel]), &|channel, sums| {
        set(args.sum_dy, [channel], sums.linear);
        set(args.sum_dy_xmu, [channel], sums.quadratic);
        write_parameter_gradients(channel, sums, args.invstd, [args.grad_weight, args.grad_bias]);
    })
}

/// The total of the argument `name`, which the input gradient divides by.
fn divisor(name: &str, counts: &Tensor, input: &Tensor) -> Result<i64> {
    let total = total_count(name, counts)?;
    ensure!(total > 0 || input.is_empty(), "argument '{name}': expected a total above 0 for input {input}, got 0");
    Ok(total)
}

fn backward_elemt(call: &Call, args: &opdock_batch_norm_backward_elemt_args) -> Result {
    let count = divisor("counts", args.counts, args.input)?;
    let layout = Layout::new(args.input, Some(args.grad_output), Some(args.grad_input));
    let normalizer = Normalizer { mean: args.mean, invstd: args.invstd, weight: args.weight };
    Schedule::new(call, &layout).map(&|channel| {
        normalizer.backward(channel, get(args.sum_dy, [channel]), get(args.sum_dy_xmu, [channel]), count)
    })
}

/// Without a group nothing has to happen between the two passes, so they are fused. Values are rounded where the
/// composite would store them, so that both ways give the same bits.
fn layer_forward(call: &Call, args: &opdock_sync_batch_norm_forward_args) -> Result {
    if args.group.is_some() {
        return composite::sync_batch_norm_forward(call, args);
    }
    let opdock_sync_batch_norm_forward_args { mean, invstd, running_mean, running_var, momentum, eps, .. } = *args;
    let outcome = Outcome { mean, invstd, running_mean, running_var, momentum, eps };
    let normalizer = Normalizer { mean, invstd, weight: args.weight };
    let layout = Layout::new(args.input, None, Some(args.output));
    set_count(args.count, layout.positions as i64);
    Schedule::new(call, &layout).reduce_and_map(&|channel| layout.first_input(channel), &|channel, sums| {
        outcome.write(channel, Moments::from_sums(sums, layout.positions).rounded(mean.dtype()));
        normalizer.forward(channel, args.bias)
    })
}

/// Fused as `layer_forward` is.
fn layer_backward(call: &Call, args: &opdock_sync_batch_norm_backward_args) -> Result {
    if args.group.is_some() || args.grad_input.is_none() {
        return composite::sync_batch_norm_backward(call, args);
    }
    let count = divisor("count", args.count, args.input)?;
    let normalizer = Normalizer { mean: args.mean, invstd: args.invstd, weight: args.weight };
    let layout = Layout::new(args.input, Some(args.grad_output), args.grad_input);
    Schedule::new(call, &layout).reduce_and_map(&|channel| get(args.mean, [channel]), &|channel, sums| {
        write_parameter_gradients(channel, sums, args.invstd, [args.grad_weight, args.grad_bias]);
        let [sum_dy, sum_dy_xmu] = [sums.linear, sums.quadratic].map(|sum| rounded(args.mean.dtype(), sum));
        normalizer.backward(channel, sum_dy, sum_dy_xmu, count)
    })
}
