//! Safe wrappers over the C API, for every subcommand. The tool's `unsafe` calls to the library live here.

mod adapter;
mod context;
mod device;
mod dispatch;
mod group;
mod memory;
mod op;
mod replay;
mod tally;

pub use adapter::Adapter;
pub use context::{Context, Event};
pub use device::{Device, Identity};
pub use dispatch::Value;
pub use group::{Group, Place};
pub use memory::{Buffer, Layout, Tensor};
pub use op::{Argument, Op, Route, debug_set};
pub use opdock_sdk::{DType, Error};
pub use replay::Replay;
pub use tally::{Taken, Tally};

use opdock::capi::{opdock_last_error, opdock_logger, opdock_logger_set, opdock_status_name};
use opdock_sdk::abi::{OPDOCK_LOG_ERROR, OPDOCK_OK, opdock_status};
use std::ffi::{CStr, c_char, c_void};
use std::mem::MaybeUninit;

pub type Result<T = (), E = Error> = std::result::Result<T, E>;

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

/// JSON has null where the library has empty text.
pub fn unless_empty(text: String) -> Option<String> {
    (!text.is_empty()).then_some(text)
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

/// For a subcommand whose own report says what the warnings would. `OPDOCK_LOG` brings them back.
pub fn silence_warnings() -> Result {
    unsafe extern "C" fn write(_user: *mut c_void, _level: i32, message: *const c_char) {
        // SAFETY: a log line is C text.
        crate::output::say(format_args!("{}", unsafe { text(message) }));
    }
    let (struct_size, level) = (size_of::<opdock_logger>() as u64, OPDOCK_LOG_ERROR.into());
    let logger = opdock_logger { struct_size, user: std::ptr::null_mut(), release: None, write: Some(write), level };
    // SAFETY: the table is whole.
    if std::env::var_os("OPDOCK_LOG").is_some() { Ok(()) } else { check(unsafe { opdock_logger_set(&logger) }) }
}
