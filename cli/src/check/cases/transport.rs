//! The guarantees that a transport declares in its flags.

use super::Suite;
use super::collectives::{Scenario, USUAL, all_reduce, receives};
use crate::check::requirement::Requirement;
use crate::check::session::{NO_TIMEOUT, Session, Stop};
use crate::check::trial::{Array, Expected, Placement, Trial};
use crate::client::{self, DType, Group, Op, Place, Tensor, Value, status_name};
use opdock_sdk::abi::*;

type Body = fn(&mut Session) -> Result<(), Stop>;

pub fn add(suite: &mut Suite) {
    let cases: [(&str, u64, Body); 6] = [
        ("deterministic", OPDOCK_TRANSPORT_DETERMINISTIC, deterministic),
        ("wide_accumulation", OPDOCK_TRANSPORT_WIDE_ACCUMULATION, wide_accumulation),
        ("matches_tags", OPDOCK_TRANSPORT_MATCHES_TAGS, matches_tags),
        ("detects_mismatch", OPDOCK_TRANSPORT_DETECTS_MISMATCH, detects_mismatch),
        ("detects_failure", OPDOCK_TRANSPORT_DETECTS_FAILURE, detects_failure),
        ("times_out", OPDOCK_TRANSPORT_TIMES_OUT, times_out),
    ];
    for (name, flag, body) in cases {
        suite.add_on_ranks(format!("transport/{name}"), move |session| match &session.group {
            Some(group) if group.is_staged => Err(Stop::Skipped("the device has no transport".into())),
            Some(group) if group.guarantees(flag) => body(session),
            _ => Err(Stop::Skipped(format!("the transport does not declare {name}"))),
        });
    }
}

fn deterministic(session: &mut Session) -> Result<(), Stop> {
    let trial = all_reduce(USUAL, session.place, &mut session.random).citing(Requirement::Collectives);
    let (first, second) = (trial.run(session, Placement::Contiguous)?, trial.run(session, Placement::Contiguous)?);
    session.must_agree("sums", &first.of("output"));
    Ok(Requirement::Guarantees.unless(first == second, || "the same sum gave other bits the second time".into())?)
}

/// In bf16, 256 + 1 is 256. Each of three ranks holds the 256 once, so no order of adding is lucky.
fn wide_accumulation(session: &mut Session) -> Result<(), Stop> {
    let Place { rank, ranks, .. } = session.place;
    if ranks < 3 {
        return Err(Stop::Skipped("it needs three ranks".into()));
    }
    let term = |at: usize| if at % 3 == rank { 256.0 } else { f64::from(rank < 3) };
    let mut trial = Trial::new("all_reduce").citing(Requirement::Guarantees);
    trial.integer("reduction", OPDOCK_REDUCE_SUM);
    trial.input("input", &Array::from_fn(DType::BF16, &[48], term));
    trial.output("output", DType::BF16, &[48], [Expected::exactly(258.0); 48]);
    Ok(trial.run(session, Placement::Contiguous).map(drop)?)
}

/// Each rank sends tags 1 and 2 to the next, which asks for them in the other order.
fn matches_tags(session: &mut Session) -> Result<(), Stop> {
    let Place { rank, ranks, .. } = session.place;
    let [first, second] = [(); 2].map(|()| USUAL.draw(&mut session.random, 0, USUAL.count));
    let mut trial = Trial::new("send_receive").citing(Requirement::Guarantees);
    for (sent, received) in [(&first, &second), (&second, &first)] {
        trial.input("sends", sent);
        receives(&mut trial, "receives", USUAL.dtype, [received]);
    }
    trial.integers("send_peers", [(rank + 1) % ranks; 2]);
    trial.integers("send_tags", [1, 2]);
    trial.integers("receive_peers", [(rank + ranks - 1) % ranks; 2]);
    trial.integers("receive_tags", [2, 1]);
    Ok(trial.run(session, Placement::Contiguous).map(drop)?)
}

/// A failure ends its group, so these cases make their own.
fn own_group(session: &Session, name: &str, timeout_seconds: f64) -> client::Result<Group> {
    session.barrier(&session.host)?;
    Group::join(session.context.device(), session.place, name, timeout_seconds)
}

/// The status of an all-reduce, which a device may report only later.
fn status_of(
    session: &Session,
    group: &Group,
    Scenario { dtype, reduction, count, .. }: Scenario,
) -> client::Result<i32> {
    let data = Value::Tensor(Tensor::empty(&session.context, dtype, &[count as i64])?);
    let values = [
        ("group", Value::Group(group.clone())),
        ("input", data.clone()),
        ("output", data),
        ("reduction", Value::Integer(reduction)),
    ];
    let queued = Op::find("all_reduce")?.dispatch(&session.context, &values);
    Ok(queued.and(session.context.synchronize()).and(group.check()).map_or_else(|error| error.status(), |()| OPDOCK_OK))
}

/// No rank leaves its group before the others have their answer, since leaving is a failure of its own.
fn conclude(session: &Session, status: Option<i32>, expected: &[i32], when: &str) -> Result<(), Stop> {
    session.barrier(&session.host)?;
    let Some(status) = status.filter(|status| !expected.contains(status)) else { return Ok(()) };
    let message = format!("an all-reduce gave {} {when}, not {}", status_name(status), status_name(expected[0]));
    Err(Requirement::Guarantees.fail(message).into())
}

fn detects_mismatch(session: &mut Session) -> Result<(), Stop> {
    let group = own_group(session, "mismatch", NO_TIMEOUT)?;
    let dtype = if session.place.rank == 1 { DType::I32 } else { DType::F32 };
    let status = status_of(session, &group, Scenario { dtype, ..USUAL })?;
    conclude(session, Some(status), &[OPDOCK_MISMATCH], "when rank 1 had another dtype")
}

fn detects_failure(session: &mut Session) -> Result<(), Stop> {
    let group = own_group(session, "failure", NO_TIMEOUT)?;
    session.barrier(&session.host)?;
    let status = match session.place.rank {
        1 => group.abort().map(|()| None)?,
        _ => Some(status_of(session, &group, USUAL)?),
    };
    conclude(session, status, &[OPDOCK_PEER_FAILED, OPDOCK_ABORTED], "when rank 1 had aborted")
}

fn times_out(session: &mut Session) -> Result<(), Stop> {
    let group = own_group(session, "timeout", 1.0);
    if !session.on_every_rank(group.is_ok())? {
        return Err(Stop::Skipped("the ranks took longer to connect than the timeout of 1 s".into()));
    }
    let group = group?;
    let status = (session.place.rank != 1).then(|| status_of(session, &group, USUAL)).transpose()?;
    conclude(session, status, &[OPDOCK_TIMEOUT, OPDOCK_PEER_FAILED], "when rank 1 never came")
}
