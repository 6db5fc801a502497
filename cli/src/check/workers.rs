//! Worker processes, one for each rank, and what became of a case on them.

use super::settings::Settings;
use super::verdict::Verdict;
use super::worker::{Answer, Ready, Request};
use crate::client::{Identity, Member};
use crate::harness::{Failure, Requirement};
use crate::ranks::RankProcess;
use serde::de::DeserializeOwned;
use std::ffi::OsStr;
use std::io::{self, BufRead, BufReader};
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

/// How long the other ranks get to show the cause of one rank's error, and idle workers get to exit.
const GRACE: Duration = Duration::from_secs(1);

pub struct Workers {
    processes: Vec<RankProcess>,
    messages: Receiver<Message>,
    timeout: Duration,
}

struct Message {
    rank: usize,
    /// `None` when the worker has gone.
    line: Option<String>,
}

impl Workers {
    pub fn spawn(target: &OsStr, settings: Settings, ranks: usize) -> io::Result<Self> {
        let (sender, messages) = channel();
        let job = fastrand::u64(..);
        let mut processes = Vec::new();
        for rank in 0..ranks {
            let process = RankProcess::spawn("check-worker", Member { job, rank, ranks }, &settings.flags(), target)?;
            let reader = BufReader::new(process.socket.try_clone()?);
            let sender = sender.clone();
            std::thread::spawn(move || {
                for line in reader.lines().map_while(Result::ok) {
                    sender.send(Message { rank, line: Some(line) })?;
                }
                sender.send(Message { rank, line: None })
            });
            processes.push(process);
        }
        Ok(Self { processes, messages, timeout: settings.timeout })
    }

    /// Waits until every worker has loaded the adapter and joined the others, and gives the first one's device.
    pub fn wait_until_ready(&mut self) -> Result<Identity, Failure> {
        Ok(self.gather(|ready: Ready| ready)?.swap_remove(0))
    }

    pub fn run(&mut self, request: &Request) -> Verdict {
        let line = serde_json::to_string(request).expect("a request is plain data");
        self.processes.iter_mut().for_each(|process| process.send(&line));
        let unless_failed = |answer: Answer| match answer.verdict.failure() {
            Some(failure) => Err(failure.clone()),
            None => Ok(answer),
        };
        self.gather(unless_failed).and_then(common_verdict).unwrap_or_else(Verdict::Failed)
    }

    /// Gives one reply from each rank, or the failure that best explains why not.
    fn gather<M: DeserializeOwned, T>(&mut self, read: impl Fn(M) -> Result<T, Failure>) -> Result<Vec<T>, Failure> {
        let mut replies: Vec<Option<Result<T, Failure>>> = self.processes.iter().map(|_| None).collect();
        let mut deadline = Instant::now() + self.timeout;
        let mut first_error = None;
        while let Some(silent_rank) = replies.iter().position(Option::is_none) {
            let time_left = deadline.saturating_duration_since(Instant::now());
            let Ok(Message { rank, line }) = self.messages.recv_timeout(time_left) else {
                let hang = Requirement::NoHang.fail(format!("there was no answer within {:?}", self.timeout));
                return Err(first_error.unwrap_or_else(|| self.on_rank(silent_rank, hang)));
            };
            let reply = match line.and_then(|line| serde_json::from_str(&line).ok()) {
                Some(message) => read(message),
                None => Err(self.crash(rank)),
            };
            let reply = reply.map_err(|failure| self.on_rank(rank, failure));
            if let Err(failure) = &reply {
                if failure.requirement != Requirement::Succeeds {
                    return Err(failure.clone());
                }
                // A call's error may only be the echo of another rank's trouble.
                first_error.get_or_insert_with(|| failure.clone());
                deadline = deadline.min(Instant::now() + GRACE);
            }
            replies[rank] = Some(reply);
        }
        first_error.map_or_else(|| replies.into_iter().flatten().collect(), Err)
    }

    fn on_rank(&self, rank: usize, failure: Failure) -> Failure {
        match self.processes.len() {
            1 => failure,
            ranks => failure.requirement.blame(&format!("on rank {rank} of {ranks}"), failure),
        }
    }

    fn crash(&mut self, rank: usize) -> Failure {
        let ending = match self.processes[rank].kill() {
            Ok(status) => status.to_string(),
            Err(cause) => cause.to_string(),
        };
        Requirement::NoCrash.fail(format!("the process ended with {ending}"))
    }

    /// For a lone worker.
    pub fn wait_for_clean_exit(mut self) -> Result<(), Failure> {
        let process = &mut self.processes[0];
        process.ask_to_exit();
        let deadline = Instant::now() + self.timeout;
        while Instant::now() < deadline {
            if let Ok(Some(status)) = process.child.try_wait() {
                return Requirement::NoCrash.unless(status.success(), || format!("the process ended with {status}"));
            }
            std::thread::sleep(Duration::from_millis(5));
        }
        Err(Requirement::NoHang.fail(format!("the process did not exit within {:?}", self.timeout)))
    }

    /// Lets idle workers exit by themselves, so that profilers and traces can finish their files.
    pub fn let_exit(self) {
        self.processes.iter().for_each(RankProcess::ask_to_exit);
        for _ in &self.processes {
            let _ = self.messages.recv_timeout(GRACE);
        }
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        RankProcess::kill_all(&mut self.processes);
    }
}

fn common_verdict(answers: Vec<Answer>) -> Result<Verdict, Failure> {
    for (rank, answer) in answers.iter().enumerate() {
        for (own, first) in answer.digests.iter().zip(&answers[0].digests) {
            let message = || format!("ranks 0 and {rank} hold different bits in their {}", own.what);
            Requirement::Guarantees.unless(own == first, message)?;
        }
    }
    Ok(answers.into_iter().map(|answer| answer.verdict).max_by_key(Verdict::grade).expect("there is a worker"))
}
