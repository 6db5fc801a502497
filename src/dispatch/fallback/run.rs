//! Decides whether a call may fall back to the host, and counts those that do.

use super::host_call::run_on_host;
use super::host_copy::{Contents, HostCopy};
use crate::dispatch::call::ValidCall;
use crate::dispatch::on_device::Reason;
use crate::registry::Switch;
use crate::runtime::Kind;
use crate::runtime::log::log;
use opdock_sdk::abi::*;
use opdock_sdk::{Error, Result};
use std::ffi::CStr;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

/// An operator's name, and a way to run it on the host that copies less than all of its tensors.
pub type Fallback = (&'static CStr, fn(ValidCall) -> Result);

static OWN_FALLBACKS: OnceLock<&[Fallback]> = OnceLock::new();

/// Called once, when the library starts.
pub fn set_own_fallbacks(fallbacks: &'static [Fallback]) {
    OWN_FALLBACKS.get_or_init(|| fallbacks);
}

pub fn run(call: ValidCall, reason: &Reason) -> Result {
    let ValidCall { op, context, .. } = call;
    let refusal = |ending: &str| Err(Error::unsupported(reason.describe(call) + ending));
    if context.device.is_cpu() {
        return refusal("");
    }
    if op.kernel(Kind::CPU).get().is_none() {
        return refusal(", and there is no cpu kernel to fall back to");
    }
    if op.switches.has(Switch::ForbidFallback) {
        return refusal(", and fallback to the host is forbidden");
    }
    let counters = op.counters(context.device.kind);
    if !counters.warned.swap(true, Relaxed) {
        log(OPDOCK_LOG_WARNING, &format!("{} falls back to the host: {}", op.name(), reason.describe(call)));
    }
    // The device's earlier work is not this operator's cost.
    context.synchronize()?;
    let start = Instant::now();
    let own = OWN_FALLBACKS.get().and_then(|all| all.iter().find(|(name, _)| **name == *op.c_name));
    let outcome = match own {
        Some((_, fallback)) => fallback(call),
        None => copy_and_run(call),
    };
    counters.count_fallback(start);
    outcome
}

/// The fallback that suits any operator.
fn copy_and_run(call: ValidCall) -> Result {
    let copy = HostCopy::read(call, Contents::Inputs)?;
    let outputs = match run_on_host(call, copy.args()) {
        Ok(outputs) => outputs,
        // `gather` and `scatter` report a bad index only after they have done the rest.
        Err(error) if error.status() == OPDOCK_OUT_OF_RANGE && call.op.primitive.is_some() => {
            copy.write_back()?;
            return Err(error);
        }
        Err(error) => return Err(error),
    };
    // New tensors go first: if the caller cannot allocate one, the other arguments are still as they were.
    outputs.deliver(call)?;
    copy.write_back()
}
