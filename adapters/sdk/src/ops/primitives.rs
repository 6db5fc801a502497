use super::operator::{Operator, operator};
use crate::list::{FloatList, IntegerList, OutputList, TensorList};
use crate::program::Program;
use crate::tensor::{Output, Tensor};

/// `map`: runs a program once for each element of the outputs, which all have one shape. Inputs are broadcast to it
/// as in NumPy. All of an element's loads happen before any of its stores, since an output may be an input.
///
/// A kernel sees one shape in all tensors, with at least one dimension, and strides of 0 where an input is broadcast.
/// No size is 0, and only a single element has a size of 1. Dimensions are merged where they can be, and ordered so
/// that the last has the first output's shortest step. The three lists of numbers are never NULL.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct opdock_map_args<'a> {
    pub struct_size: u64,
    pub program: &'a Program,
    /// Tensors, with the dtypes that the program loads.
    pub inputs: &'a TensorList<'a>,
    /// Optional if the program has none: its scalars of type bool, i32 and i64.
    pub integers: Option<&'a IntegerList<'a>>,
    /// Optional if the program has none: its scalars of type f32 and f64.
    pub reals: Option<&'a FloatList<'a>>,
    /// Optional if the program has none: `1 + ndim` integers for each counter, a start and then a step for each
    /// dimension. At position `p` a counter is `start + p[0] * step[0] + p[1] * step[1]...`, which may wrap.
    /// With the shape `[R, C]`, `{0, C, 1}` counts the elements, `{0, 1, 0}` is the row and `{0, 0, 1}` the column.
    pub counters: Option<&'a IntegerList<'a>>,
    /// Out, tensors with the dtypes that the program stores. One may be the same view as an input.
    pub outputs: &'a OutputList<'a>,
}

operator!(
    Map,
    opdock_map_args,
    "map",
    "program program, tensor[] inputs, i64[]? integers, f64[]? reals, i64[]? counters, \
     out tensor[] outputs aliases inputs"
);

/// `map_reduce`: runs a program as `map` does, and combines what it stores over some dimensions. The shape is that of
/// the inputs and outputs broadcast together, and has at most 15 dimensions.
///
/// Values are combined in their widened type, and stored once. A sum of floats is split into partial sums, so that its
/// error does not grow with the count as a running sum's does, and gives the same bits on every run. A minimum or
/// maximum is NaN if any value is. For bool, sum and maximum are "or"; product and minimum are "and". The sum of
/// nothing is 0 and the product 1; its minimum and maximum are refused.
///
/// A kernel sees one shape in all inputs, as for `map`: first the kept dimensions and then the reduced ones, with at
/// least one of each. No size is 0, and one is 1 only if it is alone of its kind. The lists are never NULL.
/// `dimensions` and the counters' steps are renumbered to suit that shape.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct opdock_map_reduce_args<'a> {
    pub struct_size: u64,
    pub program: &'a Program,
    /// Tensors, at least one. This and the next three are as for `map`.
    pub inputs: &'a TensorList<'a>,
    pub integers: Option<&'a IntegerList<'a>>,
    pub reals: Option<&'a FloatList<'a>>,
    pub counters: Option<&'a IntegerList<'a>>,
    /// `OPDOCK_REDUCE_SUM`, `OPDOCK_REDUCE_PRODUCT`, `OPDOCK_REDUCE_MIN` or `OPDOCK_REDUCE_MAX`, for every output.
    pub reduction: i64,
    /// Has the bit `1 << d` for each dimension `d` to reduce.
    pub dimensions: i64,
    /// Out, tensors of one shape, with every dimension, and a size of 1 in those that are reduced.
    pub outputs: &'a OutputList<'a>,
    /// Optional, out, i64 of that shape, with a minimum or maximum and one output: where the result first occurs,
    /// counted in row-major order over the reduced dimensions. 0 and -0 are equal.
    pub positions: Option<&'a Output>,
}

operator!(
    MapReduce,
    opdock_map_reduce_args,
    "map_reduce",
    "program program, tensor[] inputs, i64[]? integers, f64[]? reals, i64[]? counters, i64 reduction, \
     i64 dimensions, out tensor[] outputs, out tensor? positions"
);

impl<'a> opdock_map_reduce_args<'a> {
    pub fn reduces(&self, dim: usize) -> bool {
        self.dimensions >> dim & 1 == 1
    }

    /// The outputs' shape, with the inputs' sizes in the reduced dimensions.
    pub fn shape(&self) -> impl Iterator<Item = i64> {
        let kept = self.outputs[0].shape();
        (0..kept.len()).map(move |dim| {
            if !self.reduces(dim) {
                return kept[dim];
            }
            let sizes = self.inputs.iter().filter_map(|input| input.shape().iter().rev().nth(kept.len() - 1 - dim));
            sizes.copied().find(|&size| size != 1).unwrap_or(1)
        })
    }

    /// The arguments that it shares with `map`.
    pub fn as_map(&self) -> opdock_map_args<'a> {
        let Self { program, inputs, integers, reals, counters, outputs, .. } = *self;
        opdock_map_args { struct_size: Map::ARGS_SIZE, program, inputs, integers, reals, counters, outputs }
    }
}

/// `matmul`: `output = alpha * a @ b + beta * c`, computed in the widened type and stored once. The dimensions before
/// the last two are a batch, and are broadcast to the output's. With a `beta` of 0, `c` is not read. For integers and
/// bool, `alpha` and `beta` must be whole numbers that fit i64, and are cast as an i64 is. The same call gives the same
/// bits on every run.
///
/// A kernel sees only floats, and exactly four dimensions in each tensor, with strides of 0 where one is broadcast.
/// No size is 0. `c` is NULL if and only if `beta` is 0.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct opdock_matmul_args<'a> {
    pub struct_size: u64,
    /// `[..., M, K]`.
    pub a: &'a Tensor,
    /// `[..., K, N]`, with the dtype of `a`.
    pub b: &'a Tensor,
    /// Optional if `beta` is 0: with the output's dtype, and broadcast to its shape. A bias is `[N]`.
    pub c: Option<&'a Tensor>,
    pub alpha: f64,
    pub beta: f64,
    /// Out, `[..., M, N]`, with the dtype of `a`, or that type widened. It may be the same view as `c`.
    pub output: &'a Output,
}

operator!(
    Matmul,
    opdock_matmul_args,
    "matmul",
    "tensor a, tensor b, tensor? c, f64 alpha, f64 beta, out tensor output aliases c"
);

/// Index flag: an index from `-size` to -1 counts from the end.
pub const OPDOCK_INDEX_FROM_END: i64 = 1;
/// Index flag: an index out of range is no error.
pub const OPDOCK_INDEX_SKIP: i64 = 2;
/// Index flag, for `scatter`: elements may be applied in any order, which is faster on some devices. Of several writes
/// to one place any may win, and a sum may differ between runs. Set it when no place is named twice.
pub const OPDOCK_INDEX_ANY_ORDER: i64 = 4;

/// `gather`: with `K` index tensors, `output[p] = input[indices[0][p], ..., indices[K - 1][p], p]` at each position
/// `p`. So rows of a table `[R, W]` are read with the input `[R, 1, W]`, one index `[N, 1]` and the output `[N, W]`.
///
/// An index out of range reads nothing and gives 0. Without `OPDOCK_INDEX_SKIP` it is also `OPDOCK_OUT_OF_RANGE`, from
/// the call or from the next wait for its stream. An empty output checks no index.
///
/// A kernel sees the output's shape in each index and in the input's last dimensions, merged and ordered as for `map`.
/// No size is 0.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct opdock_gather_args<'a> {
    pub struct_size: u64,
    /// `K` dimensions to index, and then one for each of the output's, with its size or 1.
    pub input: &'a Tensor,
    /// Tensors, at least one: each i32 or i64, and broadcast to the output's shape.
    pub indices: &'a TensorList<'a>,
    /// `OPDOCK_INDEX_*` flags.
    pub flags: i64,
    /// Out, with the input's dtype.
    pub output: &'a Output,
}

operator!(Gather, opdock_gather_args, "gather", "tensor input, tensor[] indices, i64 flags, out tensor output");

/// `scatter`: the reverse of `gather`. It writes `input[p]` to `output[indices[0][p], ..., indices[K - 1][p], p]`, or
/// combines it with what is there. Where the output has a size of 1, that part of `p` counts as 0.
///
/// The result is that of applying the elements one at a time, in row-major order: the last write wins, and each
/// combination is stored in the output's dtype. An index out of range writes nothing, and is reported as by `gather`;
/// the other elements are still applied.
///
/// A kernel sees the input's shape in each index, with at least one dimension. No size is 0. The dimensions in which
/// the output has a size of 1 come first, and it has strides of 0 in them. Only along those can two elements meet, so
/// the rest may run in parallel.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct opdock_scatter_args<'a> {
    pub struct_size: u64,
    pub input: &'a Tensor,
    /// Tensors, at least one: each i32 or i64, and broadcast to the input's shape.
    pub indices: &'a TensorList<'a>,
    /// 0 to write, or a `reduction` as for `map_reduce`.
    pub reduction: i64,
    /// `OPDOCK_INDEX_*` flags.
    pub flags: i64,
    /// In and out, with the input's dtype: `K` dimensions to index, and then one for each of the input's, with its
    /// size or 1.
    pub output: &'a Output,
}

operator!(
    Scatter,
    opdock_scatter_args,
    "scatter",
    "tensor input, tensor[] indices, i64 reduction, i64 flags, inout tensor output"
);
