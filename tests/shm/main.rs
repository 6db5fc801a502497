//! The shared-memory transport on real processes, through the C API. The cases are the C++ files beside this one.

#[path = "../support/mod.rs"]
mod support;

use std::path::PathBuf;
use std::process::Command;
use std::sync::{LazyLock, Mutex, PoisonError};
use support::{link, run, valgrind};

static RESULTS: LazyLock<PathBuf> = LazyLock::new(|| link("tests/shm/results.cpp", "results", &["-O1"]));
static FAULTS: LazyLock<PathBuf> = LazyLock::new(|| link("tests/shm/faults.cpp", "faults", &[]));

/// Runs one job at a time, so that a crowd of ranks cannot make another test's deadline pass.
#[track_caller]
fn run_alone(command: &mut Command) -> String {
    static MACHINE: Mutex<()> = Mutex::new(());
    let _turn = MACHINE.lock().unwrap_or_else(PoisonError::into_inner);
    run(command)
}

#[track_caller]
fn results(case: &str, sizes: &[usize]) {
    for size in sizes {
        run_alone(Command::new(&*RESULTS).arg(case).arg(size.to_string()));
    }
}

#[test]
fn every_collective_reduction_and_dtype_matches_the_reference() {
    results("every_type", &[2, 3]);
}

#[test]
#[ignore = "slow"]
fn every_instruction_set_reduces_alike() {
    // The test above has the best one.
    for name in ["portable"].into_iter().chain(has_avx512().then_some("avx2")) {
        run_alone(Command::new(&*RESULTS).args(["every_type", "3"]).env("OPDOCK_CPU_ISA", name));
    }
}

fn has_avx512() -> bool {
    std::fs::read_to_string("/proc/cpuinfo").unwrap().contains("avx512f")
}

#[test]
#[ignore = "needs Open MPI"]
fn every_collective_reduction_and_dtype_matches_open_mpi() {
    let mpi = support::fetched("openmpi").display().to_string();
    let flags = [&format!("-isystem{mpi}/include"), &format!("-L{mpi}/lib"), &format!("-Wl,-rpath,{mpi}/lib"), "-lmpi"];
    let mut command = Command::new(format!("{mpi}/bin/mpiexec"));
    command.args(["--allow-run-as-root", "--oversubscribe", "--mca", "btl", "self,sm", "-n", "3"]);
    // Its vector kernels saturate 8-bit sums, where its plain ones wrap.
    command.args(["--mca", "op", "^avx"]);
    run_alone(command.arg(link("tests/shm/against_mpi.cpp", "against_mpi", &flags)));
}

#[test]
fn sizes_around_each_boundary() {
    results("boundaries", &[2, 3, 5]);
}

#[test]
fn long_steps_of_two_ranks() {
    results("pair", &[2]);
}

#[test]
#[ignore = "slow"]
fn messages_larger_than_the_caches() {
    results("large", &[2, 3]);
}

#[test]
fn uneven_counts() {
    results("uneven", &[2, 3, 7]);
}

#[test]
fn tagged_messages() {
    results("messages", &[2, 4]);
}

#[test]
fn bf16_is_rounded_once() {
    results("rounding", &[3]);
}

#[test]
fn reduce_scatter_averages() {
    results("average", &[2]);
}

#[test]
#[ignore = "slow"]
fn sixty_four_ranks() {
    results("tour", &[64]);
}

#[test]
#[ignore = "slow"]
fn memory_is_bounded_and_linear_in_ranks() {
    results("memory", &[2, 64]);
}

#[test]
#[ignore = "needs Valgrind"]
fn clean_under_valgrind() {
    run_alone(valgrind(&RESULTS).args(["tour", "3"]));
}

macro_rules! faults {
    ($($case:ident),+ $(,)?) => {$(
        #[test]
        fn $case() {
            run_alone(Command::new(&*FAULTS).arg(stringify!($case)));
        }
    )+};
}

faults!(
    different_calls,
    different_counts,
    different_messages,
    too_much_unreceived,
    refused_call,
    undefined_reductions,
    killed_rank,
    killed_among_many,
    early_departure,
    finishing_first,
    waiting_ranks_sleep,
    sleepers_are_woken,
    suspended_past_timeout,
    whole_job_suspended,
    abort_from_another_thread,
    ranks_as_threads,
    forked_child_leaves_group_alone,
    out_of_descriptors,
    poll_ends_a_wait,
    stray_connections,
);

#[test]
#[ignore = "slow"]
fn soak() {
    let report = run_alone(Command::new(link("tests/shm/soak.cpp", "soak", &["-O1"])).args(["0", "96"]));
    let failures: usize = report.split(' ').next().unwrap().parse().unwrap();
    assert!(failures >= 96, "the faults did not land: {report}");
}
