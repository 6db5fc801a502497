//! Worker processes, one for each rank, and what became of a case on them.

use super::Arguments;
use super::requirement::{Failure, Requirement};
use super::verdict::Verdict;
use super::worker::{Answer, Greeting};
use crate::client::{Identity, Place};
use serde::de::DeserializeOwned;
use std::io::{self, BufRead, BufReader, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::process::Child;
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

/// How long the other ranks get to show the cause of one rank's error, and idle workers get to exit.
const GRACE: Duration = Duration::from_secs(1);

pub struct Team {
    workers: Vec<(Child, UnixStream)>,
    /// A rank and its line, or `None` when it has gone.
    lines: Receiver<(usize, Option<String>)>,
    timeout: Duration,
}

impl Team {
    pub fn spawn(arguments: &Arguments, target: &str, ranks: usize) -> io::Result<Self> {
        let (sender, lines) = channel();
        let mut team = Self { workers: Vec::new(), lines, timeout: arguments.timeout };
        let job = fastrand::u64(..);
        for rank in 0..ranks {
            let words = [&arguments.seed.to_string(), "--", target];
            let (child, ours) = crate::ranks::spawn("check-worker", Place { job, rank, ranks }, &words)?;
            let (reader, sender) = (BufReader::new(ours.try_clone()?), sender.clone());
            team.workers.push((child, ours));
            std::thread::spawn(move || {
                let mut lines = reader.lines().map_while(Result::ok).map(Some).chain([None]);
                lines.try_for_each(|line| sender.send((rank, line)))
            });
        }
        Ok(team)
    }

    /// Waits until every worker has loaded the adapter and joined the others.
    pub fn greet(&mut self) -> Result<Identity, Failure> {
        Ok(self.gather(|greeting: Greeting| greeting)?.swap_remove(0))
    }

    pub fn run(&mut self, case: &str) -> Verdict {
        for (_, socket) in &mut self.workers {
            // A worker that has gone shows when its answer is due.
            let _ = writeln!(socket, "{case}");
        }
        let passed = |answer: Answer| match answer.verdict {
            Verdict::Failed(failure) => Err(failure),
            _ => Ok(answer),
        };
        self.gather(passed).and_then(agreed_verdict).unwrap_or_else(Verdict::Failed)
    }

    /// One reply from each rank, or the failure that best explains why not.
    fn gather<M: DeserializeOwned, T>(&mut self, read: impl Fn(M) -> Result<T, Failure>) -> Result<Vec<T>, Failure> {
        let mut replies: Vec<Option<Result<T, Failure>>> = self.workers.iter().map(|_| None).collect();
        let mut deadline = Instant::now() + self.timeout;
        let mut first_error = None;
        while let Some(waiting) = replies.iter().position(Option::is_none) {
            let Ok((rank, line)) = self.lines.recv_timeout(deadline.saturating_duration_since(Instant::now())) else {
                let hang = Requirement::NoHang.fail(format!("there was no answer within {:?}", self.timeout));
                return Err(first_error.unwrap_or_else(|| self.on_rank(waiting, hang)));
            };
            let message = line.and_then(|line| serde_json::from_str(&line).ok());
            let reply = message.ok_or_else(|| self.crash(rank)).and_then(&read).map_err(|it| self.on_rank(rank, it));
            match &reply {
                // It may only be the echo of another rank's trouble.
                Err(failure) if failure.requirement == Requirement::Succeeds => {
                    first_error.get_or_insert_with(|| failure.clone());
                    deadline = deadline.min(Instant::now() + GRACE);
                }
                Err(failure) => return Err(failure.clone()),
                Ok(_) => {}
            }
            replies[rank] = Some(reply);
        }
        first_error.map_or_else(|| replies.into_iter().flatten().collect(), Err)
    }

    fn on_rank(&self, rank: usize, failure: Failure) -> Failure {
        match self.workers.len() {
            1 => failure,
            ranks => failure.requirement.fail(format!("on rank {rank} of {ranks}, {}", failure.message)),
        }
    }

    fn crash(&mut self, rank: usize) -> Failure {
        let child = &mut self.workers[rank].0;
        // A process that is already ending keeps its own status.
        let ending = child.kill().and_then(|()| child.wait()).map_or_else(|it| it.to_string(), |it| it.to_string());
        Requirement::NoCrash.fail(format!("the process ended with {ending}"))
    }

    /// Fails unless a lone worker exits cleanly.
    pub fn see_off(mut self) -> Result<(), Failure> {
        let ((child, socket), deadline) = (&mut self.workers[0], Instant::now() + self.timeout);
        let _ = socket.shutdown(Shutdown::Write);
        while Instant::now() < deadline {
            if let Ok(Some(status)) = child.try_wait() {
                return Requirement::NoCrash.unless(status.success(), || format!("the process ended with {status}"));
            }
            std::thread::sleep(Duration::from_millis(5));
        }
        Err(Requirement::NoHang.fail(format!("the process did not exit within {:?}", self.timeout)))
    }

    /// Lets idle workers exit by themselves, so that profilers and traces can finish their files.
    pub fn dismiss(self) {
        self.workers.iter().for_each(|(_, socket)| drop(socket.shutdown(Shutdown::Write)));
        self.workers.iter().for_each(|_| drop(self.lines.recv_timeout(GRACE)));
    }
}

fn agreed_verdict(answers: Vec<Answer>) -> Result<Verdict, Failure> {
    for (rank, answer) in answers.iter().enumerate() {
        if let Some(((what, _), _)) = answer.agreed.iter().zip(&answers[0].agreed).find(|(own, first)| own != first) {
            return Err(Requirement::Guarantees.fail(format!("ranks 0 and {rank} hold different bits in their {what}")));
        }
    }
    Ok(answers.into_iter().map(|answer| answer.verdict).max_by_key(Verdict::severity).expect("a team has a worker"))
}

impl Drop for Team {
    fn drop(&mut self) {
        self.workers.iter_mut().for_each(|(child, _)| drop(child.kill()));
        self.workers.iter_mut().for_each(|(child, _)| drop(child.wait()));
    }
}
