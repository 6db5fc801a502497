//! The C call into a kernel, a composite or a validator.

use super::call::ValidCall;
use crate::ffi::{Handle, callback_result};
use crate::registry::Kernel;
use crate::schema::ArgsBuffer;
use opdock_sdk::abi::opdock_call;
use opdock_sdk::{Error, Result};
use std::ffi::c_void;

/// Runs the validator of every definition of the operator, since each one's kernels may rely on theirs.
#[inline(always)]
pub fn run_validators(call: ValidCall) -> Result {
    let mut next = call.op.validator.get();
    while let Some(validator) = next {
        // A validator reads only the arguments that it knows, so a longer call suits it as it is.
        if validator.args_size <= call.op.args_size {
            invoke_unchanged(validator, call)?;
        } else {
            call.out_of_line(|call| invoke_resized(validator, call))?;
        }
        next = validator.next;
    }
    Ok(())
}

/// Calls a kernel, which may know more or fewer arguments than the call has.
#[inline(always)]
pub fn invoke(kernel: &Kernel, call: ValidCall) -> Result {
    if kernel.args_size == call.op.args_size {
        invoke_unchanged(kernel, call)
    } else {
        call.out_of_line(|call| invoke_resized(kernel, call))
    }
}

/// Calls a kernel that knows no more arguments than the call has.
#[inline(always)]
pub fn invoke_unchanged(kernel: &Kernel, call: ValidCall) -> Result {
    debug_assert!(kernel.args_size <= call.op.args_size);
    invoke_with(kernel, call, call.args.as_ptr())
}

/// Declines, on the kernel's behalf, a call that sets an argument which the kernel does not know.
#[cold]
fn invoke_resized(kernel: &Kernel, call: ValidCall) -> Result {
    let slots = call.args.slots();
    let known = (kernel.args_size as usize / 8 - 1).min(slots.len());
    if let Some(index) = (known..slots.len()).find(|&index| slots[index] != 0) {
        return Err(Error::unsupported(format!("it predates argument '{}'", call.op.schema.arguments[index].name)));
    }
    let resized = ArgsBuffer::new(&slots[..known], kernel.args_size);
    invoke_with(kernel, call, resized.words().as_ptr().cast())
}

#[inline(always)]
pub fn raw_call(kernel: &Kernel, call: ValidCall) -> opdock_call {
    opdock_call {
        struct_size: size_of::<opdock_call>() as u64,
        host: kernel.host,
        op: call.op.handle(),
        context: call.context.raw,
        device_user: call.context.device.user.get(),
        stream: call.context.stream,
    }
}

#[inline(always)]
fn invoke_with(kernel: &Kernel, call: ValidCall, args: *const c_void) -> Result {
    // SAFETY: the arguments are valid, and at least as many as the kernel knows.
    callback_result(unsafe { (kernel.run)(kernel.user.get(), &raw_call(kernel, call), args) })
}
