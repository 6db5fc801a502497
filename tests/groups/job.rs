//! Starts ranks, and reads the line that each prints.

use crate::support;
use std::io::{BufRead, BufReader};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// The linker flag for a copy of the library that finds only `sim`, since `make` may have built an mpi adapter too.
static OWN_LIBRARY: LazyLock<String> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("groups/library");
    std::fs::create_dir_all(folder.join("opdock-adapters")).unwrap();
    std::fs::copy(support::built("libopdock.so"), folder.join("libopdock.so.1")).unwrap();
    std::fs::copy(support::built("libopdock_sim.so"), folder.join("opdock-adapters/libopdock_sim.so")).unwrap();
    // The old kind of path comes before cargo's `LD_LIBRARY_PATH`.
    format!("-Wl,--disable-new-dtags,-rpath,{}", folder.display())
});

pub fn build_rank(name: &str, flags: &[&str]) -> PathBuf {
    build_rank_with("scenarios", name, flags)
}

/// `scenarios` is the source that has `run_scenario`.
pub fn build_rank_with(scenarios: &str, name: &str, flags: &[&str]) -> PathBuf {
    let sources = [scenarios, "values", "strided", "refusals", "mocks"].map(|name| format!("tests/groups/{name}.c"));
    support::link(
        "tests/groups/rank.c",
        name,
        &[&["-O1", OWN_LIBRARY.as_str()], &sources.each_ref().map(String::as_str)[..], flags].concat(),
    )
}

pub static RANK: LazyLock<PathBuf> = LazyLock::new(|| build_rank("rank", &[]));

/// A command that inherits no launcher's variables. `variables` are `NAME=value`, separated by spaces.
pub fn clean(program: impl AsRef<Path>, variables: &str) -> Command {
    let mut command = Command::new(program.as_ref());
    command.env_clear().envs(std::env::vars_os().filter(|(name, _)| name == "PATH" || name == "HOME"));
    command.env("OPDOCK_TIMEOUT_SECONDS", "120").stdin(Stdio::null());
    command.envs(variables.split_whitespace().map(|pair| pair.split_once('=').unwrap()));
    command
}

/// A number that no other test is using.
pub fn unique() -> String {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    format!("{}{:03}", std::process::id(), NEXT.fetch_add(1, Relaxed))
}

#[track_caller]
pub fn eventually<T>(mut look: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(start.elapsed() < Duration::from_secs(120), "it never happened");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// A process that is killed if the test ends first.
pub struct Running {
    child: Child,
    output: BufReader<ChildStdout>,
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
        Self { output: BufReader::new(child.stdout.take().unwrap()), child }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: i32) {
        // SAFETY: the child has not been reaped, so the number is still its own.
        assert_eq!(unsafe { libc::kill(self.pid() as i32, signal) }, 0);
    }

    /// Waits for a state of `/proc/PID/stat`: `S` is asleep, and `T` stopped.
    pub fn wait_for_state(&self, state: char) {
        let stat = || std::fs::read_to_string(format!("/proc/{}/stat", self.pid())).unwrap();
        eventually(|| stat().contains(&format!(") {state} ")).then_some(()));
    }

    pub fn line(&mut self) -> String {
        let mut line = String::new();
        assert_ne!(self.output.read_line(&mut line).unwrap(), 0, "the process has ended");
        line.trim_end().into()
    }

    /// Its remaining output, or `killed`.
    #[track_caller]
    pub fn finish(mut self) -> String {
        let output = std::io::read_to_string(&mut self.output).unwrap();
        let status = self.child.wait().unwrap();
        assert!(status.success() || status.signal() == Some(libc::SIGKILL), "it ended with {status}\n{output}");
        if status.success() { output.trim_end().into() } else { "killed".into() }
    }

    /// Asks a launcher to end its ranks.
    pub fn terminate(&mut self) {
        if self.child.try_wait().unwrap().is_none() {
            self.signal(libc::SIGTERM);
            self.signal(libc::SIGCONT);
            self.child.wait().unwrap();
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.terminate();
    }
}

pub fn start_rank(variables: &str, arguments: &str) -> Running {
    Running::start(clean(&*RANK, variables).args(arguments.split_whitespace()))
}

/// Ranks that find each other by `RANK` and `WORLD_SIZE`. Each letter of `hosts` is a rank, on the host it names.
pub struct Job {
    program: Option<PathBuf>,
    hosts: &'static str,
    variables: String,
    arguments: String,
    store: Option<tempfile::TempDir>,
}

impl Job {
    pub fn new(hosts: &'static str, arguments: &str) -> Self {
        let variables = format!("OPDOCK_JOB_ID={} WORLD_SIZE={}", unique(), hosts.len());
        Self { program: None, hosts, variables, arguments: arguments.into(), store: None }
    }

    pub fn with(mut self, variables: &str) -> Self {
        self.variables += &format!(" {variables}");
        self
    }

    pub fn running(self, program: &Path) -> Self {
        Self { program: Some(program.into()), ..self }
    }

    pub fn with_store(self) -> Self {
        Self { store: Some(tempfile::tempdir().unwrap()), ..self }
    }

    pub fn store_keys(&self) -> usize {
        let files = self.store.as_ref().unwrap().path().read_dir().unwrap().flatten();
        files.filter(|file| file.file_name().to_string_lossy().starts_with("opdock")).count()
    }

    /// `variables` override the job's.
    pub fn start_with(&self, rank: usize, variables: &str) -> Running {
        let variables =
            format!("{} RANK={rank} OPDOCK_HOST_ID={} {variables}", self.variables, &self.hosts[rank..=rank]);
        let store = self.store.as_ref().map(|folder| format!("store={}", folder.path().display()));
        let program = self.program.as_ref().unwrap_or_else(|| &RANK);
        Running::start(clean(program, &variables).args(self.arguments.split_whitespace()).args(store))
    }

    pub fn start(&self, rank: usize) -> Running {
        self.start_with(rank, "")
    }

    pub fn start_all(&self) -> Vec<Running> {
        (0..self.hosts.len()).map(|rank| self.start(rank)).collect()
    }

    pub fn run(&self) -> Vec<String> {
        finish(self.start_all())
    }
}

pub fn finish(ranks: impl IntoIterator<Item = Running>) -> Vec<String> {
    ranks.into_iter().map(Running::finish).collect()
}

pub fn sorted_lines(output: &str) -> Vec<String> {
    let mut lines: Vec<String> = output.lines().map(Into::into).collect();
    lines.sort();
    lines
}

/// What the ranks of a group print, given their hosts as for a `Job`.
pub fn reports(hosts: &str, transport: &str) -> Vec<String> {
    let mut order: Vec<char> = hosts.chars().collect();
    order.sort_by_key(|&host| hosts.find(host));
    order.dedup();
    let report = |(rank, host): (usize, char)| {
        let (size, local, neighbours) = (hosts.len(), hosts[..rank].matches(host).count(), hosts.matches(host).count());
        let (number, count) = (order.iter().position(|&other| other == host).unwrap(), order.len());
        format!("rank {rank}/{size} local {local}/{neighbours} host {number}/{count} on {transport} sum {size}")
    };
    hosts.char_indices().map(report).collect()
}

#[track_caller]
pub fn assert_all_say(lines: &[String], parts: &[&str]) {
    assert!(!lines.is_empty());
    assert!(
        lines.iter().all(|line| parts.iter().all(|part| line.contains(part))),
        "{parts:?} is not in all of {lines:#?}"
    );
}
