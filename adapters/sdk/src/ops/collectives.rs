use super::operator::operator;
use crate::abi::opdock_group;
use crate::list::{IntegerList, OutputList, TensorList};
use crate::tensor::{Output, Tensor};

/// `all_reduce`: every rank gets the reduction of all ranks' inputs.
///
/// In every collective only element counts must agree, not shapes. Since 1.1 a caller's tensors may have any strides,
/// and stand for their elements in row-major order. A kernel always gets contiguous ones: the library makes copies.
/// Reductions take f16, bf16, f32, f64, i8, u8, i32, i64 and bool. The others move any dtype.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct opdock_all_reduce_args<'a> {
    pub struct_size: u64,
    pub group: &'a opdock_group,
    pub input: &'a Tensor,
    /// Out. May be `input`.
    pub output: &'a Output,
    /// An `OPDOCK_REDUCE_*` value.
    pub reduction: i64,
}

operator!(
    AllReduce,
    opdock_all_reduce_args,
    "all_reduce",
    "group group, tensor input, out tensor output aliases input, i64 reduction"
);

/// `reduce`: `root` gets the reduction of all ranks' inputs.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct opdock_reduce_args<'a> {
    pub struct_size: u64,
    pub group: &'a opdock_group,
    pub input: &'a Tensor,
    /// Out on `root`, where it may be `input`. Optional and untouched on other ranks.
    pub output: Option<&'a Output>,
    pub reduction: i64,
    pub root: i64,
}

operator!(
    Reduce,
    opdock_reduce_args,
    "reduce",
    "group group, tensor input, inout tensor? output aliases input, i64 reduction, i64 root"
);

/// `broadcast`: every rank gets the data of `root`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct opdock_broadcast_args<'a> {
    pub struct_size: u64,
    pub group: &'a opdock_group,
    /// In on `root`, out on other ranks.
    pub data: &'a Output,
    pub root: i64,
}

operator!(Broadcast, opdock_broadcast_args, "broadcast", "group group, inout tensor data, i64 root");

/// `all_gather`: every rank gets all ranks' inputs, in rank order.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct opdock_all_gather_args<'a> {
    pub struct_size: u64,
    pub group: &'a opdock_group,
    /// May be this rank's part of `output`.
    pub input: &'a Tensor,
    /// Out.
    pub output: &'a Output,
    /// Optional, i64: the elements of each rank, where they differ. Give it on every rank or on none.
    pub counts: Option<&'a IntegerList<'a>>,
}

operator!(
    AllGather,
    opdock_all_gather_args,
    "all_gather",
    "group group, tensor input, out tensor output overlaps input, i64[]? counts"
);

/// `reduce_scatter`: each rank gets its equal part of the reduction of all ranks' inputs.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct opdock_reduce_scatter_args<'a> {
    pub struct_size: u64,
    pub group: &'a opdock_group,
    pub input: &'a Tensor,
    /// Out. May be this rank's part of `input`.
    pub output: &'a Output,
    pub reduction: i64,
}

operator!(
    ReduceScatter,
    opdock_reduce_scatter_args,
    "reduce_scatter",
    "group group, tensor input, out tensor output overlaps input, i64 reduction"
);

/// `all_to_all`: part `j` of rank `i`'s input becomes part `i` of rank `j`'s output.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct opdock_all_to_all_args<'a> {
    pub struct_size: u64,
    pub group: &'a opdock_group,
    pub input: &'a Tensor,
    /// Out.
    pub output: &'a Output,
    /// Optional, i64: the elements for each rank. Give both lists or neither, and the same choice on every rank.
    pub send_counts: Option<&'a IntegerList<'a>>,
    /// Optional, i64: the elements from each rank.
    pub receive_counts: Option<&'a IntegerList<'a>>,
}

operator!(
    AllToAll,
    opdock_all_to_all_args,
    "all_to_all",
    "group group, tensor input, out tensor output, i64[]? send_counts, i64[]? receive_counts"
);

/// `barrier`: returns once every rank has called it and its stream's earlier work is complete.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct opdock_barrier_args<'a> {
    pub struct_size: u64,
    pub group: &'a opdock_group,
}

operator!(Barrier, opdock_barrier_args, "barrier", "group group");

/// `send_receive`: a batch of messages that progress together. Only the ranks named take part.
/// It holds at most 65,536 sends and as many receives. Tags are from 0 to `INT32_MAX`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct opdock_send_receive_args<'a> {
    pub struct_size: u64,
    pub group: &'a opdock_group,
    /// Optional, tensors.
    pub sends: Option<&'a TensorList<'a>>,
    /// i64: the destination of each send.
    pub send_peers: Option<&'a IntegerList<'a>>,
    /// Optional, i64: the tag of each send; 0 if absent.
    pub send_tags: Option<&'a IntegerList<'a>>,
    /// Optional, tensors, out. Each has the dtype and element count of its send.
    pub receives: Option<&'a OutputList<'a>>,
    /// i64: the source of each receive.
    pub receive_peers: Option<&'a IntegerList<'a>>,
    /// Optional, i64: the tag of each receive; 0 if absent.
    pub receive_tags: Option<&'a IntegerList<'a>>,
}

operator!(
    SendReceive,
    opdock_send_receive_args,
    "send_receive",
    "group group, tensor[]? sends, i64[]? send_peers, i64[]? send_tags, out tensor[]? receives, \
     i64[]? receive_peers, i64[]? receive_tags"
);
