//! Memory, streams and metrics, also when a device fails, memory is short or the process forks.

use crate::support::{SANITIZERS, built, compile, handles_adapter, link, root, run, valgrind};
use std::os::unix::process::ExitStatusExt;
use std::process::Command;

#[test]
fn a_failing_device_is_reported_and_leaks_nothing() {
    run(&mut valgrind(&link("tests/runtime/failing_device.c", "failing_device", &[])));
}

#[test]
fn no_large_host_allocation_aborts() {
    // The allocations are those of the fallback.
    let folder = tempfile::tempdir().unwrap();
    run(Command::new(link("tests/runtime/host_memory.c", "host_memory", &[]))
        .arg(folder.path())
        .envs([("OPDOCK_LOG", "off"), ("OPDOCK_SIM_PRIMITIVES", "0")]));
}

#[test]
fn a_forked_child_inherits_no_held_lock() {
    run(&mut Command::new(link("tests/runtime/fork.c", "fork", &[])));
}

#[test]
#[ignore = "slow"]
fn the_demo_and_sim_are_clean_under_sanitizers() {
    // Alone in a folder, the library finds no installed sim to prefer.
    let folder = tempfile::tempdir().unwrap();
    let library = folder.path().join("libopdock.so");
    std::fs::copy(built("libopdock.so"), &library).unwrap();
    let entries = ["adapters/sim", "adapters/reference"].into_iter().flat_map(|it| root().join(it).read_dir().unwrap());
    let sources = entries.map(|entry| entry.unwrap().path().display().to_string());
    let sources: Vec<_> = sources.filter(|path| path.ends_with(".c")).collect();
    let others: Vec<_> = sources[1..].iter().map(String::as_str).collect();
    let sim = compile(&sources[0], "sim.so", &[&others[..], &SANITIZERS, &["-shared", "-fPIC"]].concat());
    let demo = compile("examples/digits/main.cpp", "digits", &SANITIZERS);
    let mut job = Command::new(built("opdock"));
    job.args(["run", "-n", "3"]).args([demo, library, sim, root().join("examples/digits/digits.csv")]);
    assert!(run(job.arg("sim")).contains("(ok, at most"));
}

#[test]
fn streams_and_events_work_on_every_device() {
    run(valgrind(&link("tests/runtime/streams.c", "streams", &[])).arg(handles_adapter("for_streams.so", &[])));
}

#[test]
fn a_host_read_of_sim_memory_faults() {
    let mut command = Command::new("sh");
    command.args(["-c", "ulimit -c 0; exec \"$0\""]).arg(link("tests/runtime/streams.c", "host_read", &[]));
    assert_eq!(command.status().unwrap().signal(), Some(libc::SIGSEGV));
}

#[test]
fn metrics_are_the_whole_jobs() {
    run(Command::new(built("opdock")).args(["run", "-n", "3"]).arg(link("tests/runtime/metrics.c", "metrics", &[])));
}

#[test]
#[ignore = "needs Valgrind"]
fn valgrind_fails_a_program_that_leaks() {
    let report = valgrind(&compile("tests/runtime/leak.c", "leak", &[])).output().unwrap();
    assert_eq!(report.status.code(), Some(99));
    assert!(String::from_utf8_lossy(&report.stderr).contains("definitely lost"));
}
