//! Validation and routing, through real C programs.

mod fallback;

use crate::support::{SANITIZERS, link, run, valgrind};
use std::process::Command;

#[test]
fn bad_arguments_are_refused_by_name() {
    run(&mut valgrind(&link("tests/dispatch/bad_arguments.c", "bad_arguments", &[])));
}

#[test]
fn routes_resolve_in_order() {
    run(valgrind(&link("tests/dispatch/resolution.c", "resolution", &[])).env("OPDOCK_SIM_PRIMITIVES", "0"));
}

#[test]
fn long_lists_are_checked_for_overlap_without_trying_every_pair() {
    run(&mut Command::new(link("tests/dispatch/overlap.c", "overlap", &[])));
}

#[test]
fn random_schemas_and_descriptors_are_accepted_or_refused() {
    run(&mut Command::new(link("tests/dispatch/fuzz.c", "fuzz", &SANITIZERS)));
}

#[test]
fn random_calls_of_every_operator_are_run_or_refused() {
    run(&mut Command::new(link("tests/dispatch/fuzz_calls.c", "fuzz_calls", &SANITIZERS)));
}

#[test]
fn a_damaged_program_is_refused_or_gives_the_same_on_cpu_and_sim() {
    run(&mut Command::new(link("tests/dispatch/fuzz_programs.c", "fuzz_programs", &SANITIZERS)));
}

#[test]
fn a_primitives_kernel_sees_what_the_header_promises_and_no_malformed_call() {
    let program = link("tests/dispatch/promises.c", "promises", &SANITIZERS);
    run(Command::new(program).env("OPDOCK_SIM_PRIMITIVES", "0"));
}
