//! Random input, failing devices, fork, and sanitizers on the C and C++ code.

mod support;

use std::process::Command;
use support::{built, compile, handles_adapter, link, root, run, valgrind};

const SANITIZERS: [&str; 2] = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"];

#[test]
fn random_schemas_descriptors_and_calls_are_run_or_refused() {
    run(&mut Command::new(link("tests/c/fuzz.c", "fuzz", &SANITIZERS)));
}

#[test]
fn a_failing_device_is_reported_and_leaks_nothing() {
    run(&mut valgrind(&link("tests/c/failing_device.c", "failing_device", &[])));
}

#[test]
fn no_large_host_allocation_aborts() {
    let folder = tempfile::tempdir().unwrap();
    run(Command::new(link("tests/c/host_memory.c", "host_memory", &[])).arg(folder.path()).env("OPDOCK_LOG", "off"));
}

#[test]
fn nothing_hangs_on_an_adapter_that_is_loading() {
    let adapter = handles_adapter("logging.so", &["-DLOGS"]);
    run(Command::new(link("tests/c/loading.c", "loading", &[])).arg(&adapter).env("OPDOCK_ADAPTER_PATH", &adapter));
}

#[test]
fn embeddings_survive_a_lack_of_memory_and_fall_back_in_few_copies() {
    run(Command::new(link("tests/c/embedding_costs.c", "embedding_costs", &[])).env("OPDOCK_LOG", "off"));
}

#[test]
fn a_forked_child_inherits_no_held_lock() {
    run(&mut Command::new(link("tests/c/fork.c", "fork", &[])));
}

#[test]
fn an_adapter_cut_at_any_length_does_not_crash_the_loader() {
    let (whole, folder) = (std::fs::read(handles_adapter("whole.so", &["-s"])).unwrap(), tempfile::tempdir().unwrap());
    let cut = |length: usize| {
        let path = folder.path().join(format!("{length}.so"));
        std::fs::write(&path, &whole[..length]).unwrap();
        path
    };
    let files: Vec<_> = (0..whole.len() / 2).step_by(29).map(cut).collect();
    let report = run(Command::new(link("tests/c/load.c", "load", &[])).args(&files));
    assert_eq!(report.matches("OPDOCK_LOAD_FAILED").count(), files.len());
}

#[test]
fn the_demo_and_sim_are_clean_under_sanitizers() {
    // Alone in a folder, the library finds no installed sim to prefer.
    let folder = tempfile::tempdir().unwrap();
    let library = folder.path().join("libopdock.so");
    std::fs::copy(built("libopdock.so"), &library).unwrap();
    let sources =
        root().join("adapters/sim").read_dir().unwrap().map(|entry| entry.unwrap().path().display().to_string());
    let sources: Vec<_> = sources.filter(|path| path.ends_with(".c")).collect();
    let others: Vec<_> = sources[1..].iter().map(String::as_str).collect();
    let sim = compile(&sources[0], "sim.so", &[&others[..], &SANITIZERS, &["-shared", "-fPIC"]].concat());
    let demo = compile("examples/digits/main.cpp", "digits", &SANITIZERS);
    let mut job = Command::new(built("opdock"));
    job.args(["run", "-n", "3"]).args([demo, library, sim, root().join("examples/digits/digits.csv")]);
    assert!(run(job.arg("sim")).contains("(ok, at most"));
}
