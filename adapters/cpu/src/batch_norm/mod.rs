//! The batch-norm operators.
//!
//! Each is a reduction, a map or both. `grid` cuts those into tasks, which `schedule` runs. `layout` cuts a task into
//! tiles, and `tile` has the vector loops. The fused operators are the same passes with more tensors.

mod bundle;
mod grid;
mod layout;
mod mask;
mod per_channel;
mod schedule;
mod staging;
mod statistics;
mod tensors;
mod tile;

use bundle::{bundles, on_bundles};
use layout::Layout;
use opdock_sdk::ops::*;
use opdock_sdk::{Call, Float, Registrar, Result, Tensor, composite, ensure, ops, try_collect};
use per_channel::{Values, get_count, set_count, set_optional, total_count};
use schedule::Schedule;
use statistics::{BatchStatistics, Moments, Normalizer, ParameterGradients, rounded};
use std::ops::Range;
use tensors::Tensors;

pub fn register(registrar: &mut Registrar) -> Result {
    registrar.kernel::<ops::BatchNormStats>("cpu", stats)?;
    registrar.kernel::<ops::BatchNormMoments>("cpu", moments)?;
    registrar.kernel::<ops::BatchNormGatherStatsWithCounts>("cpu", gather_stats_with_counts)?;
    registrar.kernel::<ops::BatchNormMergeMoments>("cpu", merge_moments)?;
    registrar.kernel::<ops::BatchNormElemt>("cpu", |call, args| {
        elemt(call, args, Tensors::forward(args.input, Some(args.output)))
    })?;
    registrar.kernel::<ops::BatchNormBackwardReduce>("cpu", |call, args| {
        backward_reduce(call, args, Tensors::backward(args.input, args.grad_output, None))
    })?;
    registrar.kernel::<ops::BatchNormBackwardElemt>("cpu", |call, args| {
        backward_elemt(call, args, Tensors::backward(args.input, args.grad_output, Some(args.grad_input)))
    })?;
    registrar.kernel::<ops::SyncBatchNormForward>("cpu", |call, args| match args.group {
        Some(_) => composite::sync_batch_norm_forward(call, args),
        None => layer_forward(call, args, Tensors::forward(args.input, Some(args.output))),
    })?;
    registrar.kernel::<ops::SyncBatchNormBackward>("cpu", |call, args| {
        let tensors = Tensors::backward(args.input, args.grad_output, args.grad_input);
        layer_backward(call, args, tensors, &|| composite::sync_batch_norm_backward(call, args))
    })?;
    register_fused(registrar)
}

fn register_fused(registrar: &mut Registrar) -> Result {
    registrar.kernel::<ops::FusedBatchNormElemt>("cpu", |call, args| {
        let tensors = Tensors::forward(args.input, Some(args.output));
        elemt(call, &args.unfused(), tensors.rectified(args.residual, args.mask))
    })?;
    registrar.kernel::<ops::FusedBatchNormBackwardReduce>("cpu", |call, args| {
        let tensors = Tensors::backward(args.input, args.grad_output, None);
        backward_reduce(call, &args.unfused(), tensors.masked(args.mask, None))
    })?;
    registrar.kernel::<ops::FusedBatchNormBackwardElemt>("cpu", |call, args| {
        let tensors = Tensors::backward(args.input, args.grad_output, args.grad_input);
        let tensors = tensors.masked(args.mask, args.grad_residual);
        match (args.unfused(), args.grad_residual) {
            (Some(unfused), _) => backward_elemt(call, &unfused, tensors),
            (None, Some(_)) => Schedule::new(call, &Layout::new(tensors)).map(&|_| Default::default()),
            (None, None) => Ok(()),
        }
    })?;
    registrar.kernel::<ops::FusedBatchNormForward>("cpu", |call, args| {
        let tensors = Tensors::forward(args.input, Some(args.output));
        match args.group {
            Some(_) => composite::fused_batch_norm_forward(call, args),
            None => layer_forward(call, &args.unfused(), tensors.rectified(args.residual, args.mask)),
        }
    })?;
    registrar.kernel::<ops::FusedBatchNormBackward>("cpu", |call, args| {
        let tensors = Tensors::backward(args.input, args.grad_output, args.grad_input);
        let in_pieces = || composite::fused_batch_norm_backward(call, args);
        layer_backward(call, &args.unfused(), tensors.masked(args.mask, args.grad_residual), &in_pieces)
    })
}

/// The centres that the sums of a forward pass are about: each channel's first element, if it has any.
fn first_elements(input: &Tensor) -> Option<Values<'_>> {
    (!input.is_empty()).then(|| Values::first_of_data(input))
}

fn stats(call: &Call, args: &opdock_batch_norm_stats_args) -> Result {
    let layout = Layout::new(Tensors::forward(args.input, None));
    let results = BatchStatistics::new([args.mean, args.invstd], [None; 2], 0.0, args.eps);
    Schedule::new(call, &layout).reduce(first_elements(args.input), &|channels, sums| {
        on_bundles!(results.write(channels, &Moments::from_sums(sums, layout.positions)))
    })
}

fn moments(call: &Call, args: &opdock_batch_norm_moments_args) -> Result {
    let layout = Layout::new(Tensors::forward(args.input, None));
    let [origin, offset, m2] = [0, 1, 2].map(|row| Values::row(args.moments, &[row]));
    let statistics = Float::of(args.moments);
    set_count(args.count, layout.positions as i64);
    Schedule::new(call, &layout).reduce(first_elements(args.input), &|channels, sums| {
        on_bundles! {
            let moments = Moments::from_sums(sums, layout.positions).rounded(statistics);
            origin.set(channels, moments.origin);
            offset.set(channels, moments.offset);
            m2.set(channels, moments.m2);
        }
    })
}

/// Merges the ranks that have elements, in order, and gives their total count.
///
/// `of_rank` takes a rank and its count, and gives what reads that rank's moments.
fn merge_ranks<Read: Fn(&Range<usize>) -> Moments>(
    counts: &Tensor,
    channels: usize,
    results: &BatchStatistics,
    of_rank: impl Fn(usize, f64) -> Read,
) -> Result<i64> {
    let total = total_count("counts", counts)?;
    let ranks = (0..counts.len()).map(|rank| (rank, get_count(counts, rank))).filter(|&(_, count)| count > 0);
    let ranks = try_collect(ranks.map(|(rank, count)| of_rank(rank, count as f64)))?;
    on_bundles! {
        for channels in bundles(0..channels) {
            let mut merged = Moments::default();
            for (index, read) in ranks.iter().enumerate() {
                let moments = read(&channels);
                merged = if index == 0 { moments } else { merged.merge(moments) };
            }
            results.write(&channels, &merged);
        }
    }
    Ok(total)
}

fn gather_stats_with_counts(_: &Call, args: &opdock_batch_norm_gather_stats_with_counts_args) -> Result {
    let running = [args.running_mean, args.running_var];
    let results = BatchStatistics::new([args.mean, args.invstd], running, args.momentum, args.eps);
    let of_rank = |rank, count| {
        let [mean, invstd] = [args.means, args.invstds].map(|all| Values::row(all, &[rank]));
        #[inline(always)]
        move |channels: &Range<usize>| Moments::from_invstd(count, mean.get(channels), invstd.get(channels), args.eps)
    };
    merge_ranks(args.counts, args.mean.len(), &results, of_rank).map(drop)
}

fn merge_moments(_: &Call, args: &opdock_batch_norm_merge_moments_args) -> Result {
    let running = [args.running_mean, args.running_var];
    let results = BatchStatistics::new([args.mean, args.invstd], running, args.momentum, args.eps);
    let of_rank = |rank, count| {
        let [origin, offset, m2] = [0, 1, 2].map(|row| Values::row(args.moments, &[rank, row]));
        #[inline(always)]
        move |channels: &Range<usize>| Moments {
            count,
            origin: origin.get(channels),
            offset: offset.get(channels),
            m2: m2.get(channels),
        }
    };
    set_count(args.count, merge_ranks(args.counts, args.mean.len(), &results, of_rank)?);
    Ok(())
}

fn elemt(call: &Call, args: &opdock_batch_norm_elemt_args, tensors: Tensors) -> Result {
    let layout = Layout::new(tensors);
    let normalizer = Normalizer::new(layout.dtype, args.mean, args.invstd, args.weight);
    let bias = args.bias.map(Values::of);
    Schedule::new(call, &layout).map(&|channels| on_bundles!(normalizer.forward(channels, &bias)))
}

fn backward_reduce(call: &Call, args: &opdock_batch_norm_backward_reduce_args, tensors: Tensors) -> Result {
    let gradients = ParameterGradients::new(args.invstd, args.grad_weight, args.grad_bias);
    let [sum_dy, sum_dy_xmu] = [args.sum_dy, args.sum_dy_xmu].map(|sum| sum.map(Values::of));
    Schedule::new(call, &Layout::new(tensors)).reduce(Some(Values::of(args.mean)), &|channels, sums| {
        on_bundles! {
            set_optional(&sum_dy, channels, sums.linear);
            set_optional(&sum_dy_xmu, channels, sums.quadratic);
            gradients.write(channels, sums);
        }
    })
}

/// The total of the argument `name`, which the input gradient divides by.
fn divisor(name: &str, counts: &Tensor, input: &Tensor) -> Result<i64> {
    let total = total_count(name, counts)?;
    ensure!(total > 0 || input.is_empty(), "argument '{name}': expected a total above 0 for input {input}, got 0");
    Ok(total)
}

fn backward_elemt(call: &Call, args: &opdock_batch_norm_backward_elemt_args, tensors: Tensors) -> Result {
    let count = divisor("counts", args.counts, args.input)?;
    let layout = Layout::new(tensors);
    let normalizer = Normalizer::new(layout.dtype, args.mean, args.invstd, args.weight);
    let [sum_dy, sum_dy_xmu] = [args.sum_dy, args.sum_dy_xmu].map(Values::of);
    Schedule::new(call, &layout).map(&|channels| {
        on_bundles!(normalizer.backward(channels, sum_dy.get(channels), sum_dy_xmu.get(channels), count))
    })
}

/// Without a group nothing has to happen between the two passes, so they run together. Values are rounded where the
/// composite would store them, so that both ways give the same bits.
fn layer_forward(call: &Call, args: &opdock_sync_batch_norm_forward_args, tensors: Tensors) -> Result {
    let layout = Layout::new(tensors);
    let running = [args.running_mean, args.running_var];
    let results = BatchStatistics::new([args.mean, args.invstd], running, args.momentum, args.eps);
    let normalizer = Normalizer::new(layout.dtype, args.mean, args.invstd, args.weight);
    let bias = args.bias.map(Values::of);
    let statistics = Float::of(args.mean);
    Schedule::new(call, &layout).reduce_and_map(
        first_elements(args.input),
        &|channels, sums| {
            on_bundles!(results.write(channels, &Moments::from_sums(sums, layout.positions).rounded(statistics)))
        },
        &|channels, _| on_bundles!(normalizer.forward(channels, &bias)),
    )?;
    set_count(args.count, layout.positions as i64);
    Ok(())
}

/// Runs the passes together as `layer_forward` does, or else calls `in_pieces`, which is the composite.
fn layer_backward(
    call: &Call,
    args: &opdock_sync_batch_norm_backward_args,
    tensors: Tensors,
    in_pieces: &dyn Fn() -> Result,
) -> Result {
    if args.grad_input.is_none() {
        return in_pieces();
    }
    // The composite would refuse a bad count only after writing the parameters' gradients.
    let count = divisor("count", args.count, args.input)?;
    if args.group.is_some() {
        return in_pieces();
    }
    let layout = Layout::new(tensors);
    let normalizer = Normalizer::new(layout.dtype, args.mean, args.invstd, args.weight);
    let gradients = ParameterGradients::new(args.invstd, args.grad_weight, args.grad_bias);
    let statistics = Float::of(args.mean);
    Schedule::new(call, &layout).reduce_and_map(
        Some(Values::of(args.mean)),
        &|channels, sums| on_bundles!(gradients.write(channels, sums)),
        &|channels, sums| {
            on_bundles! {
                let (sum_dy, sum_dy_xmu) = (rounded(statistics, sums.linear), rounded(statistics, sums.quadratic));
                normalizer.backward(channels, sum_dy, sum_dy_xmu, count)
            }
        },
    )
}
