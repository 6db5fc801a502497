//! Runs a trial on the device, and finds the requirement that a failure breaks.

use super::image::{Images, check_values};
use super::{Operand, Placement, Trial};
use crate::check::requirement::{Failure, Requirement};
use crate::check::session::{Backlog, Session};
use crate::client::{Argument, Buffer, Context, Error, Layout, Op, Tensor, Value, debug_set};
use opdock::capi::*;
use opdock_sdk::abi::*;
use std::rc::Rc;

/// What one call did.
pub struct Attempt {
    pub images: Images,
    pub after: Vec<Vec<u8>>,
    /// The `new tensor` outputs, or the failure of the call or of the wait for it.
    pub outcome: Result<Vec<(usize, Tensor)>, Error>,
    pub declined: bool,
    pub used_composite: bool,
}

/// The values of a call's outputs.
#[derive(PartialEq)]
pub struct Results(Vec<(&'static str, Vec<f64>)>);

impl Results {
    pub fn of(&self, name: &str) -> Vec<f64> {
        self.0.iter().filter(|output| output.0 == name).flat_map(|output| output.1.clone()).collect()
    }
}

impl Trial {
    pub fn run(&self, session: &Session, placement: Placement) -> Result<Results, Failure> {
        let op = Op::find(self.op)?;
        let attempt = self.attempt(session, &op, placement)?;
        if attempt.declined {
            self.check_decline(session, &op, placement)?;
        }
        let results = self.check_results(&op, &attempt);
        let cause = match session.on_every_rank(results.is_ok()) {
            Ok(false) => self.diagnose(session, &op, placement),
            _ => None,
        };
        let results = results.map_err(|failure| match cause {
            Some((requirement, remark)) => requirement.fail(failure.message + &remark),
            None => failure,
        })?;
        // After a bad index, outputs may hold anything, but no weight may have changed.
        let may_change =
            |operand: &Operand| operand.after.is_some() && !(self.is_out_of_range && operand.before.is_some());
        attempt.images.check_rest(self, &attempt.after, may_change).map_err(|failure| match failure.requirement {
            Requirement::Inputs if self.is_out_of_range => Requirement::BadIndex.fail(failure.message),
            _ => failure,
        })?;
        Ok(results)
    }

    pub(super) fn check_results(&self, op: &Op, attempt: &Attempt) -> Result<Results, Failure> {
        let made = match (&attempt.outcome, self.is_out_of_range) {
            (Ok(made), false) => made,
            (Err(error), true) if error.status() == OPDOCK_OUT_OF_RANGE => return Ok(Results(Vec::new())),
            (Err(error), false) => return Err(error.clone().into()),
            (Ok(_), true) => return Err(self.requirement.fail("the call and the wait after it both succeeded")),
            (Err(error), true) => {
                let failure = Failure::from(error.clone());
                return Err(self.requirement.fail(format!("expected OPDOCK_OUT_OF_RANGE, got {}", failure.message)));
            }
        };
        let mut results = Vec::new();
        for (index, operand) in self.operands.iter().enumerate().filter(|(_, operand)| operand.after.is_some()) {
            let bytes = if argument(op, operand).access == OPDOCK_ACCESS_NEW {
                self.check_new_output(op, operand, made)?
            } else {
                attempt.images.check_output(self, index, &attempt.after)?
            };
            let values = bytes.chunks(operand.dtype.size()).filter_map(|element| operand.dtype.decode(element));
            results.push((operand.name, values.collect()));
        }
        Ok(Results(results))
    }

    fn check_new_output(&self, op: &Op, operand: &Operand, made: &[(usize, Tensor)]) -> Result<Vec<u8>, Failure> {
        let Operand { name, dtype, shape, .. } = operand;
        let Some((_, tensor)) = made.iter().find(|(index, _)| op.arguments[*index].name == *name) else {
            return Err(Requirement::Written.fail(format!("'{name}' was not made")));
        };
        let layout = tensor.layout();
        self.requirement.unless((&layout.dtype, &layout.shape) == (dtype, shape), || {
            format!("'{name}' is {}{:?} but should be {dtype}{shape:?}", layout.dtype, layout.shape)
        })?;
        let bytes = tensor.read()?;
        check_values(self, operand, &bytes, None).map(|()| bytes)
    }

    /// Fallback would cover up what the kernel wrote, so the call is made again without it.
    fn check_decline(&self, session: &Session, op: &Op, placement: Placement) -> Result<(), Failure> {
        let attempt = without_fallback(|| self.attempt(session, op, placement))??;
        let nothing_else_ran = attempt.outcome.is_err_and(|error| error.status() == OPDOCK_UNSUPPORTED);
        if !nothing_else_ran || attempt.used_composite {
            return Ok(());
        }
        let untouched = attempt.images.check_rest(self, &attempt.after, |_| false);
        untouched.map_err(|failure| Requirement::Decline.fail(format!("the kernel declined, yet {}", failure.message)))
    }

    /// Makes a failed call again with its tensors placed more and more simply. If it then works, the difference is the
    /// cause. If not, the plain call shows the cause best.
    fn diagnose(&self, session: &Session, op: &Op, mut placement: Placement) -> Option<(Requirement, String)> {
        let mut cause = None;
        while let Some((simpler, requirement, difference)) = placement.simpler() {
            let results = self.attempt(session, op, simpler).and_then(|attempt| self.check_results(op, &attempt));
            if session.on_every_rank(results.is_ok()).ok()? {
                return Some((requirement, format!("; with {difference} the results are right")));
            }
            if simpler == Placement::Contiguous {
                cause = results.err().map(|failure| (failure.requirement, String::new()));
            }
            placement = simpler;
        }
        cause
    }

    fn attempt(&self, session: &Session, op: &Op, placement: Placement) -> Result<Attempt, Failure> {
        let images = Images::new(self, placement);
        let queued = placement == Placement::Queued;
        let mut buffers = Vec::new();
        // The buffers of a queued call hold rubbish until the stream's earlier work fills them from their twins.
        let mut twins = Vec::new();
        for (index, image) in images.buffers.iter().enumerate() {
            let owner = images.views.iter().position(|view| view.0 == index).expect("each buffer has an operand");
            let on_host = argument(op, &self.operands[owner]).on_host;
            let context = if on_host { &session.host } else { &session.context };
            let mut buffer = Rc::new(Buffer::holding(context, image)?);
            if queued && !on_host {
                twins.push((index, buffer));
                buffer = Rc::new(Buffer::holding(context, &vec![0xff; image.len()])?);
            }
            buffers.push(buffer);
        }
        let values = self.arguments(session, op, &images.views, &buffers)?;
        let context = if queued { session.context.with_new_stream()? } else { session.context.clone() };
        let _backlog = queued.then(|| Backlog::queue(&context)).transpose()?;
        for (index, twin) in &twins {
            buffers[*index].queue_copy(&context, 0, twin, 0..images.buffers[*index].len())?;
        }
        let route_before = op.route(context.device())?;
        let outcome = op.dispatch(&context, &values);
        let route = op.route(context.device())?;
        let outcome = finish(&context, outcome, &twins, &mut buffers, &images);
        Ok(Attempt {
            images,
            after: buffers.iter().map(|buffer| buffer.read()).collect::<Result<_, _>>()?,
            outcome,
            declined: route.declined_calls > route_before.declined_calls,
            used_composite: route.composite_calls > route_before.composite_calls,
        })
    }

    pub(super) fn arguments(
        &self,
        session: &Session,
        op: &Op,
        views: &[(usize, Layout)],
        buffers: &[Rc<Buffer>],
    ) -> Result<Vec<(&'static str, Value)>, Error> {
        let mut values = self.values.clone();
        values.extend(session.group_argument());
        for (operand, (buffer, layout)) in self.operands.iter().zip(views) {
            let (argument, tensor) = (argument(op, operand), Tensor::new(buffers[*buffer].clone(), layout.clone())?);
            match values.iter_mut().find(|value| value.0 == operand.name) {
                Some((_, Value::Tensors(list))) => list.push(tensor),
                _ if argument.access == OPDOCK_ACCESS_NEW => {}
                _ if argument.value_type == OPDOCK_TYPE_TENSOR => values.push((operand.name, Value::Tensor(tensor))),
                _ => values.push((operand.name, Value::Tensors(vec![tensor]))),
            }
        }
        Ok(values)
    }
}

pub fn without_fallback<T>(work: impl FnOnce() -> T) -> Result<T, Error> {
    debug_set(OPDOCK_DEBUG_FORBID_FALLBACK, "*")?;
    let outcome = work();
    debug_set(OPDOCK_DEBUG_FORBID_FALLBACK, "").map(|()| outcome)
}

/// Waits for a call. The results of a queued one are those that the stream's next work sees.
fn finish<T>(
    context: &Context,
    outcome: Result<T, Error>,
    twins: &[(usize, Rc<Buffer>)],
    buffers: &mut [Rc<Buffer>],
    images: &Images,
) -> Result<T, Error> {
    let copied = twins
        .iter()
        .try_for_each(|(index, twin)| twin.queue_copy(context, 0, &buffers[*index], 0..images.buffers[*index].len()));
    let waited = context.synchronize();
    twins.iter().for_each(|(index, twin)| buffers[*index] = twin.clone());
    outcome.and_then(|made| copied.and(waited).map(|()| made))
}

pub fn argument<'a>(op: &'a Op, operand: &Operand) -> &'a Argument {
    op.arguments.iter().find(|argument| argument.name == operand.name).expect("a trial names its operator's arguments")
}
