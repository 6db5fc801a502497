//! One start of all ranks, until the last has gone.

use super::signals::{self, ENDING, Signals};
use super::{Arguments, output, processes};
use crate::output::say;
use libc::{SIGCHLD, SIGCONT, SIGKILL, SIGTERM, c_int, pid_t};
use std::collections::BTreeMap;
use std::error::Error;
use std::hash::{BuildHasher, RandomState};
use std::io::{IsTerminal, stderr, stdin, stdout};
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitStatus, Stdio};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

/// After a rank fails, its peers get this long to notice and say what they saw.
const TIME_TO_REPORT: Duration = Duration::from_millis(500);

/// With the launcher's exit code.
#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    Succeeded,
    Failed(u8),
    Interrupted(u8),
    NotStarted(u8),
}

pub struct Attempt {
    running: BTreeMap<pid_t, u32>,
    labellers: Vec<JoinHandle<()>>,
    ending: Ending,
    grace: Duration,
    /// A signal for the ranks that are still running at that time.
    scheduled: Option<(Instant, c_int)>,
}

impl Attempt {
    pub fn run(arguments: &Arguments, restarts: u32, signals: &Signals) -> Result<Ending, Box<dyn Error>> {
        let mut attempt = Self {
            running: BTreeMap::new(),
            labellers: Vec::new(),
            ending: Ending::Succeeded,
            grace: arguments.grace,
            scheduled: None,
        };
        let started = attempt.start(arguments, restarts, signals).map(|()| attempt.supervise(signals));
        processes::kill_descendants(&[]);
        attempt.labellers.into_iter().for_each(|labeller| drop(labeller.join()));
        started.map(|()| attempt.ending)
    }

    fn start(&mut self, arguments: &Arguments, restarts: u32, signals: &Signals) -> Result<(), Box<dyn Error>> {
        // opdock itself needs no port. PyTorch's default way of meeting does.
        let port = TcpListener::bind((Ipv4Addr::UNSPECIFIED, 0))?.local_addr()?.port();
        let job = format!("{:016x}", RandomState::new().hash_one(std::process::id()));
        let threads = (std::thread::available_parallelism()?.get() / arguments.ranks as usize).max(1);
        for rank in 0..arguments.ranks {
            let mut command = arguments.command();
            command.envs(["RANK", "LOCAL_RANK"].map(|name| (name, rank.to_string())));
            command.envs(["WORLD_SIZE", "LOCAL_WORLD_SIZE"].map(|name| (name, arguments.ranks.to_string())));
            command.env("MASTER_ADDR", "127.0.0.1").env("MASTER_PORT", port.to_string());
            command.env("OPDOCK_JOB_ID", &job).env("OPDOCK_RESTART_COUNT", restarts.to_string());
            // Set by an outer torchrun, this would make PyTorch look for that agent's store on our port.
            command.env_remove("TORCHELASTIC_USE_AGENT_STORE");
            if std::env::var_os("OMP_NUM_THREADS").is_none() {
                command.env("OMP_NUM_THREADS", threads.to_string());
            }
            // Reading a terminal from outside its foreground group would suspend the rank.
            if rank != 0 || stdin().is_terminal() {
                command.stdin(Stdio::null());
            }
            if arguments.label {
                command.stdout(Stdio::piped()).stderr(Stdio::piped());
            }
            processes::tie_to_launcher(&mut command, *signals);
            let mut child = match command.spawn() {
                Ok(child) => child,
                Err(cause) => {
                    self.ending = Ending::NotStarted(arguments.cannot_start(cause));
                    self.stop_with(SIGKILL);
                    break;
                }
            };
            self.running.insert(child.id() as pid_t, rank);
            self.labellers.extend(child.stdout.take().map(|pipe| output::label(rank, pipe, stdout())));
            self.labellers.extend(child.stderr.take().map(|pipe| output::label(rank, pipe, stderr())));
        }
        Ok(())
    }

    fn supervise(&mut self, signals: &Signals) {
        while !self.running.is_empty() {
            match signals.next(self.scheduled.map(|(time, _)| time.saturating_duration_since(Instant::now()))) {
                Some(SIGCHLD) => self.reap(),
                Some(signal) => self.pass_on(signal),
                None => {}
            }
            if let Some((_, signal)) = self.scheduled.take_if(|(time, _)| *time <= Instant::now()) {
                self.stop_with(signal);
            }
        }
    }

    fn signal_all(&self, signal: c_int) {
        self.running.keys().for_each(|&rank| processes::signal_rank(rank, signal));
    }

    fn stop_with(&mut self, signal: c_int) {
        self.signal_all(signal);
        // A suspended rank cannot act on the request.
        self.signal_all(SIGCONT);
        self.scheduled = (signal != SIGKILL).then(|| (Instant::now() + self.grace, SIGKILL));
    }

    fn pass_on(&mut self, signal: c_int) {
        if ENDING.contains(&signal) || signal == signals::orphaned() {
            let interrupted_twice = signal == libc::SIGINT && matches!(self.ending, Ending::Interrupted(_));
            self.ending = Ending::Interrupted(128 + signal as u8);
            return self.stop_with(if interrupted_twice || signal == signals::orphaned() { SIGKILL } else { signal });
        }
        self.signal_all(signal);
    }

    fn reap(&mut self) {
        let exited = std::iter::from_fn(|| processes::reap(false));
        let ranks = exited.filter_map(|(child, status)| Some((self.running.remove(&child)?, status)));
        // Among ranks that fail together, one killed by a signal is the likelier cause.
        let first = ranks.filter(|(_, status)| !status.success()).min_by_key(|(_, status)| status.signal().is_none());
        if let Some((rank, status)) = first.filter(|_| self.ending == Ending::Succeeded) {
            self.fail(rank, status);
        }
    }

    fn fail(&mut self, rank: u32, status: ExitStatus) {
        let code = processes::exit_code(status);
        let cause = status
            .signal()
            .map_or(format!("exited with code {code}"), |signal| format!("was ended by {}", signals::describe(signal)));
        let next = if self.running.is_empty() { "" } else { "; stopping the rest" };
        say(format_args!("rank {rank} {cause}{next}"));
        self.ending = Ending::Failed(code);
        self.scheduled = Some((Instant::now() + TIME_TO_REPORT, SIGTERM));
    }
}
