use super::{opdock_dtype, opdock_release_fn, opdock_status};
use std::ffi::{c_char, c_void};

/// Collective: `count` elements in, their reduction out on every rank. `send` may be `receive`.
pub const OPDOCK_COLLECTIVE_ALL_REDUCE: i32 = 1;
/// Collective: as all-reduce, but only `root` has a `receive` buffer.
pub const OPDOCK_COLLECTIVE_REDUCE: i32 = 2;
/// Collective: the `count` elements of `root` reach every rank. `send` is `receive`.
pub const OPDOCK_COLLECTIVE_BROADCAST: i32 = 3;
/// Collective: `count` elements in, every rank's out. `send` may be this rank's part of `receive`.
pub const OPDOCK_COLLECTIVE_ALL_GATHER: i32 = 4;
/// Collective: `size * count` elements in, this rank's `count` of their reduction out.
/// `receive` may be this rank's part of `send`.
pub const OPDOCK_COLLECTIVE_REDUCE_SCATTER: i32 = 5;
/// Collective: `count` elements to and from each rank.
pub const OPDOCK_COLLECTIVE_ALL_TO_ALL: i32 = 6;
/// Collective: no data; completes once every rank has called.
pub const OPDOCK_COLLECTIVE_BARRIER: i32 = 7;

/// Transport flag: it connects ranks on different hosts.
pub const OPDOCK_TRANSPORT_MULTI_HOST: u64 = 1;
/// Transport guarantee: ranks whose calls differ all get `OPDOCK_MISMATCH`.
pub const OPDOCK_TRANSPORT_DETECTS_MISMATCH: u64 = 2;
/// Transport guarantee: a rank's death or abort is an error on the others, well before the timeout.
pub const OPDOCK_TRANSPORT_DETECTS_FAILURE: u64 = 4;
/// Transport guarantee: a call that waits past the timeout fails.
pub const OPDOCK_TRANSPORT_TIMES_OUT: u64 = 8;
/// Transport guarantee: a reduction gives the same bits on every rank and in every run.
pub const OPDOCK_TRANSPORT_DETERMINISTIC: u64 = 16;
/// Transport guarantee: 16-bit floats are accumulated in f32 and rounded once.
pub const OPDOCK_TRANSPORT_WIDE_ACCUMULATION: u64 = 32;
/// Transport guarantee: messages are matched by tag, not only by order.
pub const OPDOCK_TRANSPORT_MATCHES_TAGS: u64 = 64;

/// One rank's part in a collective, already validated. Buffers are dense, as (base, byte offset) pairs.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct opdock_collective {
    pub struct_size: u64,
    /// An `OPDOCK_COLLECTIVE_*` kind.
    pub kind: i32,
    pub dtype: opdock_dtype,
    /// An `OPDOCK_REDUCE_*` value, or 0 where nothing is reduced.
    pub reduction: i64,
    /// For reduce and broadcast; 0 otherwise.
    pub root: i64,
    /// In elements; see the kind. 0 when the counts below are given.
    pub count: i64,
    pub send: *const c_void,
    pub send_offset: u64,
    pub receive: *mut c_void,
    pub receive_offset: u64,
    /// For an uneven all-to-all: the elements for each rank, packed in rank order. NULL otherwise.
    pub send_counts: *const i64,
    /// For an uneven all-to-all or all-gather: the elements from each rank, packed in rank order. NULL otherwise.
    pub receive_counts: *const i64,
}

/// Message direction: to `peer`.
pub const OPDOCK_MESSAGE_SEND: i32 = 1;
/// Message direction: from `peer`.
pub const OPDOCK_MESSAGE_RECEIVE: i32 = 2;

/// One send or receive of dense elements. Messages with the same peer and tag arrive in order.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct opdock_message {
    pub struct_size: u64,
    /// An `OPDOCK_MESSAGE_*` direction.
    pub direction: i32,
    pub dtype: opdock_dtype,
    /// Never this rank: the group copies such messages itself.
    pub peer: i64,
    /// From 0 to `INT32_MAX`.
    pub tag: i64,
    pub count: i64,
    pub data: *mut c_void,
    /// In bytes, from `data`.
    pub offset: u64,
}

/// What a transport needs to connect its ranks. Valid until `connect` returns.
#[repr(C)]
pub struct opdock_transport_setup {
    pub struct_size: u64,
    /// Among the ranks that this connection joins.
    pub rank: i64,
    pub size: i64,
    /// The group's own number for each of the `size` ranks. Name ranks by these in error messages.
    pub group_ranks: *const i64,
    /// The longest a call may wait for another rank.
    pub timeout_seconds: f64,
    /// The `user` of this rank's device.
    pub device_user: *mut c_void,
    /// Passed to `all_gather`.
    pub meeting: *mut c_void,
    /// Gathers `bytes` of host memory from every rank into `receive`, for exchanging addresses and identifiers.
    /// Every rank must call it equally often, with equal sizes.
    pub all_gather: unsafe extern "C" fn(
        meeting: *mut c_void,
        send: *const c_void,
        receive: *mut c_void,
        bytes: u64,
    ) -> opdock_status,
    /// Since 1.1, so check `struct_size`; and optional. Call it on the waiting thread, about every 50 ms and with no
    /// lock held, while a call waits for another rank. A failure is that call's. It stays valid until `disconnect`.
    pub poll: Option<unsafe extern "C" fn(user: *mut c_void) -> opdock_status>,
    /// Passed to `poll`.
    pub poll_user: *mut c_void,
    /// Since 1.1. A random number that is the same on all ranks of this connection, for telling it from others that are
    /// being made at the same time. 0 if there is none, as when a rank runs release 1.0.
    pub id: u64,
}

/// A way to move memory between ranks. One on host memory blocks until its work is done; one on device memory queues
/// it on `stream`. A connection serves one call at a time, except for those that say "from any thread". A call
/// may come, on any stream, while earlier ones are still queued; the transport keeps them in the order of the calls.
///
/// One on host memory that connects hosts is an engine, and is asked for less. It is connected among all ranks, for
/// all-gather, all-to-all and messages, and among one rank of each host, for all-reduce, reduce, broadcast and barrier;
/// where those are the same ranks, one connection serves both. It never gets a reduce-scatter or an average, and never
/// reduces f16, bf16 or bool.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct opdock_transport_desc {
    pub struct_size: u64,
    pub user: *mut c_void,
    pub release: opdock_release_fn,
    /// Such as `nccl`.
    pub name: *const c_char,
    /// The kind of device whose memory it moves; `cpu` for host memory.
    pub device_kind: *const c_char,
    /// `OPDOCK_TRANSPORT_*` flags.
    pub flags: u64,
    /// Called on all ranks together. `OPDOCK_UNSUPPORTED`, on any of them, makes a device do without this transport.
    pub connect: Option<
        unsafe extern "C" fn(
            user: *mut c_void,
            setup: *const opdock_transport_setup,
            out: *mut *mut c_void,
        ) -> opdock_status,
    >,
    /// Runs a collective. `OPDOCK_UNSUPPORTED` may depend only on kind, dtype, reduction and whether it is uneven, so
    /// that all ranks agree. Return it for any that you do not know. A device's declined collective is staged through
    /// the host; if nothing else connects the hosts, the group ends. A device never gets a barrier.
    /// Descriptors live for the call.
    pub collective: Option<
        unsafe extern "C" fn(
            connection: *mut c_void,
            collective: *const opdock_collective,
            stream: *mut c_void,
        ) -> opdock_status,
    >,
    /// Optional: progresses `count` messages together, so that ranks which all send first cannot deadlock.
    /// Descriptors live for the call. Without it, a device's messages are staged; declining ends the group.
    pub send_receive: Option<
        unsafe extern "C" fn(
            connection: *mut c_void,
            messages: *const *const opdock_message,
            count: i64,
            stream: *mut c_void,
        ) -> opdock_status,
    >,
    /// Optional, from any thread, without blocking: fails the call in progress and all later ones with `status` and
    /// `reason`, ends queued work so that waits for it return, and tells the other ranks if it can.
    pub abort: Option<
        unsafe extern "C" fn(connection: *mut c_void, status: opdock_status, reason: *const c_char) -> opdock_status,
    >,
    /// Optional, from any thread, without blocking: returns the failure that has ended the connection, if any.
    pub check: Option<unsafe extern "C" fn(connection: *mut c_void) -> opdock_status>,
    /// Frees the connection, without waiting for a rank that has failed. Unless it has failed, queued work completes.
    pub disconnect: Option<unsafe extern "C" fn(connection: *mut c_void) -> opdock_status>,
    /// Optional, for an engine that knows the job from its launcher, as MPI does: gathers `bytes` from each of the
    /// job's ranks, with no connection. It fails unless the job has `size` ranks and this is `rank`.
    pub meet: Option<
        unsafe extern "C" fn(
            user: *mut c_void,
            rank: i64,
            size: i64,
            timeout_seconds: f64,
            send: *const c_void,
            receive: *mut c_void,
            bytes: u64,
        ) -> opdock_status,
    >,
    /// Since 1.1. Optional, from any thread, without blocking: replaces the setup's `timeout_seconds` for later calls.
    pub set_timeout: Option<unsafe extern "C" fn(connection: *mut c_void, seconds: f64) -> opdock_status>,
}
