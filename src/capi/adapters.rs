use crate::ffi::abi::*;
use crate::ffi::{c_path, give, guard, nth, write_struct};
use crate::host::HOST;
use crate::loader;
use crate::registry::Registrar;
use crate::registry::{self, Adapter};
use opdock_sdk::abi::*;
use opdock_sdk::{Error, Result};
use std::ffi::{c_char, c_void};

fn index_of(adapter: &Adapter) -> i64 {
    registry::read().adapters.iter().take_while(|other| !std::ptr::eq(**other, adapter)).count() as i64
}

/// Loads the adapter at `path`, and gives its index in `out` unless that is NULL. Loading a file twice is harmless.
///
/// The first call that needs adapters also loads each `libopdock_*.so` in the `opdock-adapters` folder beside the
/// library, and before those the absolute files and folders that `OPDOCK_ADAPTER_PATH` lists, separated by colons.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opdock_adapter_load(path: *const c_char, out: *mut i64) -> opdock_status {
    // SAFETY: the caller keeps the header's rules.
    guard(|| unsafe {
        let path = c_path(path, "path")?;
        loader::initialize()?;
        give_index(loader::load(path)?, out)
    })
}

/// # Safety
/// `out` is NULL or writable.
unsafe fn give_index(adapter: &Adapter, out: *mut i64) -> Result {
    // SAFETY: `out` is writable.
    if out.is_null() { Ok(()) } else { unsafe { give(out, || Ok(index_of(adapter))) } }
}

/// Registers an adapter that is part of this program, and gives its index in `out` unless that is NULL.
/// `entry` does what `opdock_adapter_init` does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opdock_adapter_register(
    entry: Option<
        unsafe extern "C" fn(
            user: *mut c_void,
            host: *const opdock_host,
            registrar: *mut opdock_registrar,
        ) -> opdock_status,
    >,
    user: *mut c_void,
    out: *mut i64,
) -> opdock_status {
    // SAFETY: the caller keeps the header's rules.
    guard(|| unsafe {
        let entry = entry.ok_or_else(|| Error::invalid("entry is NULL"))?;
        loader::initialize()?;
        give_index(Registrar::run(&HOST, "".as_ref(), |registrar| entry(user, &HOST, registrar))?, out)
    })
}

/// Since 1.1. Loads every adapter in `opdock-adapters/on-demand`, for a program that lists all devices.
/// Finding their devices starts a driver, so each otherwise waits until `opdock_device_find` is asked for its kind.
#[unsafe(no_mangle)]
pub extern "C" fn opdock_adapter_load_on_demand() -> opdock_status {
    guard(|| loader::load_on_demand(|_| true))
}

/// The number of adapters, loaded and skipped. It only grows, and an index keeps its meaning.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opdock_adapter_count(out: *mut i64) -> opdock_status {
    // SAFETY: the caller keeps the header's rules.
    guard(|| unsafe { give(out, || Ok(loader::registry()?.adapters.len() as i64)) })
}

/// Describes the adapter at `index`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opdock_adapter_describe(index: i64, out: *mut opdock_adapter_info) -> opdock_status {
    guard(|| {
        let adapter = *nth(&loader::registry()?.adapters, index, "adapter")?;
        let info = opdock_adapter_info {
            struct_size: 0,
            name: adapter.name.as_ptr(),
            path: adapter.path.as_ptr(),
            note: adapter.note.as_ptr(),
            status: adapter.status,
            abi_minor: adapter.abi_minor,
        };
        // SAFETY: the caller keeps the header's rules.
        unsafe { write_struct(out, "out", info) }
    })
}
