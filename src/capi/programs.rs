use crate::host;
use opdock_sdk::abi::*;

/// Since 1.1. Makes the program for `map` or `map_reduce` that has these instructions, or says which of them is
/// wrong. Every input, output, scalar and counter up to the last must be used, each with one type, and each output is
/// stored once. All loads happen before any store.
///
/// The program is permanent, and equal instructions give the same one. Making it again costs a hash of them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opdock_program_create(
    instructions: *const opdock_instruction,
    count: i64,
    out: *mut *const opdock_program,
) -> opdock_status {
    // SAFETY: the caller keeps the header's rules.
    unsafe { host::program_create(instructions, count, out) }
}
