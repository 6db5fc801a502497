//! The kernel for which a call is being prepared.

use crate::dispatch::call::ValidCall;
use crate::dispatch::kernel::{invoke, raw_call};
use crate::registry::{Kernel, Primitive};
use crate::schema::Args;
use opdock_sdk::abi::opdock_call;
use opdock_sdk::ops::opdock_map_args;
use opdock_sdk::{Abilities, Call, Error, Operator, Result};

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

    pub fn abilities(&self) -> Abilities {
        self.kernel.abilities
    }

    /// The same device's kernel for `map`, or else the reason to decline.
    pub fn for_map<'b>(&'b self, args: &'b opdock_map_args) -> Result<Target<'b>> {
        let op = Primitive::Map.op();
        let Some(kernel) = op.native_kernel(self.call.context.device.kind) else {
            return Err(Error::unsupported("it needs a kernel for map to split the program"));
        };
        // SAFETY: these are the arguments of that operator.
        let args = unsafe { Args::from_ptr(&op.schema, std::ptr::from_ref(args).cast()) };
        Ok(Target::new(kernel, ValidCall { op, args, context: self.call.context }))
    }
}
