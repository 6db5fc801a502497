//! A program that the library has validated.

use super::instruction::{Instruction, Opcodes};
use crate::abi::*;
use crate::tensor::slice;
use std::fmt;

/// A valid and permanent program. Its loads come first and its stores last, each in the order of their slots.
#[repr(transparent)]
pub struct Program(opdock_program);

// SAFETY: a program never changes.
unsafe impl Sync for Program {}

impl Program {
    /// # Safety
    /// The library made `raw`.
    #[inline]
    pub unsafe fn from_raw(raw: &opdock_program) -> &Self {
        // SAFETY: `Program` is a transparent wrapper.
        unsafe { &*std::ptr::from_ref(raw).cast() }
    }

    #[inline]
    pub fn raw(&self) -> &opdock_program {
        &self.0
    }

    /// A number to cache by. It counts from 0 in this process.
    #[inline]
    pub fn id(&self) -> usize {
        self.0.id as usize
    }

    #[inline]
    pub fn raw_instructions(&self) -> &[opdock_instruction] {
        // SAFETY: a program has `count` instructions.
        unsafe { slice(self.0.instructions, self.0.count as usize) }
    }

    pub fn instructions(&self) -> impl ExactSizeIterator<Item = Instruction> + DoubleEndedIterator + Clone {
        let decode = |raw| Instruction::decode(raw).expect("a kernel is given only the instructions that it declared");
        self.raw_instructions().iter().map(decode)
    }

    /// Its load instructions, one for each input.
    #[inline]
    pub fn loads(&self) -> &[opdock_instruction] {
        &self.raw_instructions()[..self.0.inputs as usize]
    }

    /// Its store instructions, one for each output.
    #[inline]
    pub fn stores(&self) -> &[opdock_instruction] {
        &self.raw_instructions()[(self.0.count - self.0.outputs) as usize..]
    }

    #[inline]
    pub fn opcodes(&self) -> Opcodes {
        Opcodes(self.0.opcodes)
    }

    #[inline]
    pub fn uses_f64(&self) -> bool {
        self.0.flags & OPDOCK_PROGRAM_USES_F64 != 0
    }
}

/// Such as `%0 load.f32 [0]; %1 exp.f32 %0; %2 store.f16 [0] %1`.
impl fmt::Display for Program {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.instructions().enumerate().try_for_each(|(position, instruction)| {
            write!(formatter, "{}%{position} {instruction}", if position == 0 { "" } else { "; " })
        })
    }
}
