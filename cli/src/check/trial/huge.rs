//! Runs a trial as the last channels, or the last rows, of tensors with more than 2^31 elements.
//!
//! Channels and rows are independent, so the rest of each tensor stays as it was allocated and needs no reference.

use super::image::Images;
use super::placement::GUARD_BYTES;
use super::run::{Attempt, argument, without_fallback};
use super::{Operand, Placement, Trial};
use crate::check::requirement::{Failure, Requirement};
use crate::check::session::{Session, Stop};
use crate::client::{Buffer, Layout, Op, Taken, Tally};
use opdock_sdk::abi::{OPDOCK_STEP_REFUSED, OPDOCK_UNSUPPORTED};
use std::ops::Range;
use std::rc::Rc;

/// Of the largest tensor. In any layout, a good part of the trial's own then lies past 2^31.
const ELEMENTS: i64 = (1 << 31) + (1 << 28);

/// Where an operand's small buffer lies in its huge one.
struct Spread {
    layout: Layout,
    bytes: usize,
    /// A range of the small buffer, and its start in the huge one.
    pieces: Vec<(Range<usize>, usize)>,
}

impl Spread {
    /// `small` is dense, between two guard bands.
    fn new(small: &Layout, bytes: usize, growth: Option<(usize, i64)>) -> Self {
        let Some((dim, added)) = growth else {
            return Self { layout: small.clone(), bytes, pieces: vec![(0..bytes, 0)] };
        };
        let (count, step, mut layout) = (small.shape[dim], small.strides[dim], small.clone());
        layout.shape[dim] += added;
        for stride in layout.strides.iter_mut().filter(|stride| **stride > step) {
            *stride = *stride / count * (count + added);
        }
        let [run, gap] = [count, added].map(|count| (count * step) as usize * small.dtype.size());
        let (runs, end) = ((bytes - 2 * GUARD_BYTES) / run, bytes - GUARD_BYTES);
        let starts = (0..runs).map(|index| (GUARD_BYTES + index * run, (index + 1) * gap));
        let guards = [(0..GUARD_BYTES, 0), (end..bytes, end + runs * gap)];
        let pieces = starts.map(|(start, moved)| (start..start + run, start + moved)).chain(guards).collect();
        Self { layout, bytes: bytes + runs * gap, pieces }
    }
}

impl Trial {
    /// For dense placements, and at most one table.
    pub fn run_huge(mut self, session: &Session, placement: Placement) -> Result<(), Stop> {
        let tally = Tally::start(session.context.device())?;
        self.run(session, placement)?;
        if matches!(tally.route(None)?, Taken::Fallback(_)) {
            return Ok(());
        }
        let slices = self.operands.iter().filter_map(|operand| {
            Some(operand.shape.iter().product::<i64>() / operand.shape[self.growing_dimension(operand)?])
        });
        let added = ELEMENTS / slices.max().expect("an operand grows");
        for operand in self.operands.iter_mut().filter(|operand| matches!(operand.name, "indices" | "rows")) {
            operand.before.iter_mut().flatten().for_each(|row| *row += added as f64);
            operand.after.iter_mut().flatten().for_each(|row| row.value += added as f64);
        }
        let op = Op::find(self.op)?;
        let attempt = self.attempt_huge(session, &op, placement, added)?;
        if attempt
            .outcome
            .as_ref()
            .is_err_and(|error| matches!(error.status(), OPDOCK_UNSUPPORTED | OPDOCK_STEP_REFUSED))
        {
            return Err(Stop::Skipped("a kernel declines at this size".into()));
        }
        let checked = self.check_results(&op, &attempt).map(drop);
        let rest = || attempt.images.check_rest(&self, &attempt.after, |operand| operand.after.is_some());
        let blame = |Failure { message, .. }| {
            Requirement::Huge.fail(format!("{message}; that is with {added} more channels or rows in front"))
        };
        Ok(checked.and_then(|()| rest()).map_err(blame)?)
    }

    /// A table's rows, or else the channels of batch norm.
    fn growing_dimension(&self, operand: &Operand) -> Option<usize> {
        if self.operands.iter().any(|operand| operand.is_table) {
            return operand.is_table.then_some(0);
        }
        operand.dtype.is_float().then_some(usize::from(operand.shape.len() > 1))
    }

    fn attempt_huge(&self, session: &Session, op: &Op, placement: Placement, added: i64) -> Result<Attempt, Stop> {
        let images = Images::new(self, placement);
        let spread = |(operand, (buffer, layout)): (&Operand, &(usize, Layout))| {
            Spread::new(layout, images.buffers[*buffer].len(), self.growing_dimension(operand).map(|dim| (dim, added)))
        };
        let spreads: Vec<_> = self.operands.iter().zip(&images.views).map(spread).collect();
        session.needs_memory(spreads.iter().map(|spread| spread.bytes).sum())?;
        let mut buffers = Vec::new();
        for ((operand, spread), image) in self.operands.iter().zip(&spreads).zip(&images.buffers) {
            let buffer = match argument(op, operand).on_host {
                true => Buffer::new(&session.host, spread.bytes)?,
                false => session.huge_buffer(spread.bytes)?,
            };
            spread.pieces.iter().try_for_each(|(piece, start)| buffer.write(*start, &image[piece.clone()]))?;
            buffers.push(Rc::new(buffer));
        }
        let views = Vec::from_iter(spreads.iter().map(|spread| spread.layout.clone()).enumerate());
        let values = self.arguments(session, op, &views, &buffers)?;
        let outcome = without_fallback(|| op.dispatch(&session.context, &values))?;
        let outcome = session.context.synchronize().and(outcome);
        let mut after = images.buffers.clone();
        for ((spread, buffer), image) in spreads.iter().zip(&buffers).zip(&mut after) {
            spread.pieces.iter().try_for_each(|(piece, start)| buffer.read_into(*start, &mut image[piece.clone()]))?;
        }
        Ok(Attempt { images, after, outcome, declined: false, used_composite: false })
    }
}
