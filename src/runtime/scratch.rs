//! How much scratch memory a layer's composite, or a split program, may hold at once.

use super::context::Context;
use super::environment::{unquoted, variable};
use opdock_sdk::abi::OPDOCK_OUT_OF_MEMORY;
use opdock_sdk::{Call, Error, Result};
use std::sync::LazyLock;

const VARIABLE: &str = "OPDOCK_SCRATCH_BYTES";

/// Small enough for a processor's last cache, and large enough that launches cost little beside their work.
const DEFAULT_BYTES: u64 = 16 << 20;

/// A small device's default is its memory divided by this.
const SHARES_OF_MEMORY: u64 = 16;

static SETTING: LazyLock<Option<String>> = LazyLock::new(|| variable(VARIABLE));

/// In bytes. It decides the order of some sums, so it never depends on how much memory is free.
pub fn limit(call: &Call) -> Result<i64> {
    let Some(text) = &*SETTING else {
        let share = Context::of(call).device.total_bytes().map_or(u64::MAX, |total| total / SHARES_OF_MEMORY);
        return Ok(DEFAULT_BYTES.min(share) as i64);
    };
    match unquoted(text).parse() {
        Ok(bytes @ 1..) => Ok(bytes),
        _ => Err(Error::invalid(format!("{VARIABLE}: expected a number of bytes above 0, got {text:?}"))),
    }
}

/// Adds the variable's name to an error that is a want of memory.
pub fn name_limit(error: Error) -> Error {
    if error.status() != OPDOCK_OUT_OF_MEMORY || error.message().contains(VARIABLE) {
        return error;
    }
    Error::new(error.status(), format!("{error}; {VARIABLE} bounds the scratch memory of layers and split programs"))
}
