//! Runs a call on its own device: with the device's kernel, or else with a composite of other operators.

use super::call::ValidCall;
use super::kernel::invoke;
use super::prepare;
use super::reasons::record_decline;
use crate::ffi::abi::{OPDOCK_ROUTE_COMPOSITE, OPDOCK_ROUTE_FALLBACK, OPDOCK_ROUTE_NATIVE};
use crate::group::Group;
use crate::registry::Kernel;
use crate::runtime::scratch::name_limit;
use opdock_sdk::abi::OPDOCK_UNSUPPORTED;
use opdock_sdk::{Error, Result};
use std::sync::atomic::Ordering::Relaxed;

/// Which implementation runs a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i64)]
pub enum Route {
    Native = OPDOCK_ROUTE_NATIVE,
    Composite = OPDOCK_ROUTE_COMPOSITE,
    Fallback = OPDOCK_ROUTE_FALLBACK,
}

impl Route {
    pub fn name(self) -> &'static str {
        match self {
            Self::Native => "native",
            Self::Composite => "composite",
            Self::Fallback => "fallback",
        }
    }
}

/// What came of trying the device, unless the call failed.
pub enum Attempt {
    Ran(Route),
    /// Nothing was written, so the call may run elsewhere.
    NotRun(Reason),
}

/// Why the device did not run a call.
pub enum Reason {
    NoKernel,
    NoKernelWhenGroupWasMade,
    FallbackForced,
    KernelDeclined(Error),
    CompositeDeclined(Error),
}

impl Reason {
    pub fn describe(&self, call: ValidCall) -> String {
        let kind = &call.context.device.kind_name;
        match self {
            Self::NoKernel => format!("{kind} has no kernel for it"),
            Self::NoKernelWhenGroupWasMade => format!("{kind} had no kernel for it when the group was made"),
            Self::FallbackForced => "fallback is forced".into(),
            Self::KernelDeclined(error) => format!("the kernel of {kind} declined: {error}"),
            Self::CompositeDeclined(error) => {
                format!("{kind} has no kernel for it, and its composite declined: {error}")
            }
        }
    }
}

#[inline(always)]
pub fn attempt(call: ValidCall) -> Result<Attempt> {
    if let Some(group) = call.group() {
        return attempt_in_group(call, group);
    }
    let kind = call.context.device.kind;
    let Some(kernel) = call.op.native_kernel(kind) else {
        let has_kernel = call.op.kernel(kind).get().is_some();
        let reason = if has_kernel { Reason::FallbackForced } else { Reason::NoKernel };
        return call.out_of_line(|call| attempt_composite(call, reason));
    };
    match prepare_and_invoke(kernel, call) {
        Ok(()) => Ok(Attempt::Ran(Route::Native)),
        Err(error) => call.out_of_line(|call| attempt_after_failure(call, error)),
    }
}

#[inline(always)]
fn prepare_and_invoke(kernel: &Kernel, call: ValidCall) -> Result {
    match call.op.primitive {
        Some(primitive) => call.out_of_line(|call| prepare::run(primitive, kernel, call)),
        None => invoke(kernel, call),
    }
}

/// Goes on only if the device's kernel has declined. After any other failure, a retry could apply an update twice.
pub fn attempt_after_failure(call: ValidCall, error: Error) -> Result<Attempt> {
    if error.status() != OPDOCK_UNSUPPORTED {
        return Err(error);
    }
    call.op.counters(call.context.device.kind).declined.fetch_add(1, Relaxed);
    record_decline(call, &error);
    attempt_composite(call, Reason::KernelDeclined(error))
}

/// `reason` says why the device's kernel did not run the call.
fn attempt_composite(call: ValidCall, reason: Reason) -> Result<Attempt> {
    let Some(composite) = call.op.composite_for(call.context.device.kind) else { return Ok(Attempt::NotRun(reason)) };
    match invoke(composite, call) {
        Err(error) if error.status() == OPDOCK_UNSUPPORTED => {
            // What happened to the device's own kernel, if it has one, tells the user more.
            let has_no_kernel = matches!(reason, Reason::NoKernel);
            Ok(Attempt::NotRun(if has_no_kernel { Reason::CompositeDeclined(error) } else { reason }))
        }
        outcome => {
            call.op.counters(call.context.device.kind).composite.fetch_add(1, Relaxed);
            let explain = |error| if composite.needs_primitives { name_limit(error) } else { error };
            outcome.map(|()| Attempt::Ran(Route::Composite)).map_err(explain)
        }
    }
}

/// With a group nothing may decline: ranks that took different routes would wait for each other.
#[inline(always)]
fn attempt_in_group(call: ValidCall, group: &Group) -> Result<Attempt> {
    let kind = call.context.device.kind;
    if let Some(kernel) = group.kernels.kernel(call.op, kind) {
        return invoke(kernel, call).map(|()| Attempt::Ran(Route::Native));
    }
    let Some(composite) = call.op.composite_for(kind) else {
        return Ok(Attempt::NotRun(Reason::NoKernelWhenGroupWasMade));
    };
    call.op.counters(kind).composite.fetch_add(1, Relaxed);
    invoke(composite, call).map(|()| Attempt::Ran(Route::Composite))
}
