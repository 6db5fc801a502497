use crate::dispatch::first_choice;
use crate::dispatch::validate::Request;
use crate::ffi::abi::*;
use crate::ffi::{Handle, give, guard, nth, text, write_struct};
use crate::host::{self, HOST};
use crate::loader;
use crate::registry::{Op, Registrar};
use crate::runtime::Device;
use opdock_sdk::abi::*;
use std::ffi::{c_char, c_void};
use std::sync::atomic::Ordering::Relaxed;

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
        let mut registrar = Registrar::new(&HOST, Some(FRAMEWORK));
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
        let mut registrar = Registrar::new(&HOST, Some(FRAMEWORK));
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

fn route(op: &'static Op, device: &Device) -> opdock_route_info {
    let (choice, reason) = first_choice(op, device.kind);
    let counters = op.counters(device.kind);
    opdock_route_info {
        struct_size: 0,
        route: choice.map_or(OPDOCK_ROUTE_NONE, |(route, _)| route as i64),
        reason: reason.as_ptr(),
        adapter: choice.map_or(c"", |(_, kernel)| &kernel.adapter).as_ptr(),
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
    guard(|| unsafe { host::call(Request::new(Op::from_handle(op, "op")?, context, args.cast())) })
}
