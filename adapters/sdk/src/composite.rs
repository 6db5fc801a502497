//! Whole-layer batch norm, plain and fused, composed of its pieces and one collective in each direction.
//!
//! The library runs these for a device with no kernel of its own. A kernel that improves on only some calls passes the
//! others here, since with a group it may not decline.

use crate::abi::*;
use crate::ops::{self, *};
use crate::{Address, Call, DType, Error, Operator, Output, Result, Scratch, Tensor, View};
use std::ops::Deref;

/// Scratch memory on the call's device, and views of it.
struct Workspace<'a> {
    scratch: Scratch<'a>,
    bytes: i64,
    location: opdock_location,
}

impl<'a> Workspace<'a> {
    fn new(call: &'a Call, input: &Tensor, bytes: Option<i64>) -> Result<Self> {
        let bytes = bytes.ok_or_else(|| Error::invalid("argument 'input': its statistics would overflow memory"))?;
        Ok(Self { scratch: call.scratch(bytes as usize)?, bytes, location: input.raw().device })
    }

    /// Panics unless the view lies inside the workspace.
    fn view(
        &self,
        offset: i64,
        dtype: DType,
        shape: &[i64],
        strides: Option<&[i64]>,
    ) -> impl Deref<Target = Output> + use<'_> {
        let start = Address::new(self.scratch.base(), offset as u64);
        // SAFETY: the view borrows the workspace, and is given out only if it lies inside.
        let view = unsafe { View::new(self.location, start, dtype, shape, strides) };
        let last: i64 = shape.iter().zip(view.strides()).map(|(size, stride)| (size - 1) * stride).sum();
        let runs_forward = offset >= 0 && view.strides().iter().all(|&stride| stride >= 0);
        assert!(view.is_empty() || runs_forward && offset + (last + 1) * dtype.size() as i64 <= self.bytes);
        view
    }
}

/// Everything of the forward pass but the output.
fn batch_statistics(call: &Call, args: &opdock_sync_batch_norm_forward_args) -> Result {
    let (channels, statistics) = (args.input.shape()[1], args.input.dtype().statistics());
    let ranks = call.group_size(args.group)? as i64;
    // One rank's record is its count and then its moments, padded to whole counts. The gathered records come first.
    let element = statistics.size() as i64;
    let record_words = channels.saturating_mul(3 * element).saturating_add(15) / 8;
    let workspace = Workspace::new(call, args.input, record_words.checked_mul(8 * (ranks + 1)))?;
    let record_bytes = 8 * record_words;
    let own = if args.group.is_some() { ranks * record_bytes } else { 0 };
    // Sent as the statistics' dtype, so that ranks which disagree on it get an error.
    let record_elements = record_bytes / element;
    let own_count = workspace.view(own, DType::I64, &[1], None);
    let own_moments = workspace.view(own + 8, statistics, &[3, channels], None);
    let own_record = workspace.view(own, statistics, &[record_elements], None);
    let all_counts = workspace.view(0, DType::I64, &[ranks], Some(&[record_words]));
    let all_moments = workspace.view(8, statistics, &[ranks, 3, channels], Some(&[record_elements, channels, 1]));
    let all_records = workspace.view(0, statistics, &[ranks, record_elements], None);
    call.dispatch::<ops::BatchNormMoments>(&opdock_batch_norm_moments_args {
        struct_size: ops::BatchNormMoments::ARGS_SIZE,
        input: args.input,
        moments: &own_moments,
        count: &own_count,
    })?;
    if let Some(group) = args.group {
        call.dispatch::<ops::AllGather>(&opdock_all_gather_args {
            struct_size: ops::AllGather::ARGS_SIZE,
            group,
            input: &own_record,
            output: &all_records,
            counts: None,
        })?;
    }
    call.dispatch::<ops::BatchNormMergeMoments>(&opdock_batch_norm_merge_moments_args {
        struct_size: ops::BatchNormMergeMoments::ARGS_SIZE,
        moments: &all_moments,
        counts: &all_counts,
        momentum: args.momentum,
        eps: args.eps,
        running_mean: args.running_mean,
        running_var: args.running_var,
        mean: args.mean,
        invstd: args.invstd,
        count: args.count,
    })
}

pub fn sync_batch_norm_forward(call: &Call, args: &opdock_sync_batch_norm_forward_args) -> Result {
    batch_statistics(call, args)?;
    call.dispatch::<ops::BatchNormElemt>(&opdock_batch_norm_elemt_args {
        struct_size: ops::BatchNormElemt::ARGS_SIZE,
        input: args.input,
        weight: args.weight,
        bias: args.bias,
        mean: args.mean,
        invstd: args.invstd,
        output: args.output,
    })
}

pub fn fused_batch_norm_forward(call: &Call, args: &opdock_fused_batch_norm_forward_args) -> Result {
    batch_statistics(call, &args.unfused())?;
    call.dispatch::<ops::FusedBatchNormElemt>(&opdock_fused_batch_norm_elemt_args {
        struct_size: ops::FusedBatchNormElemt::ARGS_SIZE,
        input: args.input,
        residual: args.residual,
        weight: args.weight,
        bias: args.bias,
        mean: args.mean,
        invstd: args.invstd,
        output: args.output,
        mask: args.mask,
    })
}

/// Runs `reduce`, which writes this rank's `sum_dy` and `sum_dy_xmu`, and then `elemt` with their sums over the ranks.
fn with_gradient_sums(
    call: &Call,
    args: &opdock_sync_batch_norm_backward_args,
    reduce: impl FnOnce(&Output, &Output) -> Result,
    elemt: impl FnOnce(&Tensor, &Tensor) -> Result,
) -> Result {
    let (channels, statistics) = (args.input.shape()[1], args.input.dtype().statistics());
    let element = statistics.size() as i64;
    let workspace = Workspace::new(call, args.input, channels.checked_mul(2 * element))?;
    let sum_dy = workspace.view(0, statistics, &[channels], None);
    let sum_dy_xmu = workspace.view(channels * element, statistics, &[channels], None);
    let both_sums = workspace.view(0, statistics, &[2, channels], None);
    reduce(&sum_dy, &sum_dy_xmu)?;
    // Even a rank that wants no input gradient takes part: its peers may want theirs.
    if let Some(group) = args.group {
        call.dispatch::<ops::AllReduce>(&opdock_all_reduce_args {
            struct_size: ops::AllReduce::ARGS_SIZE,
            group,
            input: &both_sums,
            output: &both_sums,
            reduction: OPDOCK_REDUCE_SUM,
        })?;
    }
    elemt(&sum_dy, &sum_dy_xmu)
}

pub fn sync_batch_norm_backward(call: &Call, args: &opdock_sync_batch_norm_backward_args) -> Result {
    let reduce = |sum_dy: &Output, sum_dy_xmu: &Output| {
        call.dispatch::<ops::BatchNormBackwardReduce>(&opdock_batch_norm_backward_reduce_args {
            struct_size: ops::BatchNormBackwardReduce::ARGS_SIZE,
            grad_output: args.grad_output,
            input: args.input,
            mean: args.mean,
            invstd: args.invstd,
            sum_dy: Some(sum_dy),
            sum_dy_xmu: Some(sum_dy_xmu),
            grad_weight: args.grad_weight,
            grad_bias: args.grad_bias,
        })
    };
    with_gradient_sums(call, args, reduce, |sum_dy, sum_dy_xmu| {
        let Some(grad_input) = args.grad_input else { return Ok(()) };
        call.dispatch::<ops::BatchNormBackwardElemt>(&opdock_batch_norm_backward_elemt_args {
            struct_size: ops::BatchNormBackwardElemt::ARGS_SIZE,
            grad_output: args.grad_output,
            input: args.input,
            mean: args.mean,
            invstd: args.invstd,
            weight: args.weight,
            sum_dy,
            sum_dy_xmu,
            counts: args.count,
            grad_input,
        })
    })
}

pub fn fused_batch_norm_backward(call: &Call, args: &opdock_fused_batch_norm_backward_args) -> Result {
    let reduce = |sum_dy: &Output, sum_dy_xmu: &Output| {
        call.dispatch::<ops::FusedBatchNormBackwardReduce>(&opdock_fused_batch_norm_backward_reduce_args {
            struct_size: ops::FusedBatchNormBackwardReduce::ARGS_SIZE,
            grad_output: args.grad_output,
            mask: args.mask,
            input: args.input,
            mean: args.mean,
            invstd: args.invstd,
            sum_dy: Some(sum_dy),
            sum_dy_xmu: Some(sum_dy_xmu),
            grad_weight: args.grad_weight,
            grad_bias: args.grad_bias,
        })
    };
    with_gradient_sums(call, &args.unfused(), reduce, |sum_dy, sum_dy_xmu| {
        if args.grad_input.is_none() && args.grad_residual.is_none() {
            return Ok(());
        }
        call.dispatch::<ops::FusedBatchNormBackwardElemt>(&opdock_fused_batch_norm_backward_elemt_args {
            struct_size: ops::FusedBatchNormBackwardElemt::ARGS_SIZE,
            grad_output: args.grad_output,
            mask: args.mask,
            input: args.input,
            mean: args.mean,
            invstd: args.invstd,
            weight: args.weight,
            sum_dy,
            sum_dy_xmu,
            counts: args.count,
            grad_input: args.grad_input,
            grad_residual: args.grad_residual,
        })
    })
}
