//! The kernel for which a call is being prepared.

use crate::dispatch::call::ValidCall;
use crate::dispatch::kernel::{invoke, raw_call};
use crate::dispatch::reasons::log_decline;
use crate::registry::{Kernel, Primitive};
use crate::schema::Args;
use opdock_sdk::abi::{OPDOCK_OUT_OF_MEMORY, OPDOCK_UNSUPPORTED, opdock_call};
use opdock_sdk::ops::opdock_map_args;
use opdock_sdk::{Abilities, Call, Error, Operator, Result};
use std::cell::Cell;

pub struct Target<'a> {
    kernel: &'a Kernel,
    call: ValidCall<'a>,
    raw: opdock_call,
    /// Whether a part of the call has written to an output, so that the call can no longer be declined.
    has_written: Cell<bool>,
}

impl<'a> Target<'a> {
    pub fn new(kernel: &'a Kernel, call: ValidCall<'a>) -> Self {
        Self { kernel, call, raw: raw_call(kernel, call), has_written: Cell::new(false) }
    }

    /// For work that other operators do in the kernel's place.
    pub fn call(&self) -> &Call {
        // SAFETY: this is what the kernel would be given, and the call lasts as long as `self`.
        unsafe { Call::from_raw(&self.raw) }
    }

    pub fn invoke<O: Operator>(&self, args: &O::Args<'_>) -> Result {
        invoke(self.kernel, ValidCall { args: self.call.args.with_typed::<O>(args), ..self.call })
    }

    /// Runs one part of the call, which has these arguments. Once an output has been written, a part that is declined
    /// becomes a call of its own, and so goes to the host alone.
    pub fn run_part<O: Operator>(&self, args: &O::Args<'_>, run: impl FnOnce() -> Result) -> Result {
        match run() {
            Err(error) if is_decline(&error) && self.has_written.get() => self.call().dispatch::<O>(args),
            outcome => outcome,
        }
    }

    pub fn note_output_written(&self) {
        self.has_written.set(true);
    }

    /// Runs a simpler form of a call that the kernel has declined. Without the memory for that, it stays declined.
    pub fn retry(&self, declined: &Error, run_simpler: impl FnOnce() -> Result) -> Result {
        log_decline(self.call, declined);
        run_simpler().map_err(|error| {
            // Of the calls that write in parts and are retried, only a `map` can have overwritten an input by then.
            let are_inputs_intact = !self.has_written.get() || self.call.op.primitive != Some(Primitive::Map);
            if error.status() == OPDOCK_OUT_OF_MEMORY && are_inputs_intact {
                return Error::unsupported(format!("{declined}, and a simpler form ran out of memory: {error}"));
            }
            error
        })
    }

    pub fn abilities(&self) -> Abilities {
        self.kernel.abilities
    }

    /// The same device's kernel for `map`, or else the reason to decline.
    pub fn for_map<'b>(&'b self, args: &'b opdock_map_args) -> Result<Target<'b>> {
        let op = Primitive::Map.op();
        let Some(kernel) = op.native_kernel(self.call.context.device.kind) else {
            return Err(Error::unsupported("it needs a kernel for map to simplify the call"));
        };
        // SAFETY: these are the arguments of that operator.
        let args = unsafe { Args::from_ptr(&op.schema, std::ptr::from_ref(args).cast()) };
        Ok(Target::new(kernel, ValidCall { op, args, context: self.call.context }))
    }
}

pub fn is_decline(error: &Error) -> bool {
    error.status() == OPDOCK_UNSUPPORTED
}
