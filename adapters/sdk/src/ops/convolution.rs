use super::operator::operator;
use crate::list::IntegerList;
use crate::tensor::{Output, Tensor};

/// `convolution`: with 1 to 3 spatial dimensions, over which `p` and `k` range,
/// `output[n, o, p] = bias[o] + sum(weight[o, c, k] * input[n, first + c, p * stride + k * dilation - padding])`.
/// `first` is the first input channel of the group of `o`, and the input is 0 outside its bounds.
///
/// Each list has an integer for each spatial dimension. There the output's size is
/// `(padding + size + padding_after - dilation * (window - 1) - 1) / stride + 1`, rounded down, and at least 1.
/// All tensors have one dtype.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct opdock_convolution_args<'a> {
    pub struct_size: u64,
    /// `[N, C, size...]`.
    pub input: &'a Tensor,
    /// `[O, C / groups, window...]`.
    pub weight: &'a Tensor,
    /// Optional, `[O]`.
    pub bias: Option<&'a Tensor>,
    pub stride: &'a IntegerList<'a>,
    /// The zeros before the input.
    pub padding: &'a IntegerList<'a>,
    /// Optional if it equals `padding`: the zeros after the input. A negative count leaves out that many positions.
    pub padding_after: Option<&'a IntegerList<'a>>,
    pub dilation: &'a IntegerList<'a>,
    /// It divides `C` and `O`. With `C` groups, the convolution is depthwise.
    pub groups: i64,
    /// Out, `[N, O, ...]`.
    pub output: &'a Output,
}

operator!(
    Convolution,
    opdock_convolution_args,
    "convolution",
    "tensor input, tensor weight, tensor? bias, i64[] stride, i64[] padding, i64[]? padding_after, i64[] dilation, \
     i64 groups, out tensor output"
);

/// `convolution_backward_input`: the gradient of the input of the `convolution` that has these shapes and numbers.
///
/// This is also the transposed convolution of `grad_output`, whose own gradients are the other two operators. For an
/// output padding of `n`, set `padding_after` to `padding - n`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct opdock_convolution_backward_input_args<'a> {
    pub struct_size: u64,
    pub grad_output: &'a Tensor,
    pub weight: &'a Tensor,
    /// Optional, `[C]`, for a transposed convolution: it is added to the result.
    pub bias: Option<&'a Tensor>,
    pub stride: &'a IntegerList<'a>,
    pub padding: &'a IntegerList<'a>,
    /// Optional.
    pub padding_after: Option<&'a IntegerList<'a>>,
    pub dilation: &'a IntegerList<'a>,
    pub groups: i64,
    /// Out.
    pub grad_input: &'a Output,
}

operator!(
    ConvolutionBackwardInput,
    opdock_convolution_backward_input_args,
    "convolution_backward_input",
    "tensor grad_output, tensor weight, tensor? bias, i64[] stride, i64[] padding, i64[]? padding_after, \
     i64[] dilation, i64 groups, out tensor grad_input"
);

/// `convolution_backward_weight`: the gradient of the weight. That of the bias is a sum, by `map_reduce`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct opdock_convolution_backward_weight_args<'a> {
    pub struct_size: u64,
    pub grad_output: &'a Tensor,
    pub input: &'a Tensor,
    pub stride: &'a IntegerList<'a>,
    pub padding: &'a IntegerList<'a>,
    /// Optional.
    pub padding_after: Option<&'a IntegerList<'a>>,
    pub dilation: &'a IntegerList<'a>,
    pub groups: i64,
    /// Out.
    pub grad_weight: &'a Output,
}

operator!(
    ConvolutionBackwardWeight,
    opdock_convolution_backward_weight_args,
    "convolution_backward_weight",
    "tensor grad_output, tensor input, i64[] stride, i64[] padding, i64[]? padding_after, i64[] dilation, \
     i64 groups, out tensor grad_weight"
);
