//! The dispatcher through real C and C++ programs, under Valgrind.

mod support;

use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use support::{built, compile, handles_adapter, link, run, valgrind};

#[test]
fn bad_arguments_are_refused_by_name() {
    run(&mut valgrind(&link("tests/c/bad_arguments.c", "bad_arguments", &[])));
}

#[test]
fn routes_resolve_in_order() {
    run(&mut valgrind(&link("tests/c/resolution.c", "resolution", &[])));
}

#[test]
fn streams_and_events_work_on_every_device() {
    run(valgrind(&link("tests/c/streams.c", "streams", &[])).arg(handles_adapter("for_streams.so", &[])));
}

#[test]
fn a_host_read_of_sim_memory_faults() {
    let mut command = Command::new("sh");
    command.args(["-c", "ulimit -c 0; exec \"$0\""]).arg(link("tests/c/streams.c", "host_read", &[]));
    assert_eq!(command.status().unwrap().signal(), Some(libc::SIGSEGV));
}

#[test]
fn two_modules_can_use_the_cpp_wrapper() {
    let plugin = compile("tests/cpp/modules.cpp", "plugin.so", &["-DPLUGIN", "-shared", "-fPIC"]);
    let program = compile("tests/cpp/modules.cpp", "modules", &[plugin.to_str().unwrap()]);
    run(Command::new(program).arg(built("libopdock.so")));
}

#[test]
fn long_lists_are_checked_for_overlap_without_trying_every_pair() {
    run(&mut Command::new(link("tests/c/overlap.c", "overlap", &[])));
}

#[test]
fn metrics_are_the_whole_jobs() {
    run(Command::new(built("opdock")).args(["run", "-n", "3"]).arg(link("tests/c/metrics.c", "metrics", &[])));
}
