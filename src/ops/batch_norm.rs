//! What makes a batch-norm call valid.

use super::expect::{any_float, exactly, finite_and_not_negative};
use opdock_sdk::{DType, Output, Packing, Registrar, Result, Tensor, TensorArgument, ensure, ops};

/// The channels of a call, and the dtype of its statistics.
struct Channels {
    count: i64,
    statistics: DType,
}

impl Channels {
    fn of_input(input: &Tensor) -> Result<Self> {
        ensure!(
            input.dtype().is_float() && (2..=5).contains(&input.shape().len()),
            "argument 'input': expected f16, bf16, f32 or f64 with 2 to 5 dimensions, got {input}"
        );
        Ok(Self { count: input.shape()[1], statistics: input.dtype().statistics() })
    }

    /// From every rank's statistics, shaped `[ranks, ...middle, C]`, and their counts.
    fn of_ranks(name: &str, gathered: &Tensor, middle: &[i64], counts: &Tensor) -> Result<Self> {
        let shape = gathered.shape();
        ensure!(
            matches!(gathered.dtype(), DType::F32 | DType::F64)
                && shape.len() == middle.len() + 2
                && shape[1..].starts_with(middle),
            "argument '{name}': expected f32 or f64 of shape [ranks, {}C], got {gathered}",
            middle.iter().map(|size| format!("{size}, ")).collect::<String>()
        );
        exactly("counts", counts, DType::I64, &shape[..1])?;
        Ok(Self { count: shape[shape.len() - 1], statistics: gathered.dtype() })
    }

    fn statistic<'a>(&self, name: &str, tensor: impl TensorArgument<'a>) -> Result {
        exactly(name, tensor, self.statistics, &[self.count])
    }

    fn parameter<'a>(&self, name: &str, tensor: impl TensorArgument<'a>) -> Result {
        any_float(name, tensor, &[self.count])
    }

    fn mean_and_invstd(&self, mean: &Tensor, invstd: &Tensor) -> Result {
        self.statistic("mean", mean)?;
        self.statistic("invstd", invstd)
    }

    fn running(&self, mean: Option<&Output>, variance: Option<&Output>, momentum: f64, eps: f64) -> Result {
        self.parameter("running_mean", mean)?;
        self.parameter("running_var", variance)?;
        ensure!(momentum.is_finite(), "argument 'momentum': expected a finite number, got {momentum}");
        finite_and_not_negative("eps", eps)
    }
}

fn like_input<'a>(name: &str, tensor: impl TensorArgument<'a>, input: &Tensor) -> Result {
    exactly(name, tensor, input.dtype(), input.shape())
}

fn one_count(count: &Tensor) -> Result {
    exactly("count", count, DType::I64, &[1])
}

fn some_counts(counts: &Tensor) -> Result {
    ensure!(
        counts.dtype() == DType::I64 && matches!(counts.shape(), [ranks] if *ranks > 0),
        "argument 'counts': expected i64 of shape [ranks] or [1], got {counts}"
    );
    Ok(())
}

fn mask_of<'a>(mask: impl TensorArgument<'a>, input: &Tensor) -> Result {
    let Some(mask) = mask.present() else { return Ok(()) };
    ensure!(
        mask.dtype() == DType::U8 && Packing::of(input, mask).is_some(),
        "argument 'mask': expected u8{:?} or u8{:?}, got {mask}",
        Packing::Positions.mask_shape(input),
        Packing::Channels.mask_shape(input)
    );
    Ok(())
}

fn elemt(args: &ops::opdock_batch_norm_elemt_args) -> Result {
    let channels = Channels::of_input(args.input)?;
    channels.parameter("weight", args.weight)?;
    channels.parameter("bias", args.bias)?;
    channels.mean_and_invstd(args.mean, args.invstd)?;
    like_input("output", args.output, args.input)
}

fn backward_reduce(args: &ops::opdock_batch_norm_backward_reduce_args) -> Result {
    let channels = Channels::of_input(args.input)?;
    like_input("grad_output", args.grad_output, args.input)?;
    channels.mean_and_invstd(args.mean, args.invstd)?;
    channels.statistic("sum_dy", args.sum_dy)?;
    channels.statistic("sum_dy_xmu", args.sum_dy_xmu)?;
    channels.parameter("grad_weight", args.grad_weight)?;
    channels.parameter("grad_bias", args.grad_bias)
}

fn layer_forward(args: &ops::opdock_sync_batch_norm_forward_args) -> Result {
    let channels = Channels::of_input(args.input)?;
    channels.parameter("weight", args.weight)?;
    channels.parameter("bias", args.bias)?;
    channels.running(args.running_mean, args.running_var, args.momentum, args.eps)?;
    like_input("output", args.output, args.input)?;
    channels.mean_and_invstd(args.mean, args.invstd)?;
    one_count(args.count)
}

fn layer_backward(args: &ops::opdock_sync_batch_norm_backward_args) -> Result {
    let channels = Channels::of_input(args.input)?;
    like_input("grad_output", args.grad_output, args.input)?;
    channels.parameter("weight", args.weight)?;
    channels.mean_and_invstd(args.mean, args.invstd)?;
    one_count(args.count)?;
    like_input("grad_input", args.grad_input, args.input)?;
    channels.parameter("grad_weight", args.grad_weight)?;
    channels.parameter("grad_bias", args.grad_bias)
}

pub fn register(registrar: &mut Registrar) -> Result {
    registrar.define::<ops::BatchNormStats>(|_, args| {
        Channels::of_input(args.input)?.mean_and_invstd(args.mean, args.invstd)?;
        finite_and_not_negative("eps", args.eps)
    })?;
    registrar.define::<ops::BatchNormGatherStatsWithCounts>(|_, args| {
        let channels = Channels::of_ranks("means", args.means, &[], args.counts)?;
        exactly("invstds", args.invstds, args.means.dtype(), args.means.shape())?;
        channels.running(args.running_mean, args.running_var, args.momentum, args.eps)?;
        channels.mean_and_invstd(args.mean, args.invstd)
    })?;
    registrar.define::<ops::BatchNormElemt>(|_, args| elemt(args))?;
    registrar.define::<ops::BatchNormBackwardReduce>(|_, args| backward_reduce(args))?;
    registrar.define::<ops::BatchNormBackwardElemt>(|_, args| {
        let channels = Channels::of_input(args.input)?;
        like_input("grad_output", args.grad_output, args.input)?;
        channels.mean_and_invstd(args.mean, args.invstd)?;
        channels.parameter("weight", args.weight)?;
        channels.statistic("sum_dy", args.sum_dy)?;
        channels.statistic("sum_dy_xmu", args.sum_dy_xmu)?;
        some_counts(args.counts)?;
        like_input("grad_input", args.grad_input, args.input)
    })?;
    registrar.define::<ops::BatchNormMoments>(|_, args| {
        let channels = Channels::of_input(args.input)?;
        exactly("moments", args.moments, channels.statistics, &[3, channels.count])?;
        one_count(args.count)
    })?;
    registrar.define::<ops::BatchNormMergeMoments>(|_, args| {
        let channels = Channels::of_ranks("moments", args.moments, &[3], args.counts)?;
        channels.running(args.running_mean, args.running_var, args.momentum, args.eps)?;
        channels.mean_and_invstd(args.mean, args.invstd)?;
        one_count(args.count)
    })?;
    registrar.define::<ops::SyncBatchNormForward>(|_, args| layer_forward(args))?;
    registrar.define::<ops::SyncBatchNormBackward>(|_, args| layer_backward(args))
}

pub fn register_fused(registrar: &mut Registrar) -> Result {
    registrar.define::<ops::FusedBatchNormElemt>(|_, args| {
        elemt(&args.unfused())?;
        like_input("residual", args.residual, args.input)?;
        mask_of(args.mask, args.input)
    })?;
    registrar.define::<ops::FusedBatchNormBackwardReduce>(|_, args| {
        backward_reduce(&args.unfused())?;
        mask_of(args.mask, args.input)
    })?;
    registrar.define::<ops::FusedBatchNormBackwardElemt>(|_, args| {
        let channels = Channels::of_input(args.input)?;
        like_input("grad_output", args.grad_output, args.input)?;
        mask_of(args.mask, args.input)?;
        channels.mean_and_invstd(args.mean, args.invstd)?;
        channels.parameter("weight", args.weight)?;
        channels.statistic("sum_dy", args.sum_dy)?;
        channels.statistic("sum_dy_xmu", args.sum_dy_xmu)?;
        some_counts(args.counts)?;
        like_input("grad_input", args.grad_input, args.input)?;
        like_input("grad_residual", args.grad_residual, args.input)
    })?;
    registrar.define::<ops::FusedBatchNormForward>(|_, args| {
        layer_forward(&args.unfused())?;
        like_input("residual", args.residual, args.input)?;
        mask_of(args.mask, args.input)
    })?;
    registrar.define::<ops::FusedBatchNormBackward>(|_, args| {
        layer_backward(&args.unfused())?;
        mask_of(args.mask, args.input)?;
        like_input("grad_residual", args.grad_residual, args.input)
    })
}
