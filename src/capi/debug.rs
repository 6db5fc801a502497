use super::boundary::{Handle, c_path, guard, text, write_struct};
use crate::debug::{self, Mode};
use crate::device::Device;
use crate::loader;
use opdock_sdk::Error;
use opdock_sdk::abi::*;
use std::ffi::c_char;

/// Switch: skip the device's own kernels. Variable: `OPDOCK_FORCE_FALLBACK`.
pub const OPDOCK_DEBUG_FORCE_FALLBACK: i32 = 1;
/// Switch: fail with `OPDOCK_UNSUPPORTED` instead of running on the host. Variable: `OPDOCK_FORBID_FALLBACK`.
pub const OPDOCK_DEBUG_FORBID_FALLBACK: i32 = 2;
/// Switch: run each call of a device's kernel on the host too, and log the worst element of a result that differs.
/// Variable: `OPDOCK_COMPARE`.
pub const OPDOCK_DEBUG_COMPARE: i32 = 3;
/// Switch: write each call to a trace that Perfetto opens. Variable: `OPDOCK_TRACE`.
pub const OPDOCK_DEBUG_TRACE: i32 = 4;
/// Switch: compare, and save an operator's first three calls that differ. Variable: `OPDOCK_CAPTURE`.
pub const OPDOCK_DEBUG_CAPTURE: i32 = 5;

/// What a replay ran.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct opdock_replay_info {
    pub struct_size: u64,
    pub op: *const opdock_op,
    pub device: *const opdock_device,
    /// The `OPDOCK_ROUTE_*` that the call took.
    pub route: i64,
}

/// Turns an `OPDOCK_DEBUG_*` switch on for the operators that `patterns` match, and off for all others.
/// Patterns are separated by commas and may hold `*` and `?`. One that starts with `-` excludes, and the last match
/// wins: `batch_norm_*,-batch_norm_stats`. Operators defined later are matched too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opdock_debug_set(which: i32, patterns: *const c_char) -> opdock_status {
    guard(|| {
        let mode = Mode::ALL.into_iter().find(|&mode| mode as i32 == which);
        let mode = mode.ok_or_else(|| Error::invalid(format!("unknown debug switch {which}")))?;
        // SAFETY: the caller keeps the header's rules.
        let patterns = unsafe { text(patterns, "patterns") }?;
        loader::initialize()?;
        debug::set_patterns(mode, patterns);
        Ok(())
    })
}

/// Sets the folder for traces and captures, and creates it. The default is `OPDOCK_DEBUG_FOLDER`, or else the
/// working directory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opdock_debug_folder_set(folder: *const c_char) -> opdock_status {
    // SAFETY: the caller keeps the header's rules.
    guard(|| loader::initialize().and_then(|()| debug::set_folder(unsafe { c_path(folder, "folder") }?)))
}

/// Sets the relative tolerance of comparisons and replays for every float dtype; 0 gives each its own again.
/// Variable: `OPDOCK_COMPARE_TOLERANCE`.
#[unsafe(no_mangle)]
pub extern "C" fn opdock_debug_tolerance_set(tolerance: f64) -> opdock_status {
    guard(|| loader::initialize().and_then(|()| debug::set_tolerance(tolerance)))
}

/// Runs the call captured in the file at `path` on `device`, or with NULL on the device it was captured on.
/// Returns `OPDOCK_MISMATCH`, with the worst elements in its message, if the results differ from those that the host
/// gave. With that status or `OPDOCK_OK`, it fills in `out` unless that is NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opdock_debug_replay(
    path: *const c_char,
    device: *const opdock_device,
    out: *mut opdock_replay_info,
) -> opdock_status {
    // SAFETY: the caller keeps the header's rules.
    guard(|| unsafe {
        let path = c_path(path, "path")?;
        let device = (!device.is_null()).then(|| Device::from_handle(device, "device")).transpose()?;
        let replay = debug::replay(path, device).map_err(|error| error.context(path.display()))?;
        if !out.is_null() {
            let (op, device) = (replay.op.handle(), replay.device.handle());
            write_struct(out, "out", opdock_replay_info { struct_size: 0, op, device, route: replay.route as i64 })?;
        }
        replay.difference.map_or(Ok(()), |difference| Err(Error::new(OPDOCK_MISMATCH, difference)))
    })
}
