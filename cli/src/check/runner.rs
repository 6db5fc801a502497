//! Gives each case to workers that are fit for it, and stops repeating faults that take long to show.

use super::settings::Settings;
use super::verdict::Verdict;
use super::worker::Request;
use super::workers::Workers;
use crate::cases;
use crate::client::Identity;
use crate::harness::{Case, Requirement, topic};
use std::collections::HashMap;
use std::ffi::OsStr;

/// In one topic. Each costs a whole timeout, and a topic can have over a hundred cases.
const MAX_HANGS: usize = 3;

/// After one of these a device's error may be sticky, or its memory gone.
const SPOILS_THE_PROCESS: &[Requirement] = {
    use Requirement::*;
    &[
        NoCrash,
        NoHang,
        Succeeds,
        Threads,
        OutOfMemory,
        BadIndex,
        IndexRange,
        Huge,
        OtherDevices,
        Leaks,
        Large,
        ReportedOnce,
        Reads,
    ]
};

pub struct Runner<'a> {
    target: &'a OsStr,
    settings: Settings,
    /// `None` until the adapter has loaded.
    device: Option<Identity>,
    /// For the cases of one process.
    alone: State,
    /// For the cases of a group.
    ranks: State,
    hangs_by_topic: HashMap<String, usize>,
}

#[derive(Default)]
enum State {
    #[default]
    NotRunning,
    Ready(Workers),
    /// They failed before they could run the case of this name.
    CannotStart(String),
}

impl<'a> Runner<'a> {
    pub fn new(target: &'a OsStr, settings: Settings) -> Self {
        Self {
            target,
            settings,
            device: None,
            alone: State::NotRunning,
            ranks: State::NotRunning,
            hangs_by_topic: HashMap::new(),
        }
    }

    pub fn has_loaded_the_adapter(&self) -> bool {
        self.device.is_some()
    }

    /// `is_optional` is as in `Request`.
    pub fn run(&mut self, case: &Case, is_optional: bool) -> std::io::Result<Verdict> {
        let topic = topic(&case.name);
        let hangs = self.hangs_by_topic.entry(topic.into()).or_default();
        if *hangs >= MAX_HANGS {
            return Ok(Verdict::Skipped(format!("not run, since {MAX_HANGS} cases of {topic} hung")));
        }
        let state = if case.needs_group { &mut self.ranks } else { &mut self.alone };
        let mut workers = match std::mem::take(state) {
            State::Ready(workers) => workers,
            State::CannotStart(first) => {
                let verdict = Verdict::Skipped(format!("not run, since {first} could not start"));
                *state = State::CannotStart(first);
                return Ok(verdict);
            }
            State::NotRunning => {
                let count = if case.needs_group { self.settings.ranks as usize } else { 1 };
                let mut workers = Workers::spawn(self.target, self.settings, count)?;
                match workers.wait_until_ready() {
                    Ok(device) => self.device = Some(device),
                    Err(failure) => {
                        *state = State::CannotStart(case.name.clone());
                        return Ok(Verdict::Failed(failure));
                    }
                }
                workers
            }
        };
        let mut verdict = workers.run(&Request { case: case.name.clone(), is_optional });
        if case.name == cases::adapter::EXIT {
            if let Err(failure) = workers.wait_for_clean_exit() {
                verdict = Verdict::Failed(failure);
            }
        } else if leaves_workers_fit(case, &verdict) {
            *state = State::Ready(workers);
        }
        if verdict.failure().is_some_and(|failure| failure.requirement == Requirement::NoHang) {
            *hangs += 1;
        }
        Ok(verdict)
    }

    /// Ends the workers, and gives the device that they ran on.
    pub fn finish(self) -> Option<Identity> {
        for state in [self.alone, self.ranks] {
            if let State::Ready(workers) = state {
                workers.let_exit();
            }
        }
        self.device
    }
}

fn leaves_workers_fit(case: &Case, verdict: &Verdict) -> bool {
    let Some(failure) = verdict.failure() else { return true };
    // After any failure, the ranks of a group may no longer be in step.
    !case.needs_group && !SPOILS_THE_PROCESS.contains(&failure.requirement)
}
