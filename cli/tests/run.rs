//! `opdock run` on real processes.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};

fn launcher(options: &str, script: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_opdock"));
    command.arg("run").args(options.split(' ')).args(["--", "sh", "-c", script]).stdin(Stdio::null());
    command
}

fn sorted_lines(bytes: &[u8]) -> Vec<String> {
    let mut lines: Vec<_> = String::from_utf8_lossy(bytes).lines().map(String::from).collect();
    lines.sort();
    lines
}

fn errors(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into()
}

/// Starts a job, and gives the first `count` lines that it prints.
fn start(mut command: Command, count: usize) -> (Child, Vec<String>, impl Iterator<Item = String>) {
    let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
    (child, lines.by_ref().take(count).collect(), lines)
}

fn signal(child: &Child, signal: i32) {
    // SAFETY: the child has not been reaped.
    assert_eq!(unsafe { libc::kill(child.id() as i32, signal) }, 0);
}

fn is_running(pid: &str) -> bool {
    std::fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

#[test]
fn ranks_get_their_variables_and_labels() {
    let script = "echo $RANK/$WORLD_SIZE $LOCAL_RANK/$LOCAL_WORLD_SIZE $(cat); printf unfinished >&2";
    let mut command = launcher("-n 3 --label", script);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(b"input").unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success());
    assert_eq!(sorted_lines(&output.stdout), ["[0] 0/3 0/3 input", "[1] 1/3 1/3", "[2] 2/3 2/3"]);
    assert_eq!(sorted_lines(&output.stderr), ["[0] unfinished", "[1] unfinished", "[2] unfinished"]);
}

#[test]
fn a_failure_stops_the_rest_even_if_they_resist() {
    let folder = tempfile::tempdir().unwrap();
    let script = "if [ $RANK = 1 ]; then until [ -e ready ]; do sleep 0.02; done; exit 7; fi
                  trap '' TERM; setsid sleep 600 & echo $$; echo $!; touch ready; kill -STOP $$; sleep 600";
    let output = launcher("-n 2 --grace 1", script).current_dir(&folder).output().unwrap();
    assert_eq!(output.status.code(), Some(7));
    assert!(errors(&output).contains("rank 1 exited with code 7; stopping the rest"), "{output:?}");
    let pids = sorted_lines(&output.stdout);
    assert!(pids.len() == 2 && !pids.iter().any(|pid| is_running(pid)), "{pids:?}");
}

#[test]
fn each_restart_is_a_new_job() {
    let script = "echo $OPDOCK_RESTART_COUNT $OPDOCK_JOB_ID; [ $OPDOCK_RESTART_COUNT = 2 ] || kill -KILL $$";
    let output = launcher("-n 1 --max-restarts 2", script).output().unwrap();
    assert!(output.status.success() && errors(&output).contains("ended by signal 9"), "{output:?}");
    let jobs: std::collections::BTreeSet<_> =
        sorted_lines(&output.stdout).iter().map(|line| line[2..].to_owned()).collect();
    assert_eq!(jobs.len(), 3);
    assert_eq!(launcher("-n 1 --max-restarts 1", script).output().unwrap().status.code(), Some(128 + 9));
}

#[test]
fn signals_reach_every_rank_and_cause_no_restart() {
    let script = "trap 'echo usr1' USR1; trap 'echo term; exit 1' TERM; echo ready; while :; do sleep 0.05; done 2>&-";
    let (mut child, _, mut lines) = start(launcher("-n 2 --max-restarts 3 --grace 60", script), 2);
    signal(&child, libc::SIGUSR1);
    assert_eq!(lines.by_ref().take(2).collect::<Vec<_>>(), ["usr1", "usr1"]);
    signal(&child, libc::SIGTERM);
    assert_eq!(lines.collect::<Vec<_>>(), ["term", "term"]);
    assert_eq!(child.wait().unwrap().code(), Some(128 + libc::SIGTERM));
}

#[test]
fn nothing_outlives_a_launcher_that_is_killed() {
    let (mut child, pids, _lines) = start(launcher("-n 2", "echo $$; sleep 600 & echo $!; wait"), 4);
    signal(&child, libc::SIGKILL);
    child.wait().unwrap();
    let deadline = Instant::now() + Duration::from_secs(60);
    while pids.iter().any(|pid| is_running(pid)) {
        assert!(Instant::now() < deadline, "{pids:?} still run");
        std::thread::sleep(Duration::from_millis(20));
    }
}

#[test]
fn a_reader_that_the_shell_started_is_no_part_of_the_job() {
    let script = r#"exec "$0" run -n 1 echo done > >(tr a-z A-Z)"#;
    let output = Command::new("bash").args(["-c", script, env!("CARGO_BIN_EXE_opdock")]).output().unwrap();
    assert_eq!(sorted_lines(&output.stdout), ["DONE"]);
}

#[test]
fn the_exit_code_survives_a_closed_standard_error() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    assert_eq!(launcher("-n 2 --max-restarts 1", "exit 7").stderr(writer).status().unwrap().code(), Some(7));
}

#[test]
fn an_outer_launcher_keeps_its_placement() {
    let run =
        |variables: &[(&str, &str)]| launcher("-n 2", "echo rank $RANK").envs(variables.to_vec()).output().unwrap();
    let placed = run(&[("OMPI_COMM_WORLD_RANK", "3"), ("OMPI_COMM_WORLD_SIZE", "4")]);
    assert_eq!(sorted_lines(&placed.stdout), ["rank"]);
    assert!(errors(&placed).contains("-n 2 is ignored"), "{placed:?}");
    assert_eq!(sorted_lines(&run(&[("RANK", "1"), ("WORLD_SIZE", "2")]).stdout), ["rank 1"]);
    let step = |tasks| run(&[("SLURM_PROCID", "0"), ("SLURM_NTASKS", tasks), ("SLURM_STEP_NUM_TASKS", tasks)]).stdout;
    assert_eq!(sorted_lines(&step("1")), ["rank 0", "rank 1"]);
    assert_eq!(sorted_lines(&step("2")), ["rank"]);
    let half_set = run(&[("WORLD_SIZE", "8")]);
    assert_eq!(sorted_lines(&half_set.stdout), ["rank 0", "rank 1"]);
    assert!(errors(&half_set).contains("WORLD_SIZE is set but RANK is not"), "{half_set:?}");
}

#[test]
fn a_missing_program_is_named() {
    let output =
        Command::new(env!("CARGO_BIN_EXE_opdock")).args(["run", "-n", "2", "no-such-program"]).output().unwrap();
    assert!(
        output.status.code() == Some(127) && errors(&output).contains("cannot start \"no-such-program\""),
        "{output:?}"
    );
}
