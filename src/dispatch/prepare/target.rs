//! The kernel for which a call is being prepared.

use crate::dispatch::call::ValidCall;
use crate::dispatch::kernel::{invoke, raw_call};
use crate::registry::Kernel;
use opdock_sdk::abi::opdock_call;
use opdock_sdk::program::{Opcode, Program};
use opdock_sdk::{Call, Error, Operator, Result};

pub struct Target<'a> {
    kernel: &'a Kernel,
    call: ValidCall<'a>,
    raw: opdock_call,
}

impl<'a> Target<'a> {
    pub fn new(kernel: &'a Kernel, call: ValidCall<'a>) -> Self {
        Self { kernel, call, raw: raw_call(kernel, call) }
    }

    /// For work that other operators do in the kernel's place.
    pub fn call(&self) -> &Call {
        // SAFETY: this is what the kernel would be given, and the call lasts as long as `self`.
        unsafe { Call::from_raw(&self.raw) }
    }

    pub fn invoke<O: Operator>(&self, args: &O::Args<'_>) -> Result {
        invoke(self.kernel, ValidCall { args: self.call.args.with_typed::<O>(args), ..self.call })
    }

    /// `program` in the instructions that the kernel has, or else the reason to decline.
    pub fn adapt<'p>(&self, program: &'p Program) -> Result<&'p Program> {
        let opcodes = self.kernel.abilities.opcodes;
        if opcodes.has_all(program.opcodes()) {
            return Ok(program);
        }
        let lacks = |opcode: &&Opcode| program.opcodes().has(**opcode) && !opcodes.has(**opcode);
        let names = Vec::from_iter(Opcode::ALL.iter().filter(lacks).map(|opcode| opcode.name()));
        Err(Error::unsupported(format!("it lacks the instructions {}", names.join(", "))))
    }
}
