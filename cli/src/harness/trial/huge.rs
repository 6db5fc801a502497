//! Runs a trial as the last channels, or the last rows, of tensors with more than 2^31 elements.
//!
//! Channels and rows are independent, so the rest of each tensor stays as it was allocated and needs no reference.

use super::allowed::Allowed;
use super::image::Images;
use super::operands::{Operand, Trial, View};
use super::placement::{GUARD_BYTES, Placement};
use super::run::{and_wait, without_fallback};
use super::tiled::{IndependentDimension, Runs, resized};
use super::verify::Change;
use crate::client::{Buffer, Layout, Op};
use crate::harness::requirement::{Failure, Requirement};
use crate::harness::session::{Session, Stop};
use opdock_sdk::abi::{OPDOCK_STEP_REFUSED, OPDOCK_UNSUPPORTED};
use std::ops::Range;
use std::sync::Arc;

/// Of the largest tensor. In any layout, a good part of the trial's own then lies past 2^31.
const ELEMENTS: i64 = (1 << 31) + (1 << 28);

/// Where an operand's small buffer lies in its huge one.
struct Spread {
    layout: Layout,
    bytes: usize,
    pieces: Vec<Piece>,
}

struct Piece {
    in_small: Range<usize>,
    start_in_huge: usize,
}

impl Spread {
    /// `small` is dense, between two guard bands, in a buffer of `bytes`. `added` more entries come first in `dim`.
    fn new(small: &Layout, bytes: usize, dim: Option<usize>, added: i64) -> Self {
        let Some(dim) = dim else {
            return Self { layout: small.clone(), bytes, pieces: vec![Piece { in_small: 0..bytes, start_in_huge: 0 }] };
        };
        let runs = Runs::along(small, dim);
        let gap = (added * small.strides[dim]) as usize * small.dtype.size();
        let after_gaps =
            |gaps: usize, in_small: Range<usize>| Piece { start_in_huge: in_small.start + gaps * gap, in_small };
        let mut pieces = vec![after_gaps(0, 0..GUARD_BYTES)];
        for run in 0..runs.count {
            let start = GUARD_BYTES + run * runs.bytes;
            pieces.push(after_gaps(run + 1, start..start + runs.bytes));
        }
        pieces.push(after_gaps(runs.count, bytes - GUARD_BYTES..bytes));
        Self { layout: resized(small, dim, small.shape[dim] + added), bytes: bytes + runs.count * gap, pieces }
    }
}

impl Trial {
    /// For dense placements, and at most one table.
    pub fn run_huge(
        mut self,
        session: &Session,
        placement: Placement,
        dimension: IndependentDimension,
    ) -> Result<(), Stop> {
        self.run(session, placement)?;
        if session.has_fallen_back()? {
            return Ok(());
        }
        let elements_per_entry =
            |operand: &Operand| Some(operand.element_count() as i64 / operand.shape[dimension(operand)?]);
        let added = ELEMENTS / self.operands.iter().filter_map(elements_per_entry).max().expect("an operand grows");
        for operand in self.operands.iter_mut().filter(|operand| operand.holds_row_numbers) {
            operand.before.iter_mut().flatten().for_each(|row| *row += added as u64);
            for row in operand.after.iter_mut().flatten() {
                if let Allowed::Near(row) = row {
                    row.value += added as f64;
                }
            }
        }

        let op = Op::find(self.op)?;
        let images = Images::new(&self, placement);
        let spread = |(operand, view): (&Operand, &View)| {
            let added = if operand.is_packed { added / 8 } else { added };
            Spread::new(&view.layout, images.buffers[view.buffer].len(), dimension(operand), added)
        };
        let spreads = Vec::from_iter(self.operands.iter().zip(&images.views).map(spread));
        session.needs_memory(&Vec::from_iter(spreads.iter().map(|spread| spread.bytes)))?;
        let mut buffers = Vec::new();
        let mut views = Vec::new();
        for ((operand, spread), image) in self.operands.iter().zip(&spreads).zip(&images.buffers) {
            let buffer = Buffer::new(&operand.context(&op, &session.context)?, spread.bytes)?;
            for piece in &spread.pieces {
                buffer.write(piece.start_in_huge, &image[piece.in_small.clone()])?;
            }
            views.push(View { buffer: buffers.len(), layout: spread.layout.clone() });
            buffers.push(Arc::new(buffer));
        }

        let blame = |Failure { message, .. }| {
            Requirement::Huge.fail(format!("{message}; that is with {added} more channels or rows in front"))
        };
        let call = self.prepare(&op, None, &views, &buffers)?;
        let new_tensors = match and_wait(without_fallback(|| call.run(&session.context)), &session.context) {
            Ok(new_tensors) => new_tensors,
            Err(error) if matches!(error.status(), OPDOCK_UNSUPPORTED | OPDOCK_STEP_REFUSED) => {
                return Err(Stop::Skipped("a kernel declines at this size".into()));
            }
            Err(error) => return Err(blame(error.into()).into()),
        };
        let mut after = images.buffers.clone();
        for ((spread, buffer), image) in spreads.iter().zip(&buffers).zip(&mut after) {
            for piece in &spread.pieces {
                buffer.read_into(piece.start_in_huge, &mut image[piece.in_small.clone()])?;
            }
        }
        Ok(Change { trial: &self, before: &images, after: &after }.check_all(&op, &new_tensors).map_err(blame)?)
    }
}
