use std::ffi::c_char;

/// Argument type: an `int64_t` in the slot.
pub const OPDOCK_TYPE_I64: i32 = 1;
/// Argument type: a `double` in the slot.
pub const OPDOCK_TYPE_F64: i32 = 2;
/// Argument type: `const opdock_tensor *`.
pub const OPDOCK_TYPE_TENSOR: i32 = 3;
/// Argument type: `const opdock_list *` of `const opdock_tensor *`.
pub const OPDOCK_TYPE_TENSOR_LIST: i32 = 4;
/// Argument type: `const opdock_list *` of `int64_t`.
pub const OPDOCK_TYPE_I64_LIST: i32 = 5;
/// Argument type: `const opdock_list *` of `double`.
pub const OPDOCK_TYPE_F64_LIST: i32 = 6;
/// Argument type: `const opdock_scalar *`.
pub const OPDOCK_TYPE_SCALAR: i32 = 7;
/// Argument type: `const char *`.
pub const OPDOCK_TYPE_STRING: i32 = 8;
/// Argument type: `opdock_group *`.
pub const OPDOCK_TYPE_GROUP: i32 = 9;
/// Argument type, since 1.1: `const opdock_program *`.
pub const OPDOCK_TYPE_PROGRAM: i32 = 10;

/// Access: only read.
pub const OPDOCK_ACCESS_IN: i32 = 1;
/// Access: written whole and never read.
pub const OPDOCK_ACCESS_OUT: i32 = 2;
/// Access: read and written.
pub const OPDOCK_ACCESS_INOUT: i32 = 3;
/// Access: made during the call, through `opdock_context.output_allocate`.
pub const OPDOCK_ACCESS_NEW: i32 = 4;

/// Argument flag: it may be NULL.
pub const OPDOCK_ARGUMENT_OPTIONAL: u64 = 1;
/// Argument flag: it is in host memory whatever the device.
pub const OPDOCK_ARGUMENT_HOST: u64 = 2;

/// Route: nothing can run the operator on this device.
pub const OPDOCK_ROUTE_NONE: i64 = 0;
/// Route: the device's own kernel.
pub const OPDOCK_ROUTE_NATIVE: i64 = 1;
/// Route: other operators, or for a collective the group's transport.
pub const OPDOCK_ROUTE_COMPOSITE: i64 = 2;
/// Route: the CPU kernel, on copies of the tensors.
pub const OPDOCK_ROUTE_FALLBACK: i64 = 3;

/// An operator. Its text is permanent.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct opdock_op_info {
    pub struct_size: u64,
    pub name: *const c_char,
    pub schema: *const c_char,
    pub argument_count: i64,
    /// The value that its `args` start with.
    pub args_size: u64,
}

/// One argument of an operator. Its text is permanent.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct opdock_argument_info {
    pub struct_size: u64,
    pub name: *const c_char,
    /// An `OPDOCK_TYPE_*` value.
    pub value_type: i32,
    /// An `OPDOCK_ACCESS_*` value.
    pub access: i32,
    /// `OPDOCK_ARGUMENT_*` flags.
    pub flags: u64,
}

/// How an operator runs on a device, and how it has run on devices of that kind. Its text is permanent.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct opdock_route_info {
    pub struct_size: u64,
    /// The `OPDOCK_ROUTE_*` that a call tries first.
    pub route: i64,
    /// Why, for people to read. If the device's kernel has declined a call, this ends with its latest reason.
    pub reason: *const c_char,
    /// The adapter whose code that is; empty with `OPDOCK_ROUTE_NONE`.
    pub adapter: *const c_char,
    /// Calls that the device's kernel declined. Those it ran are not counted, since that would slow every call.
    pub declined_calls: u64,
    pub composite_calls: u64,
    pub fallback_calls: u64,
    /// The time those took, copies included.
    pub fallback_seconds: f64,
    /// Calls that `OPDOCK_DEBUG_COMPARE` checked against the host.
    pub compared_calls: u64,
    /// Those of them that differed.
    pub mismatched_calls: u64,
}
