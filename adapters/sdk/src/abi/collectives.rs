use super::opdock_group;
use crate::{List, Tensor};

/// Reduction: the sum; "or" for bool.
pub const OPDOCK_REDUCE_SUM: i64 = 1;
/// Reduction: the sum divided by the number of ranks, for floats.
pub const OPDOCK_REDUCE_AVERAGE: i64 = 2;
/// Reduction: the product; "and" for bool.
pub const OPDOCK_REDUCE_PRODUCT: i64 = 3;
/// Reduction: the least value.
pub const OPDOCK_REDUCE_MIN: i64 = 4;
/// Reduction: the greatest value.
pub const OPDOCK_REDUCE_MAX: i64 = 5;
/// Reduction: bitwise and, for integers and bool.
pub const OPDOCK_REDUCE_AND: i64 = 6;
/// Reduction: bitwise or, for integers and bool.
pub const OPDOCK_REDUCE_OR: i64 = 7;
/// Reduction: bitwise exclusive or, for integers and bool.
pub const OPDOCK_REDUCE_XOR: i64 = 8;

/// `all_reduce`: every rank gets the reduction of all ranks' inputs.
///
/// In every collective, tensors are contiguous, and only element counts must agree, not shapes.
/// Reductions take f16, bf16, f32, f64, i8, u8, i32, i64 and bool. The others move any dtype.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct opdock_all_reduce_args<'a> {
    pub struct_size: u64,
    pub group: &'a opdock_group,
    pub input: &'a Tensor,
    /// Out. May be `input`.
    pub output: &'a Tensor,
    /// An `OPDOCK_REDUCE_*` value.
    pub reduction: i64,
}

/// `reduce`: `root` gets the reduction of all ranks' inputs.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct opdock_reduce_args<'a> {
    pub struct_size: u64,
    pub group: &'a opdock_group,
    pub input: &'a Tensor,
    /// Out on `root`, where it may be `input`. Optional and untouched on other ranks.
    pub output: Option<&'a Tensor>,
    pub reduction: i64,
    pub root: i64,
}

/// `broadcast`: every rank gets the data of `root`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct opdock_broadcast_args<'a> {
    pub struct_size: u64,
    pub group: &'a opdock_group,
    /// In on `root`, out on other ranks.
    pub data: &'a Tensor,
    pub root: i64,
}

/// `all_gather`: every rank gets all ranks' inputs, in rank order.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct opdock_all_gather_args<'a> {
    pub struct_size: u64,
    pub group: &'a opdock_group,
    /// May be this rank's part of `output`.
    pub input: &'a Tensor,
    /// Out.
    pub output: &'a Tensor,
    /// Optional, i64: the elements of each rank, where they differ. Give it on every rank or on none.
    pub counts: Option<&'a List>,
}

/// `reduce_scatter`: each rank gets its equal part of the reduction of all ranks' inputs.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct opdock_reduce_scatter_args<'a> {
    pub struct_size: u64,
    pub group: &'a opdock_group,
    pub input: &'a Tensor,
    /// Out. May be this rank's part of `input`.
    pub output: &'a Tensor,
    pub reduction: i64,
}

/// `all_to_all`: part `j` of rank `i`'s input becomes part `i` of rank `j`'s output.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct opdock_all_to_all_args<'a> {
    pub struct_size: u64,
    pub group: &'a opdock_group,
    pub input: &'a Tensor,
    /// Out.
    pub output: &'a Tensor,
    /// Optional, i64: the elements for each rank. Give both lists or neither, and the same choice on every rank.
    pub send_counts: Option<&'a List>,
    /// Optional, i64: the elements from each rank.
    pub receive_counts: Option<&'a List>,
}

/// `barrier`: returns once every rank has called it and its stream's earlier work is complete.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct opdock_barrier_args<'a> {
    pub struct_size: u64,
    pub group: &'a opdock_group,
}

/// `send_receive`: a batch of messages that progress together. Only the ranks named take part.
/// It holds at most 65,536 sends and as many receives. Tags are from 0 to `INT32_MAX`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct opdock_send_receive_args<'a> {
    pub struct_size: u64,
    pub group: &'a opdock_group,
    /// Optional, tensors.
    pub sends: Option<&'a List>,
    /// i64: the destination of each send.
    pub send_peers: Option<&'a List>,
    /// Optional, i64: the tag of each send; 0 if absent.
    pub send_tags: Option<&'a List>,
    /// Optional, tensors, out. Each has the dtype and element count of its send.
    pub receives: Option<&'a List>,
    /// i64: the source of each receive.
    pub receive_peers: Option<&'a List>,
    /// Optional, i64: the tag of each receive; 0 if absent.
    pub receive_tags: Option<&'a List>,
}
