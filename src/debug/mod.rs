//! Switches that change or watch how operators run. Each applies to the operators that its patterns match.

mod modes;

pub use modes::{Mode, Modes, apply_patterns, set_patterns};

use crate::args::Args;
use crate::context::Context;
use crate::dispatch::resolve;
use crate::op::Op;
use opdock_sdk::Result;

pub fn read_environment() -> Result {
    for mode in Mode::ALL {
        if let Some(patterns) = std::env::var_os(mode.variable()) {
            set_patterns(mode, &patterns.to_string_lossy());
        }
    }
    Ok(())
}

/// Runs a validated call of an operator that is being watched.
#[cold]
pub fn observe(op: &'static Op, context: &Context, args: Args) -> Result {
    resolve(op, context, args).map(drop)
}
