//! The way of every call: validate it, then run it, watched if a debug switch says so.

use crate::debug;
use crate::dispatch::validate::Request;
use crate::dispatch::{self, ValidCall};
use crate::ops;
use opdock_sdk::Result;

/// Only what most calls do is inlined, so that the fast path keeps all in registers.
#[inline(always)]
pub fn call(request: Request) -> Result {
    let Some(call) = request.accept_quickly() else { return check_and_run(request) };
    run(call).map_err(|error| request.fail(error))
}

#[inline(never)]
fn check_and_run(request: Request) -> Result {
    request.check_and_run(run)
}

#[inline(always)]
fn run(call: ValidCall) -> Result {
    if let Err(refusal) = dispatch::run_validators(call) {
        return call.out_of_line(|call| ops::run_packed(call, refusal, route_and_run));
    }
    match dispatch::direct_kernel(call) {
        Some(kernel) => dispatch::run_direct(kernel, call),
        None => call.out_of_line(route_and_run),
    }
}

#[inline(always)]
fn route_and_run(call: ValidCall) -> Result {
    let outcome = if call.op.switches.is_observed() { call.out_of_line(debug::observe) } else { dispatch::run(call) };
    outcome.map(drop)
}
