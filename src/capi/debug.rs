use super::boundary::{guard, text};
use crate::debug::{self, Mode};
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
/// Switch: write each call to the trace file. Variable: `OPDOCK_TRACE`.
pub const OPDOCK_DEBUG_TRACE: i32 = 4;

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
