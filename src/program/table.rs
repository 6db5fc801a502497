//! Every program of the process. Programs are never freed, so a kernel may keep a pointer to one.

use super::canonical::canonical;
use super::validate::{Bank, check_length, validate};
use crate::ffi::items;
use opdock_sdk::abi::*;
use opdock_sdk::fork::Mutex;
use opdock_sdk::program::{Element, Instruction, Opcodes, Program};
use opdock_sdk::{Error, Result, ensure};
use std::collections::HashMap;
use std::sync::LazyLock;

/// A caller that makes a program for each value of a scalar is stopped before it has used up memory.
pub const CALLERS_LIMIT: usize = 1 << 24;
/// Higher, so that composites and rewrites go on working after that.
pub const KERNELS_LIMIT: usize = 2 * CALLERS_LIMIT;

#[derive(Default)]
struct Table {
    /// By the bytes of each spelling that has been seen, and of the canonical one.
    by_bytes: HashMap<Box<[u8]>, &'static Program>,
    count: u64,
    instructions_kept: usize,
}

static TABLE: LazyLock<Mutex<Table>> = LazyLock::new(|| Mutex::new(Table::default()));

fn bytes(instructions: &[opdock_instruction]) -> &[u8] {
    const { assert!(size_of::<opdock_instruction>() == 40, "the fields leave no padding") };
    // SAFETY: an instruction is plain numbers without padding.
    unsafe { std::slice::from_raw_parts(instructions.as_ptr().cast(), size_of_val(instructions)) }
}

/// The program with these instructions. Asking again for one costs only a hash of them.
pub fn create(raw: &[opdock_instruction]) -> Result<&'static Program> {
    create_within(raw, KERNELS_LIMIT)
}

/// Refuses a new program if all programs would then have more than `limit` instructions.
pub fn create_within(raw: &[opdock_instruction], limit: usize) -> Result<&'static Program> {
    check_length(raw.len() as i64)?;
    let mut table = TABLE.lock();
    if let Some(program) = table.by_bytes.get(bytes(raw)) {
        return Ok(program);
    }
    let instructions = canonical(&validate(raw)?);
    if table.instructions_kept + raw.len() > limit {
        let message = format!(
            "the programs of a process have at most {limit} instructions in all; \
             pass values that vary as scalars, not as constants"
        );
        return Err(Error::new(OPDOCK_OUT_OF_MEMORY, message));
    }
    table.instructions_kept += raw.len();
    let canonical_raw = Vec::from_iter(instructions.iter().map(Instruction::raw));
    let Table { by_bytes, count, .. } = &mut *table;
    let program = *by_bytes.entry(bytes(&canonical_raw).into()).or_insert_with(|| {
        *count += 1;
        keep(*count - 1, &instructions, canonical_raw.leak())
    });
    by_bytes.insert(bytes(raw).into(), program);
    Ok(program)
}

/// As `create_within`, for C.
///
/// # Safety
/// `instructions` is NULL or points to `count` of them.
pub unsafe fn create_from_raw(
    instructions: *const opdock_instruction,
    count: i64,
    limit: usize,
) -> Result<*const opdock_program> {
    check_length(count)?;
    // SAFETY: `items` has the same contract.
    Ok(create_within(unsafe { items(instructions, count, "instructions") }?, limit)?.raw())
}

fn keep(id: u64, instructions: &[Instruction], raw: &'static [opdock_instruction]) -> &'static Program {
    let slots = |bank| instructions.iter().filter(|instruction| Bank::of(instruction) == Some(bank)).count() as i64;
    let uses_f64 = instructions.iter().any(|instruction| instruction.element == Element::F64);
    let program = Box::leak(Box::new(opdock_program {
        struct_size: size_of::<opdock_program>() as u64,
        id,
        instructions: raw.as_ptr(),
        count: raw.len() as i64,
        inputs: slots(Bank::Inputs),
        outputs: slots(Bank::Outputs),
        integers: slots(Bank::Integers),
        reals: slots(Bank::Reals),
        counters: slots(Bank::Counters),
        opcodes: instructions.iter().fold(Opcodes::default(), |set, instruction| set.with(instruction.opcode)).0,
        flags: if uses_f64 { OPDOCK_PROGRAM_USES_F64 } else { 0 },
        reserved: std::ptr::null(),
    }));
    // Its own address, which a copy or a struct that the caller filled in would not have.
    program.reserved = (&raw const *program).cast();
    // SAFETY: the instructions are valid, canonical and permanent.
    unsafe { Program::from_raw(program) }
}

/// Refuses a struct that `create` did not make.
///
/// # Safety
/// `program` points to a struct that starts with its size.
pub unsafe fn check_handle(program: *const opdock_program) -> Result {
    // SAFETY: `reserved` is read only if the size covers it.
    let is_ours = program.is_aligned()
        && unsafe {
            (*program).struct_size == size_of::<opdock_program>() as u64 && (*program).reserved == program.cast()
        };
    ensure!(is_ours, "it did not come from opdock_program_create");
    Ok(())
}
