use super::{opdock_dtype, opdock_host, opdock_status, opdock_tensor};
use std::ffi::{c_char, c_void};

/// A device. The handle is permanent.
pub struct opdock_device {
    _opaque: [u8; 0],
}

/// An operator. The handle is permanent.
pub struct opdock_op {
    _opaque: [u8; 0],
}

/// A queue of work on one device.
pub struct opdock_stream {
    _opaque: [u8; 0],
}

/// A set of ranks that communicate.
pub struct opdock_group {
    _opaque: [u8; 0],
}

/// The most arguments an operator may have.
pub const OPDOCK_MAX_ARGUMENTS: i32 = 32;

/// Optional in every table of callbacks: called once, when opdock has no more use for `user`. That includes a call
/// that refuses the table, unless it refuses its `struct_size` or the struct that points to it. What is registered
/// successfully lives until the process ends, and is never released.
pub type opdock_release_fn = Option<unsafe extern "C" fn(user: *mut c_void)>;

/// One piece of a parallel loop.
pub type opdock_task_fn = Option<unsafe extern "C" fn(task_data: *mut c_void, index: i64)>;

/// Where a call runs and what it may use. The caller fills it in; only `device` is required.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct opdock_context {
    pub struct_size: u64,
    pub device: *const opdock_device,
    /// A stream of that device, or NULL for its default stream.
    pub stream: *const opdock_stream,
    /// Passed to the callbacks below. They are used only during the call, on its own thread, and never from a task.
    /// A kernel keeps to that when it calls them, or the host's functions that do.
    pub user: *mut c_void,
    /// With `scratch_free`, replaces the device's allocator for temporary memory, which is used on `stream`.
    pub scratch_allocate: Option<
        unsafe extern "C" fn(user: *mut c_void, bytes: u64, alignment: u64, out: *mut *mut c_void) -> opdock_status,
    >,
    /// Work that uses the memory may still be queued on `stream`.
    pub scratch_free: Option<unsafe extern "C" fn(user: *mut c_void, base: *mut c_void) -> opdock_status>,
    /// Makes the row-major tensor for the `new tensor` argument at index `argument`, on the device.
    /// The caller owns it, even if the call then fails, and keeps `*out` valid until the call returns.
    pub output_allocate: Option<
        unsafe extern "C" fn(
            user: *mut c_void,
            argument: i64,
            dtype: opdock_dtype,
            ndim: i32,
            shape: *const i64,
            out: *mut *const opdock_tensor,
        ) -> opdock_status,
    >,
    /// Replaces the CPU adapter's threads: runs `task` once for each index below `count`, in any order and on any
    /// threads, and returns when all are done. Tasks never wait for each other.
    pub parallel_for: Option<
        unsafe extern "C" fn(
            user: *mut c_void,
            count: i64,
            task: opdock_task_fn,
            task_data: *mut c_void,
        ) -> opdock_status,
    >,
    /// How many host threads a kernel may use. 0 follows `OMP_NUM_THREADS` and the affinity mask.
    pub threads: i64,
}

/// What a kernel is told about its call. Valid until the kernel returns.
#[repr(C)]
pub struct opdock_call {
    pub struct_size: u64,
    pub host: *const opdock_host,
    pub op: *const opdock_op,
    /// Pass this to the host's functions. A kernel on the host also takes its threads from here.
    pub context: *const opdock_context,
    /// The `user` of the device's `opdock_device_desc`.
    pub device_user: *mut c_void,
    /// The adapter's own handle for the stream; NULL is the default stream.
    pub stream: *mut c_void,
}

/// Runs an operator. `args` is a `uint64_t` size and then one 8-byte slot for each argument, already validated.
/// Descriptors live for the call and data until the queued work completes.
/// A later library never passes it a constant, or a built-in operator's dtype or shape, that this header rules out.
/// Return `OPDOCK_UNSUPPORTED`, with nothing written, to decline; any other failure is final.
/// With a group, declining is final too, and only kernels registered before the group was made are used.
pub type opdock_kernel_fn =
    Option<unsafe extern "C" fn(user: *mut c_void, call: *const opdock_call, args: *const c_void) -> opdock_status>;

/// Kernel flag: take the place of a kernel already registered, where that would otherwise be refused.
pub const OPDOCK_KERNEL_REPLACE: u64 = 1;

/// An implementation of one operator for one kind of device.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct opdock_kernel_desc {
    pub struct_size: u64,
    pub user: *mut c_void,
    pub release: opdock_release_fn,
    /// The name of an operator that is already defined.
    pub op: *const c_char,
    /// Such as `sim`. The kernel for `cpu` is also the fallback of every other device.
    /// NULL makes it the composite: it serves any device, by dispatching other operators.
    pub device_kind: *const c_char,
    pub run: opdock_kernel_fn,
    /// The size of the arguments that `run` knows, such as `sizeof(opdock_batch_norm_stats_args)`. Required.
    /// A call that sets a later argument counts as declined, and one that has fewer is extended with zeros.
    pub args_size: u64,
    /// `OPDOCK_KERNEL_*` flags.
    pub flags: u64,
}

/// An operator defined at run time. A framework and its adapters may each define it, in any order, and with fewer or
/// more arguments after the schema's `;`. All those definitions share their kernels and validators, and the name finds
/// the longest. Any other schema for that name is refused.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct opdock_op_desc {
    pub struct_size: u64,
    /// Passed to `validate`. Without that, it is released at once.
    pub user: *mut c_void,
    pub release: opdock_release_fn,
    /// Such as `acme::rms_norm(tensor x, tensor? weight, f64 eps, out tensor y aliases x)`.
    ///
    /// An argument is `[out|inout|new] [host] TYPE[?] NAME [aliases|overlaps NAME|NAME...]`.
    /// - TYPE is `i64` or `f64`, held in the slot; or `tensor`, `tensor[]`, `i64[]`, `f64[]`, `scalar`, `string` or
    ///   `group`, which the slot points to. With `?` the pointer may be NULL.
    /// - An `out` tensor is written whole and never read. A `new` tensor comes from `output_allocate`; its slot is 0.
    /// - A `host` tensor is in host memory whatever the device, and not in the stream's order: it is ready when the
    ///   call is made, and the kernel is done with it when it returns.
    /// - A written tensor shares no memory with another, except the same view of one it `aliases` or any part of one
    ///   it `overlaps`.
    /// - Arguments after a `;` were added later: callers and kernels may leave them out, and 0 is the old behaviour.
    ///   None of them is `new`.
    pub schema: *const c_char,
    /// Optional: checks shapes and dtypes before any kernel runs. It never reads tensor data.
    /// Its refusal binds every device, so what only one kernel lacks is for that kernel to decline.
    /// A call that another thread has already begun does not run it, yet may reach a kernel registered with it.
    pub validate: opdock_kernel_fn,
}
