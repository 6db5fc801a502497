//! The order of routes: the device's kernel, then a composite, then the host.

use super::call::ValidCall;
use super::fallback;
use super::kernel::invoke_unchanged;
use super::on_device::{self, Attempt, Route};
use super::reasons::describe_kernel;
use crate::registry::{Kernel, Op, Switch};
use crate::runtime::Kind;
use opdock_sdk::{Error, Result};
use std::ffi::CStr;

/// Runs a call by the first route that takes it.
#[inline(always)]
pub fn run(call: ValidCall) -> Result<Route> {
    or_on_host(call, on_device::attempt(call)?)
}

#[inline(always)]
fn or_on_host(call: ValidCall, attempt: Attempt) -> Result<Route> {
    match attempt {
        Attempt::Ran(route) => Ok(route),
        Attempt::NotRun(reason) => call.out_of_line(|call| fallback::run(call, &reason)).map(|()| Route::Fallback),
    }
}

/// The device's kernel, if the fast path may call it: there is no group, no switch, and no argument that it lacks.
#[inline(always)]
pub fn direct_kernel(call: ValidCall) -> Option<&'static Kernel> {
    let op = call.op;
    let kernel = op.kernel(call.context.device.kind).get()?;
    (op.switches.allows_direct_call() && kernel.args_size == op.direct_args_size).then_some(kernel)
}

/// The fast path of [`run`], for the kernel that [`direct_kernel`] gave.
#[inline(always)]
pub fn run_direct(kernel: &Kernel, call: ValidCall) -> Result {
    match invoke_unchanged(kernel, call) {
        Ok(()) => Ok(()),
        Err(error) => call.out_of_line(|call| run_after_failure(call, error)),
    }
}

#[cold]
fn run_after_failure(call: ValidCall, error: Error) -> Result {
    or_on_host(call, on_device::attempt_after_failure(call, error)?).map(drop)
}

/// The route that a call tries first and the code that it runs, if there is any, and why.
pub fn first_choice(op: &'static Op, kind: Kind) -> (Option<(Route, &'static Kernel)>, &'static CStr) {
    if let Some(kernel) = op.native_kernel(kind) {
        return (Some((Route::Native, kernel)), describe_kernel(op, kind, kernel));
    }
    let reason = match op.kernel(kind).get() {
        Some(_) => c"fallback is forced",
        None => c"the device has no kernel for it",
    };
    if let Some(composite) = op.composite_for(kind) {
        return (Some((Route::Composite, composite)), reason);
    }
    match op.kernel(Kind::CPU).get() {
        None => (None, c"neither the device nor the host has a kernel for it"),
        Some(_) if op.switches.has(Switch::ForbidFallback) => (None, c"fallback is forbidden"),
        Some(kernel) => (Some((Route::Fallback, kernel)), reason),
    }
}
