use super::operator::operator;
use crate::list::IntegerList;
use crate::tensor::{Output, Tensor};

/// Pool flag: the output's size is rounded up, unless the last window would then start past the input.
pub const OPDOCK_POOL_CEIL: i64 = 1;
/// Pool flag, for an average: the divisor counts the padding in a window, though not what reaches past the padding.
pub const OPDOCK_POOL_COUNT_PADDING: i64 = 2;
/// Pool flag, which takes no other: every list is NULL, and the output has any size. With `size` inputs and `count`
/// outputs, window `p` runs from `floor(p * size / count)` up to, but not including, `ceil((p + 1) * size / count)`.
pub const OPDOCK_POOL_ADAPTIVE: i64 = 4;

/// `max_pool`: the greatest element of each window, or NaN if it has one. Padding is never chosen.
///
/// In every pool operator the input is `[N, C, size...]`, with 1 to 3 spatial dimensions, none of them empty. The
/// output has its dtype. The lists place the windows as for `convolution`, with the same padding on both sides, which
/// is at most half a window. A window that dilation keeps from touching the input gives -infinity, and the position -1.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct opdock_max_pool_args<'a> {
    pub struct_size: u64,
    pub input: &'a Tensor,
    /// NULL only with `OPDOCK_POOL_ADAPTIVE`, as are the next three.
    pub window: Option<&'a IntegerList<'a>>,
    pub stride: Option<&'a IntegerList<'a>>,
    pub padding: Option<&'a IntegerList<'a>>,
    pub dilation: Option<&'a IntegerList<'a>>,
    /// `OPDOCK_POOL_*` flags.
    pub flags: i64,
    /// Out, `[N, C, ...]`.
    pub output: &'a Output,
    /// Optional, out, i64 with the output's shape: where each result is, counted in row-major order over the input's
    /// spatial dimensions. That is the window's last NaN, or else the first of its greatest elements.
    pub positions: Option<&'a Output>,
}

operator!(
    MaxPool,
    opdock_max_pool_args,
    "max_pool",
    "tensor input, i64[]? window, i64[]? stride, i64[]? padding, i64[]? dilation, i64 flags, out tensor output, \
     out tensor? positions"
);

/// `max_pool_backward`: each element of `grad_input` is the sum of the gradients whose position names it.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct opdock_max_pool_backward_args<'a> {
    pub struct_size: u64,
    pub grad_output: &'a Tensor,
    /// From `max_pool`, with the same lists and flags. One outside the input is skipped. One that is inside the input
    /// but outside its window may be skipped.
    pub positions: &'a Tensor,
    pub window: Option<&'a IntegerList<'a>>,
    pub stride: Option<&'a IntegerList<'a>>,
    pub padding: Option<&'a IntegerList<'a>>,
    pub dilation: Option<&'a IntegerList<'a>>,
    pub flags: i64,
    /// Out.
    pub grad_input: &'a Output,
}

operator!(
    MaxPoolBackward,
    opdock_max_pool_backward_args,
    "max_pool_backward",
    "tensor grad_output, tensor positions, i64[]? window, i64[]? stride, i64[]? padding, i64[]? dilation, i64 flags, \
     out tensor grad_input"
);

/// `average_pool`: the sum of each window, divided by the number of input elements in it.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct opdock_average_pool_args<'a> {
    pub struct_size: u64,
    pub input: &'a Tensor,
    /// NULL only with `OPDOCK_POOL_ADAPTIVE`, as are the next two.
    pub window: Option<&'a IntegerList<'a>>,
    pub stride: Option<&'a IntegerList<'a>>,
    pub padding: Option<&'a IntegerList<'a>>,
    /// `OPDOCK_POOL_*` flags.
    pub flags: i64,
    /// Unless it is 0, every sum is divided by this instead.
    pub divisor: i64,
    /// Out, `[N, C, ...]`.
    pub output: &'a Output,
}

operator!(
    AveragePool,
    opdock_average_pool_args,
    "average_pool",
    "tensor input, i64[]? window, i64[]? stride, i64[]? padding, i64 flags, i64 divisor, out tensor output"
);

/// `average_pool_backward`: the gradient of the input of the `average_pool` that has these shapes and numbers.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct opdock_average_pool_backward_args<'a> {
    pub struct_size: u64,
    pub grad_output: &'a Tensor,
    pub window: Option<&'a IntegerList<'a>>,
    pub stride: Option<&'a IntegerList<'a>>,
    pub padding: Option<&'a IntegerList<'a>>,
    pub flags: i64,
    pub divisor: i64,
    /// Out.
    pub grad_input: &'a Output,
}

operator!(
    AveragePoolBackward,
    opdock_average_pool_backward_args,
    "average_pool_backward",
    "tensor grad_output, i64[]? window, i64[]? stride, i64[]? padding, i64 flags, i64 divisor, out tensor grad_input"
);
