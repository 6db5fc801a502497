use super::operator::operator;
use crate::tensor::{Output, Tensor};

/// A `reduction` for `scan` alone: `log(exp(a) + exp(b))`, with no overflow on the way. It takes floats.
pub const OPDOCK_SCAN_LOG_SUM_EXP: i64 = 256;

/// `scan`: each output is the combination of the inputs along one dimension, up to and including its own position.
///
/// Values are combined in the output's type widened, or a wider one, and stored once. They may be grouped in any way,
/// but the same call gives the same bits on every run. NaN and bool behave as in `map_reduce`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct opdock_scan_args<'a> {
    pub struct_size: u64,
    /// Of any element type, with at least one dimension.
    pub input: &'a Tensor,
    /// Counts from 0.
    pub dimension: i64,
    /// As for `map_reduce`, or `OPDOCK_SCAN_LOG_SUM_EXP`.
    pub reduction: i64,
    /// Out, with the input's shape. Its dtype is the input's, or i64 if that is not a float. May be `input`.
    pub output: &'a Output,
    /// Optional, out, i64 of that shape, with a minimum or maximum: where each result last occurred. 0 and -0 are
    /// equal, and so are all NaNs.
    pub positions: Option<&'a Output>,
}

operator!(
    Scan,
    opdock_scan_args,
    "scan",
    "tensor input, i64 dimension, i64 reduction, out tensor output aliases input, out tensor? positions"
);

/// Sort flag: the greatest value comes first.
pub const OPDOCK_SORT_DESCENDING: i64 = 1;

/// `sort`: orders the values along one dimension. Equal values keep their order, in either direction. 0 and -0 are
/// equal; NaNs are equal, and greater than any number.
///
/// The outputs have the input's shape, but may be shorter in that dimension. They then hold the start of the order, so
/// a size of `k` with `OPDOCK_SORT_DESCENDING` gives the `k` greatest. At least one output must be given.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct opdock_sort_args<'a> {
    pub struct_size: u64,
    /// Of any element type, with at least one dimension.
    pub input: &'a Tensor,
    /// Counts from 0.
    pub dimension: i64,
    /// `OPDOCK_SORT_*` flags.
    pub flags: i64,
    /// Optional, out, with the input's dtype.
    pub values: Option<&'a Output>,
    /// Optional, out, i64, with the shape of `values`: where each value was in that dimension.
    pub positions: Option<&'a Output>,
}

operator!(
    Sort,
    opdock_sort_args,
    "sort",
    "tensor input, i64 dimension, i64 flags, out tensor? values, out tensor? positions"
);

impl opdock_sort_args<'_> {
    pub fn is_descending(&self) -> bool {
        self.flags & OPDOCK_SORT_DESCENDING != 0
    }

    /// The outputs' shape. Panics if there is no output, which the validator refuses.
    pub fn output_shape(&self) -> &[i64] {
        self.values.or(self.positions).expect("a valid call has an output").shape()
    }
}
