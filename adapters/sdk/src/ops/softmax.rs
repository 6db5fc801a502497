use super::operator::operator;
use crate::tensor::{Output, Tensor};

/// Softmax flag: the output is the logarithm of the softmax.
pub const OPDOCK_SOFTMAX_LOG: i64 = 1;

/// `softmax`: `output = exp(input) / sum(exp(input))` along one dimension, without overflow on the way. A row is all
/// NaN if it has a NaN or +infinity, or nothing but -infinity.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct opdock_softmax_args<'a> {
    pub struct_size: u64,
    /// With 1 to 15 dimensions.
    pub input: &'a Tensor,
    /// Counted from 0.
    pub dimension: i64,
    /// `OPDOCK_SOFTMAX_*` flags.
    pub flags: i64,
    /// Out, with the input's shape, and its dtype or that type widened. May be `input`.
    pub output: &'a Output,
}

operator!(
    Softmax,
    opdock_softmax_args,
    "softmax",
    "tensor input, i64 dimension, i64 flags, out tensor output aliases input"
);

/// `softmax_backward`: `grad_input = output * (grad_output - sum(grad_output * output))`. With `OPDOCK_SOFTMAX_LOG`, it
/// is `grad_output - exp(output) * sum(grad_output)`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct opdock_softmax_backward_args<'a> {
    pub struct_size: u64,
    /// With the dtype of `output`.
    pub grad_output: &'a Tensor,
    pub output: &'a Tensor,
    pub dimension: i64,
    pub flags: i64,
    /// Out, with the dtype of the input. May be `grad_output`.
    pub grad_input: &'a Output,
}

operator!(
    SoftmaxBackward,
    opdock_softmax_backward_args,
    "softmax_backward",
    "tensor grad_output, tensor output, i64 dimension, i64 flags, out tensor grad_input aliases grad_output"
);
