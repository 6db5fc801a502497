//! Gives each case to workers that are fit for it, and stops repeating faults that take long to show.

use super::Arguments;
use super::cases::{self, Case};
use super::requirement::{Failure, Requirement};
use super::team::Team;
use super::verdict::Verdict;
use crate::client::Identity;

/// In one topic. Each costs a whole timeout, and a topic can have over a hundred cases.
const MAX_HANGS: usize = 3;

pub struct Runner<'a> {
    arguments: &'a Arguments,
    target: &'a str,
    /// `None` until the adapter has loaded.
    pub device: Option<Identity>,
    /// One worker alone, and the ranks of a group.
    crews: [Crew; 2],
    /// The topic of each case that hung.
    hangs: Vec<String>,
}

#[derive(Default)]
enum Crew {
    #[default]
    Absent,
    Ready(Team),
    /// The workers failed before they could run this case.
    CannotStart(String),
}

impl<'a> Runner<'a> {
    pub fn new(arguments: &'a Arguments, target: &'a str) -> Self {
        Self { arguments, target, device: None, crews: Default::default(), hangs: Vec::new() }
    }

    pub fn run(&mut self, case: &Case) -> std::io::Result<Verdict> {
        let topic = cases::topic(&case.name);
        if self.hangs.iter().filter(|hung| *hung == topic).count() >= MAX_HANGS {
            return Ok(Verdict::Skipped(format!("not run, since {MAX_HANGS} cases of {topic} hung")));
        }
        let crew = &mut self.crews[usize::from(case.needs_group)];
        if let Crew::CannotStart(first) = crew {
            return Ok(Verdict::Skipped(format!("not run, since {first} could not start")));
        }
        let mut team = match std::mem::take(crew) {
            Crew::Ready(team) => team,
            _ => {
                let ranks = if case.needs_group { self.arguments.ranks as usize } else { 1 };
                let mut team = Team::spawn(self.arguments, self.target, ranks)?;
                match team.greet() {
                    Ok(device) => self.device = Some(device),
                    Err(failure) => {
                        *crew = Crew::CannotStart(case.name.clone());
                        return Ok(Verdict::Failed(failure));
                    }
                }
                team
            }
        };
        let mut verdict = team.run(&case.name);
        if case.name == cases::EXIT {
            verdict = team.see_off().map_or_else(Verdict::Failed, |()| verdict);
        } else if is_fit_for_more(case, &verdict) {
            *crew = Crew::Ready(team);
        }
        if matches!(verdict, Verdict::Failed(Failure { requirement: Requirement::NoHang, .. })) {
            self.hangs.push(topic.into());
        }
        Ok(verdict)
    }

    pub fn finish(self) -> Option<Identity> {
        for crew in self.crews {
            if let Crew::Ready(team) = crew {
                team.dismiss();
            }
        }
        self.device
    }
}

/// A device's error may be sticky, and the ranks of a group may no longer be in step.
fn is_fit_for_more(case: &Case, verdict: &Verdict) -> bool {
    use Requirement::*;
    let Verdict::Failed(Failure { requirement, .. }) = verdict else { return true };
    !case.needs_group && !matches!(requirement, NoCrash | NoHang | Succeeds | OutOfMemory | BadIndex | Huge)
}
