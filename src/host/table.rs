//! The table of functions that adapters are given. Those that frameworks may call too are exported by `capi`.

use super::call::call;
use crate::dispatch::validate::Request;
use crate::ffi::{self, Handle, c_str, give, guard, items, output, text};
use crate::group::Group;
use crate::program;
use crate::registry::{self, Op, Registrar};
use crate::runtime::{Context, Descriptor};
use opdock_sdk::abi::*;
use opdock_sdk::program::Program;
use opdock_sdk::{Address, Error, Result, Transfer, ensure};
use std::ffi::{c_char, c_void};

pub static HOST: opdock_host = opdock_host {
    struct_size: size_of::<opdock_host>() as u64,
    abi_major: OPDOCK_ABI_MAJOR,
    abi_minor: OPDOCK_ABI_MINOR,
    fail,
    adapter_declare,
    adapter_note,
    device_register,
    op_define,
    kernel_register,
    transport_register,
    last_error,
    log,
    op_find,
    dispatch,
    scratch_allocate,
    scratch_free,
    output_allocate,
    memory_copy,
    context_synchronize,
    group_rank,
    group_size,
    program_create,
    context_location,
    program_source,
    source_prelude,
};

/// The body of a function that takes a context.
///
/// # Safety
/// `context` is NULL or a context.
pub unsafe fn with_context(context: *const opdock_context, body: impl FnOnce(&Context) -> Result) -> opdock_status {
    // SAFETY: `with` has the same contract.
    guard(|| unsafe { Context::with(context, body) })
}

/// The body of a function that registers something.
///
/// # Safety
/// `registrar` is NULL, or what the entry point that is running was given.
unsafe fn step(
    registrar: *mut opdock_registrar,
    what: &str,
    body: impl FnOnce(&mut Registrar) -> Result,
) -> opdock_status {
    // SAFETY: only the entry point uses the registrar while it runs.
    guard(|| unsafe {
        Registrar::from_handle(registrar, "registrar")?;
        (*registrar.cast::<Registrar>()).step(what, body)
    })
}

pub unsafe extern "C" fn fail(status: opdock_status, message: *const c_char) -> opdock_status {
    // SAFETY: the caller keeps the header's rules.
    guard(|| Err(Error::new(status, unsafe { c_str(message, "message") }.unwrap_or(c"no message").to_string_lossy())))
}

pub extern "C" fn last_error() -> *const c_char {
    ffi::last_error()
}

unsafe extern "C" fn adapter_declare(
    registrar: *mut opdock_registrar,
    major: u32,
    minor: u32,
    name: *const c_char,
) -> opdock_status {
    // SAFETY: the caller keeps the header's rules.
    unsafe { step(registrar, "adapter_declare", |registrar| registrar.declare(major, minor, text(name, "name")?)) }
}

unsafe extern "C" fn adapter_note(registrar: *mut opdock_registrar, note: *const c_char) -> opdock_status {
    // SAFETY: the caller keeps the header's rules.
    unsafe { step(registrar, "adapter_note", |it| c_str(note, "note").map(|note| it.note(&note.to_string_lossy()))) }
}

unsafe extern "C" fn device_register(
    registrar: *mut opdock_registrar,
    desc: *const opdock_device_desc,
) -> opdock_status {
    // SAFETY: the caller keeps the header's rules.
    unsafe { step(registrar, "device_register", |registrar| registrar.add_device(desc)) }
}

unsafe extern "C" fn op_define(registrar: *mut opdock_registrar, desc: *const opdock_op_desc) -> opdock_status {
    // SAFETY: the caller keeps the header's rules.
    unsafe { step(registrar, "op_define", |registrar| registrar.add_op(desc).map(drop)) }
}

unsafe extern "C" fn kernel_register(
    registrar: *mut opdock_registrar,
    desc: *const opdock_kernel_desc,
) -> opdock_status {
    // SAFETY: the caller keeps the header's rules.
    unsafe { step(registrar, "kernel_register", |registrar| registrar.add_kernel(desc)) }
}

unsafe extern "C" fn transport_register(
    registrar: *mut opdock_registrar,
    desc: *const opdock_transport_desc,
) -> opdock_status {
    // SAFETY: the caller keeps the header's rules.
    unsafe { step(registrar, "transport_register", |registrar| registrar.add_transport(desc)) }
}

unsafe extern "C" fn log(level: i32, message: *const c_char) {
    guard(|| {
        // SAFETY: the caller keeps the header's rules.
        let message = unsafe { c_str(message, "message") }?;
        crate::runtime::log::log(level, &message.to_string_lossy());
        Ok(())
    });
}

/// Unlike `opdock_op_find`, this never waits for the library to load its adapters.
unsafe extern "C" fn op_find(name: *const c_char, out: *mut *const opdock_op) -> opdock_status {
    // SAFETY: the caller keeps the header's rules.
    guard(|| unsafe { give(out, || Ok(registry::read().op(text(name, "name")?)?.handle())) })
}

unsafe extern "C" fn dispatch(
    op: *const opdock_op,
    context: *const opdock_context,
    args: *const c_void,
) -> opdock_status {
    guard(|| {
        // SAFETY: the caller keeps the header's rules.
        let request = unsafe { Op::from_handle(op, "op").map(|op| Request::new(op, context, args.cast())) };
        request.and_then(call).map_err(|error| match error.status() {
            // Passed on, these would say that the kernel has written nothing, and its call would be run again.
            OPDOCK_UNSUPPORTED | OPDOCK_INVALID_ARGUMENT => Error::new(OPDOCK_STEP_REFUSED, error.message()),
            _ => error,
        })
    })
}

unsafe extern "C" fn scratch_allocate(
    context: *const opdock_context,
    bytes: u64,
    out: *mut *mut c_void,
) -> opdock_status {
    // SAFETY: the caller keeps the header's rules.
    unsafe { with_context(context, |context| give(out, || context.scratch_allocate(bytes))) }
}

unsafe extern "C" fn scratch_free(context: *const opdock_context, base: *mut c_void) -> opdock_status {
    // SAFETY: the caller keeps the header's rules.
    unsafe { with_context(context, |context| context.scratch_free(base)) }
}

unsafe extern "C" fn output_allocate(
    context: *const opdock_context,
    argument: i64,
    dtype: opdock_dtype,
    ndim: i32,
    shape: *const i64,
    strides: *mut i64,
    out: *mut opdock_tensor,
) -> opdock_status {
    // SAFETY: the caller keeps the header's rules, and `ndim` is checked before the shape is measured.
    unsafe {
        with_context(context, |context| {
            ensure!(ndim <= OPDOCK_MAX_DIMS, "expected 0 to {OPDOCK_MAX_DIMS} dimensions, got {ndim}");
            let sizes = items(shape, ndim.into(), "shape")?;
            let out = output(out, "out")?;
            ensure!(ndim == 0 || !strides.is_null(), "strides is NULL");
            let device = context.device.location;
            let (data, row_major) = (std::ptr::null_mut(), std::ptr::null());
            let wanted = opdock_tensor { data, device, ndim, dtype, shape, strides: row_major, byte_offset: 0 };
            Descriptor::read(&wanted)?.extent()?;
            let made = context.output_allocate(argument, dtype.into(), sizes)?;
            if ndim > 0 {
                opdock_sdk::row_major_strides(sizes, std::slice::from_raw_parts_mut(strides, sizes.len()));
            }
            out.write(opdock_tensor { shape, strides, ..*made.raw() });
            Ok(())
        })
    }
}

pub unsafe extern "C" fn memory_copy(
    context: *const opdock_context,
    to: *mut c_void,
    to_offset: u64,
    from: *const c_void,
    from_offset: u64,
    bytes: u64,
    direction: i32,
) -> opdock_status {
    let (to, from) = (Address::new(to, to_offset), Address::new(from, from_offset));
    // SAFETY: the caller keeps the header's rules.
    unsafe { with_context(context, |it| it.copy(Transfer { to, from, bytes, direction: direction.try_into()? })) }
}

pub unsafe extern "C" fn context_synchronize(context: *const opdock_context) -> opdock_status {
    // SAFETY: the caller keeps the header's rules.
    unsafe { with_context(context, |context| context.synchronize()) }
}

pub unsafe extern "C" fn group_rank(group: *const opdock_group, out: *mut i64) -> opdock_status {
    // SAFETY: the caller keeps the header's rules.
    guard(|| unsafe { give(out, || Ok(Group::from_handle(group, "group")?.rank as i64)) })
}

pub unsafe extern "C" fn group_size(group: *const opdock_group, out: *mut i64) -> opdock_status {
    // SAFETY: the caller keeps the header's rules.
    guard(|| unsafe { give(out, || Ok(Group::from_handle(group, "group")?.size as i64)) })
}

unsafe extern "C" fn program_create(
    instructions: *const opdock_instruction,
    count: i64,
    out: *mut *const opdock_program,
) -> opdock_status {
    // SAFETY: the caller keeps the header's rules.
    guard(|| unsafe { give(out, || program::create_from_raw(instructions, count, program::KERNELS_LIMIT)) })
}

unsafe extern "C" fn context_location(context: *const opdock_context, out: *mut opdock_location) -> opdock_status {
    // SAFETY: the caller keeps the header's rules.
    unsafe { with_context(context, |context| give(out, || Ok(context.device.location))) }
}

unsafe extern "C" fn program_source(program: *const opdock_program, out: *mut *const c_char) -> opdock_status {
    // SAFETY: the caller keeps the header's rules, and the handle is checked before it is used.
    guard(|| unsafe {
        ensure!(!program.is_null(), "program is NULL");
        program::check_handle(program).map_err(|error| error.context("program"))?;
        give(out, || Ok(program::source(Program::from_raw(&*program)).as_ptr()))
    })
}

extern "C" fn source_prelude() -> *const c_char {
    program::prelude().as_ptr()
}
