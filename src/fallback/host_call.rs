//! Runs an operator's CPU kernel on behalf of another device.

use super::HostBuffer;
use crate::args::Args;
use crate::capi::boundary::{guard, items};
use crate::context::Context;
use crate::device::Kind;
use crate::dispatch::invoke;
use crate::op::Op;
use crate::schema::Access;
use crate::{lock, registry};
use opdock_sdk::abi::*;
use opdock_sdk::{Error, Result, Transfer, View, ensure};
use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Mutex;

/// A `new tensor` that the CPU kernel made.
pub struct NewOutput {
    pub argument: usize,
    /// Boxed, since the kernel is given its address.
    pub view: Box<View>,
    buffer: HostBuffer,
}

impl NewOutput {
    /// Asks the caller for the tensor that this one stands for.
    pub fn allocate_for(&self, context: &Context) -> Result<View> {
        context.output_allocate(self.argument as i64, self.view.dtype(), self.view.shape())
    }

    pub fn write_to(&self, context: &Context, target: &View) -> Result {
        let opdock_tensor { data: to, byte_offset: to_offset, device: location, .. } = *target.raw();
        let (from, bytes) = (self.buffer.base(), self.buffer.size() as u64);
        let transfer = Transfer { to, to_offset, from, from_offset: 0, bytes, direction: OPDOCK_COPY_TO_DEVICE };
        let (device, stream) = match location == context.device.location {
            true => (context.device, context.stream),
            false => (registry::cpu(), null_mut()),
        };
        // SAFETY: the target has this tensor's shape and dtype, and the buffer outlives the wait.
        unsafe { device.copy(transfer, stream) }.and(device.synchronize(stream))
    }
}

struct HostCall<'a> {
    op: &'a Op,
    caller: &'a opdock_context,
    outputs: Mutex<Vec<NewOutput>>,
}

/// Runs the CPU kernel on `args`, whose tensors are on the host, with the threads of the caller's `context`.
pub fn run_on_host(op: &Op, context: &Context, args: Args) -> Result<Vec<NewOutput>> {
    let kernel = op.kernel(Kind::CPU).get().ok_or_else(|| Error::unsupported("there is no cpu kernel"))?;
    let call = HostCall { op, caller: context.raw, outputs: Mutex::default() };
    let raw = opdock_context {
        user: (&raw const call).cast_mut().cast(),
        output_allocate: Some(output_allocate),
        parallel_for: context.raw.parallel_for.and(Some(parallel_for)),
        threads: context.raw.threads,
        ..Context::plain(registry::cpu())
    };
    invoke(op, kernel, &Context { raw: &raw, device: registry::cpu(), stream: null_mut() }, args)?;
    Ok(std::mem::take(&mut lock(&call.outputs)))
}

unsafe extern "C" fn parallel_for(
    user: *mut c_void,
    count: i64,
    task: opdock_task_fn,
    data: *mut c_void,
) -> opdock_status {
    // SAFETY: `user` is the `HostCall`, and this forwards to the caller's callback with the caller's own `user`.
    unsafe {
        let caller = (*user.cast::<HostCall>()).caller;
        caller.parallel_for.map_or(OPDOCK_INTERNAL, |parallel_for| parallel_for(caller.user, count, task, data))
    }
}

unsafe extern "C" fn output_allocate(
    user: *mut c_void,
    argument: i64,
    dtype: opdock_dtype,
    ndim: i32,
    shape: *const i64,
    out: *mut *const opdock_tensor,
) -> opdock_status {
    // SAFETY: `user` is the `HostCall`, and the host's `output_allocate` has checked the shape and supplies `out`.
    guard(|| unsafe {
        let (call, shape) = (&*user.cast::<HostCall>(), items(shape, ndim.into(), "shape")?);
        let is_new = call.op.schema.arguments.get(argument as usize).is_some_and(|it| it.access == Access::New);
        ensure!(is_new, "argument {argument} is not a new tensor");
        let buffer = HostBuffer::new(shape.iter().product::<i64>() as usize * dtype.size())?;
        let view = Box::new(View::new(registry::cpu().location, buffer.base(), 0, dtype, shape, None));
        let mut outputs = lock(&call.outputs);
        outputs.push(NewOutput { argument: argument as usize, view, buffer });
        *out = outputs[outputs.len() - 1].view.raw();
        Ok(())
    })
}
