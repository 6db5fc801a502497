//! The process that loads the adapter and runs cases, so that a crash or a hang cannot end the run.
//!
//! Its standard input is a socket. It sends a `Greeting`, then an `Answer` for each case that is named to it, as lines
//! of JSON.

use super::cases::{self, Case};
use super::requirement::{Failure, Requirement};
use super::session::{NO_TIMEOUT, Session, Stop};
use super::verdict::Verdict;
use crate::Outcome;
use crate::client::{Context, Device, Group, Identity, Place, Result, Tally, debug_set, silence_warnings};
use opdock::capi::OPDOCK_DEBUG_FORBID_FALLBACK;
use serde::{Deserialize, Serialize};
use std::io::{Write, stdin};
use std::process::ExitCode;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    place: Place,
    seed: u64,
    target: String,
}

pub type Greeting = Result<Identity, Failure>;

#[derive(Serialize, Deserialize)]
pub struct Answer {
    pub verdict: Verdict,
    pub agreed: Vec<(String, u64)>,
}

pub fn main(arguments: Arguments) -> Outcome {
    let socket = crate::ranks::socket()?;
    let send = |line: String| writeln!(&socket, "{line}");
    silence_warnings()?;
    let opened = open(&arguments);
    let greeting: Greeting = opened.as_ref().map(|session| session.context.device().identity()).map_err(Clone::clone);
    send(serde_json::to_string(&greeting)?)?;
    let Ok(mut session) = opened else {
        // The team ends this process. If it left now, that could pass for a crash.
        stdin().lines().next();
        return Ok(ExitCode::FAILURE);
    };
    let suite = cases::all();
    for name in stdin().lines() {
        let name = name?;
        let case = suite.iter().find(|case| case.name == name).ok_or("no such case")?;
        // A case draws the same data whatever ran before it.
        session.random.seed(name.bytes().fold(arguments.seed, |seed, byte| seed.wrapping_mul(131) ^ u64::from(byte)));
        let verdict = run(case, &mut session).unwrap_or_else(|error| Verdict::Failed(error.into()));
        send(serde_json::to_string(&Answer { verdict, agreed: std::mem::take(&mut session.agreed) })?)?;
    }
    Ok(ExitCode::SUCCESS)
}

fn open(Arguments { place, target, .. }: &Arguments) -> Result<Session, Failure> {
    let device = Device::open(target).and_then(|device| device.for_rank(place.rank));
    let device = device.map_err(|error| Requirement::Loads.fail(error.to_string()))?;
    debug_set(OPDOCK_DEBUG_FORBID_FALLBACK, "")?;
    Ok(Session {
        context: Context::new(&device),
        host: Context::host()?,
        group: (place.ranks > 1).then(|| Group::join(&device, *place, "cases", NO_TIMEOUT)).transpose()?,
        place: *place,
        random: fastrand::Rng::with_seed(0),
        agreed: Vec::new(),
    })
}

fn run(case: &Case, session: &mut Session) -> Result<Verdict> {
    let tally = Tally::start(session.context.device())?;
    Ok(match (case.body)(session) {
        Err(Stop::Failed(failure)) => Verdict::Failed(failure),
        Err(Stop::Skipped(reason)) => Verdict::Skipped(reason),
        Ok(()) => tally.route(session.group.as_ref())?.into(),
    })
}
