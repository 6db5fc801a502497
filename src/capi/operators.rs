use super::boundary::{Handle, give, guard, nth, text, write_struct};
use crate::debug::Mode;
use crate::device::{Device, Kind};
use crate::dispatch::{dispatch, native_kernel};
use crate::loader;
use crate::op::Op;
use crate::registrar::Registrar;
use opdock_sdk::abi::*;
use std::ffi::{c_char, c_void};
use std::sync::atomic::Ordering::Relaxed;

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
    /// Why.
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

/// The name under which a framework's single registrations appear.
const FRAMEWORK: &str = "framework";

/// The number of operators. It only grows.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opdock_op_count(out: *mut i64) -> opdock_status {
    // SAFETY: the caller keeps the header's rules.
    guard(|| unsafe { give(out, || Ok(loader::registry()?.ops.len() as i64)) })
}

/// The operator at `index`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opdock_op_at(index: i64, out: *mut *const opdock_op) -> opdock_status {
    // SAFETY: the caller keeps the header's rules.
    guard(|| unsafe { give(out, || Ok(nth(&loader::registry()?.ops, index, "operator")?.handle())) })
}

/// Finds an operator by name. Do this once and keep the handle.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opdock_op_find(name: *const c_char, out: *mut *const opdock_op) -> opdock_status {
    // SAFETY: the caller keeps the header's rules.
    guard(|| unsafe { give(out, || Ok(loader::registry()?.op(text(name, "name")?)?.handle())) })
}

/// Defines an operator, whose name has a namespace, and gives its handle in `out` unless that is NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opdock_op_define(desc: *const opdock_op_desc, out: *mut *const opdock_op) -> opdock_status {
    // SAFETY: the caller keeps the header's rules.
    guard(|| unsafe {
        let mut registrar = Registrar::new(Some(FRAMEWORK));
        let name = registrar.add_op(desc)?;
        loader::initialize()?;
        registrar.publish()?;
        if out.is_null() { Ok(()) } else { give(out, || Ok(loader::registry()?.op(&name)?.handle())) }
    })
}

/// Adds one kernel. To add devices or transports, or several things or none, use `opdock_adapter_register`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opdock_kernel_register(desc: *const opdock_kernel_desc) -> opdock_status {
    guard(|| {
        let mut registrar = Registrar::new(Some(FRAMEWORK));
        // SAFETY: the caller keeps the header's rules.
        unsafe { registrar.add_kernel(desc) }?;
        loader::initialize()?;
        registrar.publish()
    })
}

/// Describes an operator.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opdock_op_describe(op: *const opdock_op, out: *mut opdock_op_info) -> opdock_status {
    // SAFETY: the caller keeps the header's rules.
    guard(|| unsafe {
        let op = Op::from_handle(op, "op")?;
        let info = opdock_op_info {
            struct_size: 0,
            name: op.c_name.as_ptr(),
            schema: op.c_schema.as_ptr(),
            argument_count: op.schema.arguments.len() as i64,
            args_size: op.args_size,
        };
        write_struct(out, "out", info)
    })
}

/// Describes the argument at `index`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opdock_op_argument_describe(
    op: *const opdock_op,
    index: i64,
    out: *mut opdock_argument_info,
) -> opdock_status {
    // SAFETY: the caller keeps the header's rules.
    guard(|| unsafe {
        let argument = nth(&Op::from_handle(op, "op")?.schema.arguments, index, "argument")?;
        let info = opdock_argument_info {
            struct_size: 0,
            name: argument.c_name.as_ptr(),
            value_type: argument.type_ as i32,
            access: argument.access as i32,
            flags: u64::from(argument.optional) * OPDOCK_ARGUMENT_OPTIONAL
                + u64::from(argument.host) * OPDOCK_ARGUMENT_HOST,
        };
        write_struct(out, "out", info)
    })
}

/// Says how an operator runs on a device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opdock_op_route_describe(
    op: *const opdock_op,
    device: *const opdock_device,
    out: *mut opdock_route_info,
) -> opdock_status {
    // SAFETY: the caller keeps the header's rules.
    guard(|| unsafe {
        write_struct(out, "out", route(Op::from_handle(op, "op")?, Device::from_handle(device, "device")?))
    })
}

fn route(op: &Op, device: &Device) -> opdock_route_info {
    let without_kernel = match op.kernel(device.kind).get() {
        Some(_) => c"fallback is forced",
        None => c"the device has no kernel for it",
    };
    let (route, kernel, reason) = match (native_kernel(op, device.kind), op.composite.get(), op.kernel(Kind::CPU).get())
    {
        (Some(native), ..) => (OPDOCK_ROUTE_NATIVE, Some(native), c"the device has a kernel for it"),
        (None, Some(composite), _) => (OPDOCK_ROUTE_COMPOSITE, Some(composite), without_kernel),
        (None, None, None) => (OPDOCK_ROUTE_NONE, None, c"neither the device nor the host has a kernel for it"),
        (None, None, _) if op.modes.has(Mode::ForbidFallback) => (OPDOCK_ROUTE_NONE, None, c"fallback is forbidden"),
        (None, None, host) => (OPDOCK_ROUTE_FALLBACK, host, without_kernel),
    };
    let counters = op.counters(device.kind);
    opdock_route_info {
        struct_size: 0,
        route,
        reason: reason.as_ptr(),
        adapter: kernel.map_or(c"", |kernel| &kernel.adapter).as_ptr(),
        declined_calls: counters.declined.load(Relaxed),
        composite_calls: counters.composite.load(Relaxed),
        fallback_calls: counters.fallback.load(Relaxed),
        fallback_seconds: counters.fallback_nanoseconds.load(Relaxed) as f64 * 1e-9,
        compared_calls: counters.compared.load(Relaxed),
        mismatched_calls: counters.mismatched.load(Relaxed),
    }
}

/// Validates a call and queues it on the context's stream: with the device's kernel, else a composite, else the host.
/// `args` is a `uint64_t` size and then one 8-byte slot for each argument; a built-in operator's `*_args` struct is
/// just that. If a call with a group fails, for any cause but a wrong size of `args`,
/// the group ends on every rank.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opdock_dispatch(
    op: *const opdock_op,
    context: *const opdock_context,
    args: *const c_void,
) -> opdock_status {
    // SAFETY: the caller keeps the header's rules.
    guard(|| unsafe { dispatch(Op::from_handle(op, "op")?, context, args.cast()) })
}
