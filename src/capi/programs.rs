use crate::ffi::{give, guard};
use crate::program;
use opdock_sdk::abi::*;

/// Since 1.1. Makes the program for `map` or `map_reduce` that has these instructions, or says which of them is
/// wrong. Every input, output, scalar and counter up to the last must be used, each with one type, and each output is
/// stored once. Wherever a load stands, it reads what was there before any store.
///
/// The program is permanent, and equal instructions give the same one. Making it again costs a hash of them.
/// Once the programs of a process have 2^24 instructions in all, a new one gives `OPDOCK_OUT_OF_MEMORY`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opdock_program_create(
    instructions: *const opdock_instruction,
    count: i64,
    out: *mut *const opdock_program,
) -> opdock_status {
    // SAFETY: the caller keeps the header's rules.
    guard(|| unsafe { give(out, || program::create_from_raw(instructions, count, program::CALLERS_LIMIT)) })
}
