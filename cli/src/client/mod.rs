//! Safe wrappers over the C API, for every subcommand. The tool's `unsafe` calls to the library live here.

mod adapter;
mod context;
mod device;
mod dispatch;
mod memory;
mod op;
mod table;

pub use adapter::Adapter;
pub use context::{Context, Event};
pub use device::Device;
pub use dispatch::{Call, Value};
pub use memory::{Buffer, Layout, Tensor};
pub use op::{Argument, Op, Route, debug_set};
pub use opdock_sdk::{DType, Error, Result};
pub use table::Table;

use opdock::capi::{opdock_last_error, opdock_status_name};
use opdock_sdk::abi::{OPDOCK_OK, opdock_status};
use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;

/// The result of a call to the library.
pub fn check(status: opdock_status) -> Result {
    // SAFETY: the last error is always C text.
    if status == OPDOCK_OK { Ok(()) } else { Err(Error::new(status, unsafe { text(opdock_last_error()) })) }
}

/// Such as `OPDOCK_TIMEOUT`.
pub fn status_name(status: opdock_status) -> String {
    // SAFETY: every status has a name.
    unsafe { text(opdock_status_name(status)) }
}

/// # Safety
/// `pointer` is C text.
unsafe fn text(pointer: *const c_char) -> String {
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into_owned()
}

/// The value that `call` writes through its pointer.
///
/// # Safety
/// If `call` succeeds, it has written a whole `T`.
unsafe fn output<T>(call: impl FnOnce(*mut T) -> opdock_status) -> Result<T> {
    let mut out = MaybeUninit::zeroed();
    check(call(out.as_mut_ptr()))?;
    // SAFETY: the caller's promise.
    Ok(unsafe { out.assume_init() })
}

/// # Safety
/// As for `output`, and `T` starts with `struct_size`.
unsafe fn described<T>(call: impl FnOnce(*mut T) -> opdock_status) -> Result<T> {
    // SAFETY: the caller's promise.
    unsafe {
        output(|out: *mut T| {
            out.cast::<u64>().write(size_of::<T>() as u64);
            call(out)
        })
    }
}
