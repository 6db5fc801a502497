use super::*;
use std::ffi::{c_char, c_void};

/// The most arguments an operator may have.
pub const OPDOCK_MAX_ARGUMENTS: i32 = 32;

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
/// A later library never passes it a constant, or a built-in operator's dtype or shape, that this header rules out,
/// nor a count above one of its `OPDOCK_MAX_*`.
/// Return `OPDOCK_UNSUPPORTED`, with nothing written, to decline; any other failure is final.
/// With a group, declining is final too, and only kernels registered before the group was made are used.
pub type opdock_kernel_fn =
    Option<unsafe extern "C" fn(user: *mut c_void, call: *const opdock_call, args: *const c_void) -> opdock_status>;

/// Kernel flag: take the place of a kernel already registered, where that would otherwise be refused.
pub const OPDOCK_KERNEL_REPLACE: u64 = 1;
/// Kernel flag, since 1.1, for `map` and `map_reduce` on a chip that has a fixed library of operations: the library
/// splits each program, provides the temporaries, and gives the kernel one step at a time. A step has one output.
///
/// For `map` it is one of these programs. Only a conversion has tensors of a narrow type.
/// - A conversion: a load, a cast if the two types widen differently, and a store. It may be a plain copy.
/// - An operation: a load for each operand, so that `a` is input 0, `b` 1 and `c` 2; the instruction; and a store.
/// - A fill: a scalar and a store. There are no constants.
/// - A sequence: a counter and a store.
///
/// For `map_reduce` it is a load and a store, of types that widen alike. The device's `map` computes the rest.
///
/// Tensors may still have any strides, and a scalar operand has strides of 0. If the kernel declines a step, the host
/// runs the whole call; or only that step, once an output has been written.
pub const OPDOCK_KERNEL_SINGLE_STEPS: u64 = 2;
/// Kernel flag, since 1.1, for a composite: it serves only devices that have kernels for all five primitives.
pub const OPDOCK_KERNEL_NEEDS_PRIMITIVES: u64 = 4;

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
    /// NULL makes it the composite: it serves any device, by dispatching other operators. The five primitives have no
    /// composite, so NULL is refused for them.
    pub device_kind: *const c_char,
    pub run: opdock_kernel_fn,
    /// The size of the arguments that `run` knows, such as `sizeof(opdock_batch_norm_stats_args)`. Required.
    /// A call that sets a later argument counts as declined, and one that has fewer is extended with zeros.
    pub args_size: u64,
    /// `OPDOCK_KERNEL_*` flags.
    pub flags: u64,
    /// Since 1.1, for `map` and `map_reduce`: the set of opcodes that `run` has. 0 means `OPDOCK_OPCODES_BASIC`.
    /// It is never given another. The library rewrites those with the ones that it has, or else declines for it.
    pub opcodes: u64,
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
    /// - TYPE is `i64` or `f64`, held in the slot; or `tensor`, `tensor[]`, `i64[]`, `f64[]`, `scalar`, `string`,
    ///   `group` or, since 1.1, `program`, which the slot points to. With `?` the pointer may be NULL.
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

/// Collects one adapter's registrations, which take effect together if its entry point succeeds.
pub struct opdock_registrar {
    _opaque: [u8; 0],
}

/// The library's functions, as an adapter sees them. The table is permanent and no entry is NULL.
/// Check `struct_size` before using an entry that a later minor version added.
/// The entries up to `adapter_declare` keep their place in every major version.
#[repr(C)]
pub struct opdock_host {
    pub struct_size: u64,
    pub abi_major: u32,
    pub abi_minor: u32,
    /// Copies `message` as the cause of this thread's failure and returns `status`: `return host->fail(...)`.
    pub fail: unsafe extern "C" fn(status: opdock_status, message: *const c_char) -> opdock_status,
    /// An entry point's first call. Pass `OPDOCK_ABI_MAJOR`, `OPDOCK_ABI_MINOR` and a name no other adapter has.
    pub adapter_declare: unsafe extern "C" fn(
        registrar: *mut opdock_registrar,
        abi_major: u32,
        abi_minor: u32,
        name: *const c_char,
    ) -> opdock_status,
    /// Leaves a remark that `opdock info` shows, such as why the adapter offers no device.
    pub adapter_note: unsafe extern "C" fn(registrar: *mut opdock_registrar, note: *const c_char) -> opdock_status,
    /// Adds a device. A kind belongs to one adapter.
    pub device_register:
        unsafe extern "C" fn(registrar: *mut opdock_registrar, desc: *const opdock_device_desc) -> opdock_status,
    /// Defines an operator; see `opdock_op_desc`.
    pub op_define: unsafe extern "C" fn(registrar: *mut opdock_registrar, desc: *const opdock_op_desc) -> opdock_status,
    /// Adds a kernel. An unknown operator fails the whole adapter, so test a later version's with `op_find` first.
    pub kernel_register:
        unsafe extern "C" fn(registrar: *mut opdock_registrar, desc: *const opdock_kernel_desc) -> opdock_status,
    /// Adds a transport.
    pub transport_register:
        unsafe extern "C" fn(registrar: *mut opdock_registrar, desc: *const opdock_transport_desc) -> opdock_status,

    /// The message of this thread's last failure, valid until its next one.
    /// To pass that failure on after reading it, call `fail` again.
    pub last_error: unsafe extern "C" fn() -> *const c_char,
    /// Sends a line to the framework's log at an `OPDOCK_LOG_*` level.
    pub log: unsafe extern "C" fn(level: i32, message: *const c_char),
    /// Finds an operator by name. An adapter's own operators can be found once its entry point has returned.
    pub op_find: unsafe extern "C" fn(name: *const c_char, out: *mut *const opdock_op) -> opdock_status,
    /// Runs another operator. Its refusal comes as `OPDOCK_STEP_REFUSED`, so a kernel may pass on any failure.
    /// For an operator with `new` tensors, make a context of your own with the call's `device` and `stream`, and your
    /// `output_allocate`. A copy of the call's would not do: a later library's context is longer.
    pub dispatch: unsafe extern "C" fn(
        op: *const opdock_op,
        context: *const opdock_context,
        args: *const c_void,
    ) -> opdock_status,
    /// Temporary device memory for work on the context's stream, aligned to 256 bytes.
    pub scratch_allocate:
        unsafe extern "C" fn(context: *const opdock_context, bytes: u64, out: *mut *mut c_void) -> opdock_status,
    /// Frees it in stream order, so a kernel calls this as soon as its work is queued.
    pub scratch_free: unsafe extern "C" fn(context: *const opdock_context, base: *mut c_void) -> opdock_status,
    /// Makes the row-major tensor for the `new tensor` argument at index `argument`, at most once in a call.
    /// `*out` is filled in with `shape`, `strides` and the caller's memory; `strides` has room for `ndim` values.
    pub output_allocate: unsafe extern "C" fn(
        context: *const opdock_context,
        argument: i64,
        dtype: opdock_dtype,
        ndim: i32,
        shape: *const i64,
        strides: *mut i64,
        out: *mut opdock_tensor,
    ) -> opdock_status,
    /// Queues a copy on the context's stream, in an `OPDOCK_COPY_*` direction.
    pub memory_copy: unsafe extern "C" fn(
        context: *const opdock_context,
        to: *mut c_void,
        to_offset: u64,
        from: *const c_void,
        from_offset: u64,
        bytes: u64,
        direction: i32,
    ) -> opdock_status,
    /// Waits for the context's stream.
    pub context_synchronize: unsafe extern "C" fn(context: *const opdock_context) -> opdock_status,
    /// This process's rank in a group.
    pub group_rank: unsafe extern "C" fn(group: *const opdock_group, out: *mut i64) -> opdock_status,
    /// The number of ranks in a group.
    pub group_size: unsafe extern "C" fn(group: *const opdock_group, out: *mut i64) -> opdock_status,

    /// Since 1.1, as are the entries below. Makes a program, as `opdock_program_create` does.
    pub program_create: unsafe extern "C" fn(
        instructions: *const opdock_instruction,
        count: i64,
        out: *mut *const opdock_program,
    ) -> opdock_status,
    /// Where the tensors of the context's device are, for a composite that describes its scratch memory.
    pub context_location:
        unsafe extern "C" fn(context: *const opdock_context, out: *mut opdock_location) -> opdock_status,
    /// A program as permanent C-like source, for a chip with a compiler. Each instruction is a statement on one line,
    /// such as `const OPDOCK_VALUE_F32 v2 = OPDOCK_ADD_F32(v0, v1);`. It holds no text that a caller supplied.
    ///
    /// Put it in your kernel's loop, after `source_prelude` and these five macros of your own. `TYPE` is a name such as
    /// `F32`, `BF16` or `BOOL`, and all values have that type widened.
    /// - `OPDOCK_LOAD(slot, TYPE)` and `OPDOCK_STORE(slot, TYPE, value)`, for this element. The prelude has its type in
    ///   memory, `OPDOCK_STORED_TYPE`, and the conversions `OPDOCK_WIDEN_TYPE(stored)` and `OPDOCK_NARROW_TYPE(value)`.
    /// - `OPDOCK_INTEGER(slot, TYPE)` and `OPDOCK_REAL(slot, TYPE)`, the call's scalars.
    /// - `OPDOCK_COUNTER(slot)`, at this element.
    pub program_source: unsafe extern "C" fn(program: *const opdock_program, out: *mut *const c_char) -> opdock_status,
    /// Permanent C99 text that defines every other macro of a program's source, each unless you have defined it first.
    /// Its first section has all that a dialect needs to replace: types, and the names of functions.
    /// Define `OPDOCK_NO_F64` for a compiler without f64. Its macros stay in later versions, and its functions may not.
    /// A later prelude compiles under a dialect that was written for this one.
    pub source_prelude: unsafe extern "C" fn() -> *const c_char,
}
