//! Runs a trial once on the device, and finds the requirement that a failure breaks.

use super::image::Images;
use super::operands::{BadIndex, Operand, Trial};
use super::placement::Placement;
use super::verify::{Change, Results};
use crate::client::{Buffer, Context, Error, NewTensor, Op, Result, forbid_fallback};
use crate::client::{Scratch, ScratchContents, ScratchMisuse};
use crate::harness::backlog::Backlog;
use crate::harness::requirement::{Failure, Requirement};
use crate::harness::session::{Session, Stop};
use opdock_sdk::abi::*;
use std::sync::Arc;

/// What one call did.
struct Execution {
    before: Images,
    after: Vec<Vec<u8>>,
    /// The failure is the call's, or that of the wait for it.
    outcome: Result<Vec<NewTensor>>,
    scratch: Scratch,
    declined: bool,
    used_composite: bool,
}

/// The requirement that a failure really breaks, and the evidence to add to its message.
struct Cause {
    requirement: Requirement,
    evidence: String,
}

impl Trial {
    /// Makes the call, with the session's group if it has one, and checks everything about it.
    pub fn run(&self, session: &Session, placement: Placement) -> Result<Results, Failure> {
        let op = Op::find(self.op)?;
        let execution = self.execute(session, &op, placement, ScratchContents::Poison)?;
        if execution.declined {
            self.check_decline(session, &op, placement)?;
        }
        let mut results = self.check_outcome(&op, &execution);
        // All ranks make the further calls, or none. If the group has failed, the first failure has to do.
        if matches!(session.on_any_rank(results.is_err()), Ok(true))
            && let Ok(Some(cause)) = self.diagnose(session, &op, placement, &execution)
        {
            results = results.map_err(|failure| cause.requirement.fail(failure.message + &cause.evidence));
        }
        let results = results?;
        self.check_unchanged(&execution)?;
        check_scratch(&execution.scratch)?;
        Ok(results)
    }

    pub fn run_all(&self, session: &Session, placements: impl IntoIterator<Item = Placement>) -> Result<(), Stop> {
        for placement in placements {
            self.run(session, placement).map_err(|failure| match placement.remark(self) {
                Some(remark) => failure.requirement.blame(&remark, failure),
                None => failure,
            })?;
        }
        Ok(())
    }

    /// Makes the call several times, and fails unless each gives the same bits.
    pub fn run_repeatedly(&self, session: &Session, placement: Placement, times: usize) -> Result<(), Failure> {
        let first = self.run(session, placement)?;
        for _ in 1..times {
            let is_same = self.run(session, placement)? == first;
            Requirement::Repeatable.unless(is_same, || "the same call gave other bits than the first time".into())?;
        }
        Ok(())
    }

    fn check_outcome(&self, op: &Op, execution: &Execution) -> Result<Results, Failure> {
        match (&execution.outcome, self.bad_index) {
            (Ok(new_tensors), None) => execution.change(self).check_outputs(op, new_tensors),
            (Err(error), None) => Err(error.clone().into()),
            (Ok(_), Some(_)) => Err(self.requirement.fail("the call and the wait after it both succeeded")),
            (Err(error), Some(bad_index)) if error.status() == OPDOCK_OUT_OF_RANGE => match bad_index {
                BadIndex::ChangesNoWeight => Ok(Results::default()),
                BadIndex::StillGivesResults => execution.change(self).check_outputs(op, &[]),
            },
            (Err(error), Some(_)) => {
                let failure = Failure::from(error.clone());
                Err(self.requirement.fail(format!("expected OPDOCK_OUT_OF_RANGE, got {}", failure.message)))
            }
        }
    }

    fn check_unchanged(&self, execution: &Execution) -> Result<(), Failure> {
        let change = execution.change(self);
        if self.bad_index != Some(BadIndex::ChangesNoWeight) {
            return change.check_unchanged(|operand| operand.after.is_none());
        }
        // After a bad index, outputs may hold anything, but no weight may have changed.
        change.check_unchanged(|operand: &Operand| operand.before.is_some()).map_err(|mut failure| {
            if failure.requirement == Requirement::Inputs {
                failure.requirement = Requirement::BadIndex;
            }
            failure
        })
    }

    /// Fallback would cover up what the kernel wrote, so the call is made again without it.
    fn check_decline(&self, session: &Session, op: &Op, placement: Placement) -> Result<(), Failure> {
        let execution = without_fallback(|| self.execute(session, op, placement, ScratchContents::Poison))?;
        let was_refused = execution.outcome.as_ref().is_err_and(|error| error.status() == OPDOCK_UNSUPPORTED);
        if !was_refused || execution.used_composite {
            return Ok(());
        }
        let untouched = execution.change(self).check_unchanged(|_| true);
        untouched.map_err(|failure| Requirement::Decline.fail(format!("the kernel declined, yet {}", failure.message)))
    }

    /// Makes a failed call again in ever simpler ways. If it then works, the difference is the cause. If not, the
    /// contiguous call shows the cause best.
    fn diagnose(&self, session: &Session, op: &Op, placement: Placement, failed: &Execution) -> Result<Option<Cause>> {
        let retry = |placement, contents| -> Result<Results, Failure> {
            self.check_outcome(op, &self.execute(session, op, placement, contents)?)
        };
        let cause = |requirement, difference: &str| {
            Ok(Some(Cause { requirement, evidence: format!("; with {difference} the results are right") }))
        };
        if session.on_any_rank(failed.scratch.was_used())?
            && session.on_every_rank(retry(placement, ScratchContents::Zeros).is_ok())?
        {
            return cause(Requirement::Scratch, "scratch memory that starts as zeros and outlasts its free");
        }
        let mut contiguous_cause = None;
        for simpler in std::iter::successors(placement.simpler(), |simpler| simpler.placement.simpler()) {
            let results = retry(simpler.placement, ScratchContents::Poison);
            if session.on_every_rank(results.is_ok())? {
                return cause(simpler.requirement, simpler.difference);
            }
            if let (Placement::Contiguous, Err(Failure { requirement, .. })) = (simpler.placement, results) {
                contiguous_cause = Some(Cause { requirement, evidence: String::new() });
            }
        }
        Ok(contiguous_cause)
    }

    fn execute(
        &self,
        session: &Session,
        op: &Op,
        placement: Placement,
        contents: ScratchContents,
    ) -> Result<Execution> {
        let before = Images::new(self, placement);
        let buffers = before.upload(self, op, &session.context, |buffer| &before.buffers[buffer])?;
        let mut scratch = Scratch::new(&session.context, contents);
        let route_before = op.route_info(session.device())?;
        let outcome = if placement == Placement::Queued {
            self.call_on_busy_stream(session, op, &before, &buffers)
        } else {
            let call = self.prepare(op, session.group.as_ref(), &before.views, &buffers)?;
            let outcome = call.run_with_scratch(&session.context, Some(&mut scratch));
            // The descriptors are gone before the queued work runs.
            drop(call);
            and_wait(scratch.queued_failure().and(outcome), &session.context)
        };
        let route_after = op.route_info(session.device())?;
        Ok(Execution {
            before,
            after: buffers.iter().map(|buffer| buffer.read()).collect::<Result<_>>()?,
            outcome,
            scratch,
            declined: route_after.declined_calls > route_before.declined_calls,
            used_composite: route_after.composite_calls > route_before.composite_calls,
        })
    }

    /// Makes the call on buffers that hold rubbish until the stream's earlier work fills them from `buffers`. The
    /// stream's next work copies them back. Scratch memory is the device's own, since poisoning it would wait.
    fn call_on_busy_stream(
        &self,
        session: &Session,
        op: &Op,
        images: &Images,
        buffers: &[Arc<Buffer>],
    ) -> Result<Vec<NewTensor>> {
        let on_device =
            Vec::from_iter((0..buffers.len()).filter(|&at| !images.owner(self, at).argument(op).is_on_host));
        let mut late_buffers = buffers.to_vec();
        for &at in &on_device {
            late_buffers[at] = Arc::new(Buffer::holding(&session.context, &vec![0xff; buffers[at].bytes()])?);
        }
        let call = self.prepare(op, session.group.as_ref(), &images.views, &late_buffers)?;
        let stream = session.context.with_new_stream()?;
        let copy_all = |to: &[Arc<Buffer>], from: &[Arc<Buffer>]| {
            on_device.iter().try_for_each(|&at| to[at].queue_copy(&stream, 0, &from[at], 0..from[at].bytes()))
        };

        let backlog = Backlog::prepare(&stream)?;
        session.barrier()?;
        if session.group.as_ref().is_some_and(|group| !group.is_staged) {
            backlog.extend_for_transport()?;
        } else {
            backlog.extend()?;
        }
        copy_all(&late_buffers, buffers)?;
        let outcome = call.run(&stream);
        drop(call);
        let copied_back = copy_all(buffers, &late_buffers);
        and_wait(outcome.and_then(|made| copied_back.map(|()| made)), &stream)
    }
}

impl Execution {
    fn change<'a>(&'a self, trial: &'a Trial) -> Change<'a> {
        Change { trial, before: &self.before, after: &self.after }
    }
}

fn check_scratch(scratch: &Scratch) -> Result<(), Failure> {
    let message = match scratch.misuse()? {
        None => return Ok(()),
        Some(ScratchMisuse::NeverFreed { bytes }) => format!("{bytes} bytes of scratch memory were never freed"),
        Some(ScratchMisuse::BadFree) => "scratch_free was given a block twice, or one that is no scratch memory".into(),
        Some(ScratchMisuse::Overrun { bytes, past_the_end }) => {
            format!("memory was written {past_the_end} bytes past the end of {bytes} bytes of scratch memory")
        }
    };
    Err(Requirement::Scratch.fail(message))
}

/// Waits for the stream even after a failure, and gives the first of the two failures.
pub fn and_wait<T>(outcome: Result<T>, stream: &Context) -> Result<T> {
    let waited = stream.synchronize();
    let value = outcome?;
    waited.map(|()| value)
}

pub fn without_fallback<T>(work: impl FnOnce() -> Result<T, Error>) -> Result<T> {
    forbid_fallback(true)?;
    let outcome = work();
    forbid_fallback(false)?;
    outcome
}
