use super::operator::operator;
use crate::tensor::{Output, Tensor};

/// `layer_norm`: `output = (input - mean) * invstd * weight + bias`, where `invstd = 1 / sqrt(variance + eps)`, with
/// the mean and the biased variance of each row of the last dimension. A large mean costs the variance no accuracy.
///
/// In every operator for layer, RMS and group norm, the output and the gradients of data have the input's dtype and
/// shape. Statistics have its widened type, and are 0 for an empty row. Parameters and their gradients are each of any
/// of the four float types.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct opdock_layer_norm_args<'a> {
    pub struct_size: u64,
    /// `[rows..., W]`, with 1 to 15 dimensions.
    pub input: &'a Tensor,
    /// Optional, `[W]`.
    pub weight: Option<&'a Tensor>,
    /// Optional, `[W]`.
    pub bias: Option<&'a Tensor>,
    pub eps: f64,
    /// Out. May be `input`.
    pub output: &'a Output,
    /// Out, `[rows...]`.
    pub mean: &'a Output,
    /// Out, `[rows...]`.
    pub invstd: &'a Output,
}

operator!(
    LayerNorm,
    opdock_layer_norm_args,
    "layer_norm",
    "tensor input, tensor? weight, tensor? bias, f64 eps, out tensor output aliases input, out tensor mean, \
     out tensor invstd"
);

/// `layer_norm_backward`: the gradients that are asked for, from the statistics that `layer_norm` saved.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct opdock_layer_norm_backward_args<'a> {
    pub struct_size: u64,
    pub grad_output: &'a Tensor,
    pub input: &'a Tensor,
    /// Optional.
    pub weight: Option<&'a Tensor>,
    pub mean: &'a Tensor,
    pub invstd: &'a Tensor,
    /// Optional, out.
    pub grad_input: Option<&'a Output>,
    /// Optional, out.
    pub grad_weight: Option<&'a Output>,
    /// Optional, out.
    pub grad_bias: Option<&'a Output>,
}

operator!(
    LayerNormBackward,
    opdock_layer_norm_backward_args,
    "layer_norm_backward",
    "tensor grad_output, tensor input, tensor? weight, tensor mean, tensor invstd, out tensor? grad_input, \
     out tensor? grad_weight, out tensor? grad_bias"
);

/// `rms_norm`: `output = input * invrms * weight`, where `invrms = 1 / sqrt(mean(input * input) + eps)` for each row.
/// Shapes are as for `layer_norm`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct opdock_rms_norm_args<'a> {
    pub struct_size: u64,
    pub input: &'a Tensor,
    /// Optional.
    pub weight: Option<&'a Tensor>,
    pub eps: f64,
    /// Out. May be `input`.
    pub output: &'a Output,
    /// Out.
    pub invrms: &'a Output,
}

operator!(
    RmsNorm,
    opdock_rms_norm_args,
    "rms_norm",
    "tensor input, tensor? weight, f64 eps, out tensor output aliases input, out tensor invrms"
);

/// `rms_norm_backward`: the gradients that are asked for.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct opdock_rms_norm_backward_args<'a> {
    pub struct_size: u64,
    pub grad_output: &'a Tensor,
    pub input: &'a Tensor,
    /// Optional.
    pub weight: Option<&'a Tensor>,
    pub invrms: &'a Tensor,
    /// Optional, out.
    pub grad_input: Option<&'a Output>,
    /// Optional, out.
    pub grad_weight: Option<&'a Output>,
}

operator!(
    RmsNormBackward,
    opdock_rms_norm_backward_args,
    "rms_norm_backward",
    "tensor grad_output, tensor input, tensor? weight, tensor invrms, out tensor? grad_input, out tensor? grad_weight"
);

/// `group_norm`: as `layer_norm`, with statistics over each sample's `G` groups of channels, and parameters for each
/// channel. With a group for each channel, it is instance norm.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct opdock_group_norm_args<'a> {
    pub struct_size: u64,
    /// `[N, C, ...]`, with 2 to 5 dimensions.
    pub input: &'a Tensor,
    /// Optional, `[C]`.
    pub weight: Option<&'a Tensor>,
    /// Optional, `[C]`.
    pub bias: Option<&'a Tensor>,
    pub eps: f64,
    /// Out. May be `input`.
    pub output: &'a Output,
    /// Out, `[N, G]`, where `G` divides `C`.
    pub mean: &'a Output,
    /// Out, `[N, G]`.
    pub invstd: &'a Output,
}

operator!(
    GroupNorm,
    opdock_group_norm_args,
    "group_norm",
    "tensor input, tensor? weight, tensor? bias, f64 eps, out tensor output aliases input, out tensor mean, \
     out tensor invstd"
);

/// `group_norm_backward`: the gradients that are asked for.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct opdock_group_norm_backward_args<'a> {
    pub struct_size: u64,
    pub grad_output: &'a Tensor,
    pub input: &'a Tensor,
    /// Optional.
    pub weight: Option<&'a Tensor>,
    pub mean: &'a Tensor,
    pub invstd: &'a Tensor,
    /// Optional, out.
    pub grad_input: Option<&'a Output>,
    /// Optional, out.
    pub grad_weight: Option<&'a Output>,
    /// Optional, out.
    pub grad_bias: Option<&'a Output>,
}

operator!(
    GroupNormBackward,
    opdock_group_norm_backward_args,
    "group_norm_backward",
    "tensor grad_output, tensor input, tensor? weight, tensor mean, tensor invstd, out tensor? grad_input, \
     out tensor? grad_weight, out tensor? grad_bias"
);
