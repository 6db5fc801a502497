//! Sets the switches, and warns of one that does nothing, since its silence would read as a pass.

use super::{difference, files, trace};
use crate::registry::{self, Switch};
use crate::runtime::environment::{secure_variable, unquoted};
use crate::runtime::log::{log, log_to_stderr};
use opdock_sdk::abi::OPDOCK_LOG_WARNING;
use opdock_sdk::fork::Generation;
use opdock_sdk::{Error, Result, catch_panic};
use std::sync::OnceLock;

/// Applies the debug variables. Gives the warnings, for the caller to log once adapters are loaded.
pub fn read_environment() -> Result<Vec<String>> {
    let mut warnings = Vec::new();
    for switch in Switch::ALL {
        if let Some(patterns) = secure_variable(switch.variable()) {
            warnings.extend(replace_patterns(switch, &patterns.to_string_lossy()));
        }
    }
    if let Some(folder) = secure_variable(c"OPDOCK_DEBUG_FOLDER") {
        files::set_folder(folder.as_ref()).map_err(|error| error.context("OPDOCK_DEBUG_FOLDER"))?;
    }
    if let Some(text) = secure_variable(c"OPDOCK_COMPARE_TOLERANCE") {
        let number = unquoted(&text.to_string_lossy()).parse();
        let tolerance = number.map_err(|_| Error::invalid(format!("{text:?} is not a number")));
        tolerance.and_then(difference::set_tolerance).map_err(|error| error.context("OPDOCK_COMPARE_TOLERANCE"))?;
    }
    Ok(warnings)
}

pub fn set_switch(switch: Switch, patterns: &str) {
    for warning in replace_patterns(switch, patterns) {
        log(OPDOCK_LOG_WARNING, &warning);
    }
}

/// Replaces a switch's patterns, and gives warnings about the old ones and the new.
fn replace_patterns(switch: Switch, text: &str) -> Vec<String> {
    report_at_exit();
    let mut registry = registry::write();
    let mut unmatched = registry.rules.take_unmatched(switch, |_| true);
    registry.set_switch(switch, text);
    // Only built-in operators lack a namespace, so such a name cannot be defined later.
    unmatched.extend(registry.rules.take_unmatched(switch, |pattern| !pattern.contains(['*', '?', ':'])));

    let mut warnings = Vec::from_iter(unmatched.iter().map(|pattern| matched_nothing(switch, pattern)));
    if let patterns @ [first, ..] = registry.rules.patterns(switch)
        && patterns.iter().all(|pattern| pattern.excludes)
    {
        warnings.push(format!("{switch} only excludes, so it is off; for all other operators, write '*,-{first}'"));
    }
    warnings
}

fn matched_nothing(switch: Switch, pattern: &str) -> String {
    format!("{switch}: no operator matches {pattern:?}; `opdock info` lists their names")
}

/// Arranges for the last warnings to be logged as the process exits. An operator may be defined at any time, so only
/// the end shows that a pattern was of no use.
fn report_at_exit() {
    static PROCESS: OnceLock<Generation> = OnceLock::new();
    extern "C" fn report() {
        // A forked child has not run its parent's calls.
        if PROCESS.get().is_some_and(|process| process.is_current()) {
            let warnings = catch_panic(|| Ok(Switch::ALL.map(final_warnings)));
            warnings.iter().flatten().flatten().for_each(|warning| log_to_stderr(OPDOCK_LOG_WARNING, warning));
        }
    }
    if PROCESS.set(Generation::current()).is_ok() {
        // SAFETY: the library is never unloaded. Without memory for the handler, only these warnings are lost.
        unsafe { libc::atexit(report) };
    }
}

fn final_warnings(switch: Switch) -> Vec<String> {
    let mut registry = registry::write();
    let unmatched = registry.rules.take_unmatched(switch, |_| true);
    let mut warnings = Vec::from_iter(unmatched.iter().map(|pattern| matched_nothing(switch, pattern)));

    let mut matched = registry.ops.iter().filter(|op| op.switches.has(switch)).peekable();
    if matched.peek().is_none() {
        return warnings;
    }
    match switch {
        Switch::Compare | Switch::Capture if !matched.any(|op| op.was_compared()) => warnings.push(format!(
            "{switch} compared no call: none of its operators ran in a device's own kernel with a cpu kernel to match"
        )),
        Switch::Trace if !trace::has_begun() => {
            warnings.push(format!("{switch} traced no call: none of its operators ran"))
        }
        Switch::Compare | Switch::Capture | Switch::Trace | Switch::ForceFallback | Switch::ForbidFallback => {}
    }
    warnings
}
