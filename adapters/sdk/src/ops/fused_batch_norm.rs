use super::batch_norm::*;
use super::operator::{Operator, operator};
use crate::abi::opdock_group;
use crate::tensor::{Output, Tensor};

/// `fused_batch_norm_elemt`: batch norm, an addition and ReLU in one pass. With `z` the result of `batch_norm_elemt`
/// plus `residual`, computed in the statistics' type, `output = z <= 0 ? 0 : z`. So a NaN stays one.
///
/// The mask has a bit for each element: 0 if `z <= 0`, and otherwise 1. It is u8 with any strides. Call an element
/// `[n, c, s]`, where `s` counts the `S` positions of the dimensions after the channels in row-major order; `S` is 1
/// if there are none. The caller chooses one of two shapes, and a kernel tells them apart by dimension 1:
///
/// - `[N, C, ceil(S / 8)]` suits contiguous data. The element's bit is `mask[n, c, s / 8] >> s % 8 & 1`.
/// - `[N, ceil(C / 8), S]` suits channels-last data and `[N, C]`. The bit is `mask[n, c / 8, s] >> c % 8 & 1`.
///
/// With one channel, dimension 2 tells them apart. Bits that belong to no element are written as 0, and never read.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct opdock_fused_batch_norm_elemt_args<'a> {
    pub struct_size: u64,
    pub input: &'a Tensor,
    /// Optional, with the input's dtype and shape.
    pub residual: Option<&'a Tensor>,
    /// Optional.
    pub weight: Option<&'a Tensor>,
    /// Optional.
    pub bias: Option<&'a Tensor>,
    pub mean: &'a Tensor,
    pub invstd: &'a Tensor,
    /// Out. May be `input`.
    pub output: &'a Output,
    /// Optional, out, for the backward calls.
    pub mask: Option<&'a Output>,
}

operator!(
    FusedBatchNormElemt,
    opdock_fused_batch_norm_elemt_args,
    "fused_batch_norm_elemt",
    "tensor input, tensor? residual, tensor? weight, tensor? bias, tensor mean, tensor invstd, \
     out tensor output aliases input, out tensor? mask"
);

/// `fused_batch_norm_backward_reduce`: `batch_norm_backward_reduce` of the masked gradient. That is `grad_output` where
/// the mask's bit is 1, and elsewhere 0, even if `grad_output` is not finite there.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct opdock_fused_batch_norm_backward_reduce_args<'a> {
    pub struct_size: u64,
    pub grad_output: &'a Tensor,
    pub mask: &'a Tensor,
    pub input: &'a Tensor,
    pub mean: &'a Tensor,
    pub invstd: &'a Tensor,
    /// Optional, out.
    pub sum_dy: Option<&'a Output>,
    /// Optional, out.
    pub sum_dy_xmu: Option<&'a Output>,
    /// Optional, out.
    pub grad_weight: Option<&'a Output>,
    /// Optional, out.
    pub grad_bias: Option<&'a Output>,
}

operator!(
    FusedBatchNormBackwardReduce,
    opdock_fused_batch_norm_backward_reduce_args,
    "fused_batch_norm_backward_reduce",
    "tensor grad_output, tensor mask, tensor input, tensor mean, tensor invstd, out tensor? sum_dy, \
     out tensor? sum_dy_xmu, out tensor? grad_weight, out tensor? grad_bias"
);

/// `fused_batch_norm_backward_elemt`: `batch_norm_backward_elemt` of the masked gradient.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct opdock_fused_batch_norm_backward_elemt_args<'a> {
    pub struct_size: u64,
    pub grad_output: &'a Tensor,
    pub mask: &'a Tensor,
    pub input: &'a Tensor,
    pub mean: &'a Tensor,
    pub invstd: &'a Tensor,
    /// Optional.
    pub weight: Option<&'a Tensor>,
    /// Summed over all ranks.
    pub sum_dy: &'a Tensor,
    /// Summed over all ranks.
    pub sum_dy_xmu: &'a Tensor,
    /// One dimension: each rank's elements per channel, or only their total.
    pub counts: &'a Tensor,
    /// Optional, out. May be `grad_output`.
    pub grad_input: Option<&'a Output>,
    /// Optional, out: the masked gradient itself.
    pub grad_residual: Option<&'a Output>,
}

operator!(
    FusedBatchNormBackwardElemt,
    opdock_fused_batch_norm_backward_elemt_args,
    "fused_batch_norm_backward_elemt",
    "tensor grad_output, tensor mask, tensor input, tensor mean, tensor invstd, tensor? weight, tensor sum_dy, \
     tensor sum_dy_xmu, tensor counts, out tensor? grad_input aliases grad_output, out tensor? grad_residual"
);

/// `fused_batch_norm_forward`: `sync_batch_norm_forward`, with `fused_batch_norm_elemt` as its last step. Ranks may
/// differ in whether they have a residual or a mask, and in the mask's shape.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct opdock_fused_batch_norm_forward_args<'a> {
    pub struct_size: u64,
    /// Optional: without it, this rank's batch is the whole batch.
    pub group: Option<&'a opdock_group>,
    pub input: &'a Tensor,
    /// Optional.
    pub residual: Option<&'a Tensor>,
    /// Optional.
    pub weight: Option<&'a Tensor>,
    /// Optional.
    pub bias: Option<&'a Tensor>,
    /// Optional, in and out.
    pub running_mean: Option<&'a Output>,
    /// Optional, in and out.
    pub running_var: Option<&'a Output>,
    pub momentum: f64,
    pub eps: f64,
    /// Out. May be `input`.
    pub output: &'a Output,
    /// Optional, out, for the backward call.
    pub mask: Option<&'a Output>,
    /// Out, for the backward call.
    pub mean: &'a Output,
    /// Out, for the backward call.
    pub invstd: &'a Output,
    /// Out, `[1]`, for the backward call: elements per channel over all ranks.
    pub count: &'a Output,
}

operator!(
    FusedBatchNormForward,
    opdock_fused_batch_norm_forward_args,
    "fused_batch_norm_forward",
    "group? group, tensor input, tensor? residual, tensor? weight, tensor? bias, inout tensor? running_mean, \
     inout tensor? running_var, f64 momentum, f64 eps, out tensor output aliases input, out tensor? mask, \
     out tensor mean, out tensor invstd, out tensor count"
);

/// `fused_batch_norm_backward`: the gradients of `fused_batch_norm_forward`, with one all-reduce. It is
/// `sync_batch_norm_backward` of the masked gradient, and needs neither the output nor the residual.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct opdock_fused_batch_norm_backward_args<'a> {
    pub struct_size: u64,
    /// Optional.
    pub group: Option<&'a opdock_group>,
    pub grad_output: &'a Tensor,
    pub mask: &'a Tensor,
    pub input: &'a Tensor,
    /// Optional.
    pub weight: Option<&'a Tensor>,
    pub mean: &'a Tensor,
    pub invstd: &'a Tensor,
    pub count: &'a Tensor,
    /// Optional, out. May be `grad_output`.
    pub grad_input: Option<&'a Output>,
    /// Optional, out: the masked gradient.
    pub grad_residual: Option<&'a Output>,
    /// Optional, out: this rank's share.
    pub grad_weight: Option<&'a Output>,
    /// Optional, out: this rank's share.
    pub grad_bias: Option<&'a Output>,
}

operator!(
    FusedBatchNormBackward,
    opdock_fused_batch_norm_backward_args,
    "fused_batch_norm_backward",
    "group? group, tensor grad_output, tensor mask, tensor input, tensor? weight, tensor mean, tensor invstd, \
     tensor count, out tensor? grad_input aliases grad_output, out tensor? grad_residual, out tensor? grad_weight, \
     out tensor? grad_bias"
);

impl<'a> opdock_fused_batch_norm_elemt_args<'a> {
    /// The arguments that it shares with `batch_norm_elemt`.
    pub fn unfused(&self) -> opdock_batch_norm_elemt_args<'a> {
        let Self { input, weight, bias, mean, invstd, output, .. } = *self;
        opdock_batch_norm_elemt_args {
            struct_size: BatchNormElemt::ARGS_SIZE,
            input,
            weight,
            bias,
            mean,
            invstd,
            output,
        }
    }
}

impl<'a> opdock_fused_batch_norm_backward_reduce_args<'a> {
    /// The arguments that it shares with `batch_norm_backward_reduce`.
    pub fn unfused(&self) -> opdock_batch_norm_backward_reduce_args<'a> {
        let Self { grad_output, input, mean, invstd, sum_dy, sum_dy_xmu, grad_weight, grad_bias, .. } = *self;
        opdock_batch_norm_backward_reduce_args {
            struct_size: BatchNormBackwardReduce::ARGS_SIZE,
            grad_output,
            input,
            mean,
            invstd,
            sum_dy,
            sum_dy_xmu,
            grad_weight,
            grad_bias,
        }
    }
}

impl<'a> opdock_fused_batch_norm_backward_elemt_args<'a> {
    /// The arguments that it shares with `batch_norm_backward_elemt`, which needs a `grad_input`.
    pub fn unfused(&self) -> Option<opdock_batch_norm_backward_elemt_args<'a>> {
        let Self { grad_output, input, mean, invstd, weight, sum_dy, sum_dy_xmu, counts, .. } = *self;
        Some(opdock_batch_norm_backward_elemt_args {
            struct_size: BatchNormBackwardElemt::ARGS_SIZE,
            grad_output,
            input,
            mean,
            invstd,
            weight,
            sum_dy,
            sum_dy_xmu,
            counts,
            grad_input: self.grad_input?,
        })
    }
}

impl<'a> opdock_fused_batch_norm_forward_args<'a> {
    /// The arguments that it shares with `sync_batch_norm_forward`.
    pub fn unfused(&self) -> opdock_sync_batch_norm_forward_args<'a> {
        let Self {
            group,
            input,
            weight,
            bias,
            running_mean,
            running_var,
            momentum,
            eps,
            output,
            mean,
            invstd,
            count,
            ..
        } = *self;
        opdock_sync_batch_norm_forward_args {
            struct_size: SyncBatchNormForward::ARGS_SIZE,
            group,
            input,
            weight,
            bias,
            running_mean,
            running_var,
            momentum,
            eps,
            output,
            mean,
            invstd,
            count,
        }
    }
}

impl<'a> opdock_fused_batch_norm_backward_args<'a> {
    /// The arguments that it shares with `sync_batch_norm_backward`.
    pub fn unfused(&self) -> opdock_sync_batch_norm_backward_args<'a> {
        let Self { group, grad_output, input, weight, mean, invstd, count, grad_input, grad_weight, grad_bias, .. } =
            *self;
        opdock_sync_batch_norm_backward_args {
            struct_size: SyncBatchNormBackward::ARGS_SIZE,
            group,
            grad_output,
            input,
            weight,
            mean,
            invstd,
            count,
            grad_input,
            grad_weight,
            grad_bias,
        }
    }
}
