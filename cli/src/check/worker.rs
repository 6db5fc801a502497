//! The process that loads the adapter and runs cases, so that a crash or a hang cannot end the run.
//!
//! Its standard input is a socket. It sends a `Greeting`, then an `Answer` for each case that is named to it, as lines
//! of JSON.

use super::cases::{self, Case};
use super::requirement::{Failure, Requirement};
use super::session::{NO_TIMEOUT, Session, Stop};
use super::verdict::Verdict;
use crate::Outcome;
use crate::client::{Context, Device, Group, Place, Result, Tally, debug_set, silence_warnings};
use opdock::capi::OPDOCK_DEBUG_FORBID_FALLBACK;
use serde::{Deserialize, Serialize};
use std::io::{BufRead, Write, stdin};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::process::ExitCode;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    place: Place,
    seed: u64,
    target: String,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Subject {
    pub device: String,
    pub description: String,
    pub adapter: String,
}

pub type Greeting = Result<Subject, Failure>;

#[derive(Serialize, Deserialize)]
pub struct Answer {
    pub verdict: Verdict,
    pub agreed: Vec<(String, u64)>,
}

pub fn main(arguments: Arguments) -> Outcome {
    let socket = UnixStream::from(stdin().as_fd().try_clone_to_owned()?);
    let send = |line: String| writeln!(&socket, "{line}");
    silence_warnings()?;
    let opened = Device::open(&arguments.target).and_then(|device| device.for_rank(arguments.place.rank));
    let greeting: Greeting = opened.as_ref().map(describe).map_err(|error| Requirement::Loads.fail(error.to_string()));
    send(serde_json::to_string(&greeting)?)?;
    let Ok(device) = opened else { return Ok(ExitCode::FAILURE) };
    debug_set(OPDOCK_DEBUG_FORBID_FALLBACK, "")?;
    let mut session = Session {
        context: Context::new(&device),
        host: Context::host()?,
        group: None,
        place: arguments.place,
        random: fastrand::Rng::with_seed(0),
        agreed: Vec::new(),
    };
    let suite = cases::all();
    for name in stdin().lock().lines() {
        let name = name?;
        let case = suite.iter().find(|case| case.name == name).ok_or("no such case")?;
        // A case draws the same data whatever ran before it.
        session.random.seed(name.bytes().fold(arguments.seed, |seed, byte| seed.wrapping_mul(131) ^ u64::from(byte)));
        let verdict = run(case, &mut session).unwrap_or_else(|error| Verdict::Failed(error.into()));
        send(serde_json::to_string(&Answer { verdict, agreed: std::mem::take(&mut session.agreed) })?)?;
    }
    Ok(ExitCode::SUCCESS)
}

fn describe(device: &Device) -> Subject {
    Subject { device: device.name.clone(), description: device.description.clone(), adapter: device.adapter.clone() }
}

fn run(case: &Case, session: &mut Session) -> Result<Verdict> {
    let device = session.context.device().clone();
    if case.needs_group && session.group.is_none() {
        session.group = Some(Group::join(&device, session.place, "cases", NO_TIMEOUT)?);
    }
    let tally = Tally::start(&device)?;
    Ok(match (case.body)(session) {
        Err(Stop::Failed(failure)) => Verdict::Failed(failure),
        Err(Stop::Skipped(reason)) => Verdict::Skipped(reason),
        Ok(()) => tally.route(session.group.as_ref())?.into(),
    })
}
