//! Why a device's kernel declines calls, for the log and for `opdock_route_info`.

use super::call::ValidCall;
use crate::ffi::c_text;
use crate::program::missing;
use crate::registry::{Kernel, Op};
use crate::runtime::Kind;
use crate::runtime::log::log;
use opdock_sdk::Error;
use opdock_sdk::abi::OPDOCK_LOG_DEBUG;
use opdock_sdk::fork::Mutex;
use opdock_sdk::program::Opcodes;
use std::collections::BTreeMap;
use std::ffi::CStr;

/// For one kernel. Texts are permanent, and a reason that names a size may never repeat.
const MOST_TEXTS: usize = 64;

#[derive(Default)]
struct Reasons {
    /// For each reason, the route's text.
    texts: BTreeMap<String, &'static CStr>,
    latest: Option<&'static CStr>,
}

/// By operator and kind of device.
static REASONS: Mutex<BTreeMap<(&str, usize), Reasons>> = Mutex::new(BTreeMap::new());

fn with_reasons<T>(op: &'static Op, kind: Kind, body: impl FnOnce(&mut Reasons) -> T) -> T {
    body(REASONS.lock().entry((op.name(), kind.index())).or_default())
}

impl Reasons {
    /// Gives whether the reason is new, and there was room for it.
    fn add(&mut self, reason: &str, text: impl FnOnce() -> String) -> bool {
        if self.texts.contains_key(reason) || self.texts.len() >= MOST_TEXTS {
            return false;
        }
        self.texts.insert(reason.into(), Box::leak(c_text(&text()).into_boxed_c_str()));
        true
    }
}

/// Logs a reason, the first time that the kernel gives it.
pub fn log_decline(call: ValidCall, error: &Error) {
    let ValidCall { op, context, .. } = call;
    let text = || format!("the device has a kernel, which declined: {error}");
    if with_reasons(op, context.device.kind, |reasons| reasons.add(error.message(), text)) {
        log(OPDOCK_LOG_DEBUG, &format!("{}: the kernel of {} declined: {error}", op.name(), context.device.kind_name));
    }
}

/// As `log_decline`, for a call that now takes another route.
pub fn record_decline(call: ValidCall, error: &Error) {
    log_decline(call, error);
    with_reasons(call.op, call.context.device.kind, |reasons| {
        let unrecorded = c"the device has a kernel, which declined for more reasons than are kept";
        reasons.latest = Some(reasons.texts.get(error.message()).copied().unwrap_or(unrecorded));
    });
}

/// The reason for a route that starts with the device's own kernel, and what is known of that kernel's limits.
pub fn describe_kernel(op: &'static Op, kind: Kind, kernel: &Kernel) -> &'static CStr {
    let known = with_reasons(op, kind, |reasons| {
        if reasons.latest.is_some() {
            return reasons.latest;
        }
        let names = missing(Opcodes::BASIC, kernel.abilities.opcodes)?;
        reasons.add(&names, || format!("the device has a kernel, which lacks the basic instructions {names}"));
        reasons.texts.get(&names).copied()
    });
    known.unwrap_or(c"the device has a kernel for it")
}
