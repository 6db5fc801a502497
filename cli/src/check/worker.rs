//! The process that loads the adapter and runs cases, so that a crash or a hang cannot end the run.
//!
//! Its standard input is a socket. It sends a `Ready`, then an `Answer` for each `Request`, as lines of JSON.

use super::settings::Settings;
use super::verdict::Verdict;
use crate::client::{Device, Identity, Member, Op, PRIMITIVES, Result, Route, forbid_fallback, silence_warnings};
use crate::harness::{Case, Digest, Failure, Requirement, Session, Stop, topic};
use crate::output::Outcome;
use crate::{cases, ranks};
use serde::{Deserialize, Serialize};
use std::ffi::OsString;
use std::io::{Write, stdin};
use std::process::ExitCode;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    member: Member,
    #[command(flatten)]
    settings: Settings,
    target: OsString,
}

#[derive(Serialize, Deserialize)]
pub struct Request {
    pub case: String,
    /// It is skipped if the library makes its operator of the device's primitives.
    pub is_optional: bool,
}

pub type Ready = Result<Identity, Failure>;

#[derive(Serialize, Deserialize)]
pub struct Answer {
    pub verdict: Verdict,
    pub digests: Vec<Digest>,
}

pub fn main(arguments: Arguments) -> Outcome {
    let socket = ranks::socket()?;
    let send = |line: String| writeln!(&socket, "{line}");
    silence_warnings()?;
    let opened = open(&arguments);
    let ready: Ready = opened.as_ref().map(|session| session.device().identity()).map_err(Clone::clone);
    send(serde_json::to_string(&ready)?)?;
    let Ok(mut session) = opened else {
        // The parent ends this process. If it left now, that could pass for a crash.
        stdin().lines().next();
        return Ok(ExitCode::FAILURE);
    };
    let cases = cases::all().cases;
    for line in stdin().lines() {
        let Request { case: name, is_optional } = serde_json::from_str(&line?)?;
        let case = cases.iter().find(|case| case.name == name).ok_or("no such case")?;
        // A case draws the same data whatever ran before it.
        let seed = name.bytes().fold(arguments.settings.seed, |seed, byte| seed.wrapping_mul(131) ^ u64::from(byte));
        session.random.seed(seed);
        let verdict = run(case, is_optional, &mut session).unwrap_or_else(|error| Verdict::Failed(error.into()));
        send(serde_json::to_string(&Answer { verdict, digests: std::mem::take(&mut session.digests) })?)?;
    }
    Ok(ExitCode::SUCCESS)
}

fn open(Arguments { member, settings, target }: &Arguments) -> Result<Session, Failure> {
    let device = Device::open(target).and_then(|device| device.for_rank(member.rank));
    let device = device.map_err(|error| Requirement::Loads.fail(error.to_string()))?;
    forbid_fallback(false)?;
    Ok(Session::join(&device, *member, settings.timeout)?)
}

fn is_made_of_primitives(case: &Case, device: &Device) -> Result<bool> {
    let Ok(op) = Op::find(topic(&case.name)) else { return Ok(false) };
    let is_composite = !op.is_collective() && op.route_info(device)?.route == Route::Composite;
    Ok(is_composite && device.primitives()? == PRIMITIVES)
}

fn run(case: &Case, is_optional: bool, session: &mut Session) -> Result<Verdict> {
    if is_optional && is_made_of_primitives(case, session.device())? {
        return Ok(Verdict::Skipped("a composite is only sampled; --case runs the rest".into()));
    }
    session.forget_routes()?;
    Ok(match (case.body)(session) {
        Ok(()) => session.route_taken()?.into(),
        Err(Stop::Skipped(reason)) => Verdict::Skipped(reason),
        Err(Stop::Failed(failure)) => Verdict::Failed(failure),
    })
}
