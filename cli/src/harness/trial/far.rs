//! Runs a small trial with one operand at a time far into a large allocation, or stretched across it.
//!
//! Only the two ends of that allocation are ever written or read, so this costs little more than the trial itself.

use super::image::Images;
use super::operands::Trial;
use super::placement::Placement;
use super::run::and_wait;
use super::verify::Change;
use crate::client::{Buffer, Layout, Op};
use crate::harness::requirement::{Failure, Requirement};
use crate::harness::session::{Session, Stop};
use std::sync::Arc;

/// Between the two ends, as powers of two. The greatest is 2^24 elements of f32; a small device gets less.
const DISTANCE_POWERS: std::ops::RangeInclusive<u32> = 16..=26;

/// Room for the trial's own memory, at the far end and beside the allocation.
const SPARE_BYTES: usize = 1 << 14;

/// What moves to the far end.
#[derive(Clone, Copy)]
enum Far {
    Whole,
    /// The second position of this dimension, which has two.
    Along(usize),
}

impl Far {
    fn moved(self, near: &Layout, distance: usize) -> Layout {
        let mut layout = near.clone();
        match self {
            Self::Whole => layout.byte_offset += distance,
            Self::Along(dim) => layout.strides[dim] += (distance / near.dtype.size()) as i64,
        }
        layout
    }

    fn blame(self, label: &str, layout: &Layout, failure: Failure) -> Failure {
        match self {
            Self::Whole => {
                let circumstance = format!("with '{label}' at a byte_offset of {}", layout.byte_offset);
                Requirement::ByteOffset.blame(&circumstance, failure)
            }
            Self::Along(_) => {
                Requirement::Strides.blame(&format!("with the strides {:?} in '{label}'", layout.strides), failure)
            }
        }
    }
}

impl Trial {
    /// Gives each operand in turn a large `byte_offset`.
    pub fn run_at_far_offsets(&self, session: &Session) -> Result<(), Stop> {
        self.run_far(session, (0..self.operands.len()).map(|operand| (operand, Far::Whole)))
    }

    /// Gives each dimension of size 2 in turn a long stride.
    pub fn run_with_long_strides(&self, session: &Session) -> Result<(), Stop> {
        let mut moves = Vec::new();
        for (index, operand) in self.operands.iter().enumerate() {
            let dims = (0..operand.shape.len()).filter(|&dim| operand.shape[dim] == 2);
            moves.extend(dims.map(|dim| (index, Far::Along(dim))));
        }
        self.run_far(session, moves)
    }

    fn run_far(&self, session: &Session, moves: impl IntoIterator<Item = (usize, Far)>) -> Result<(), Stop> {
        self.run(session, Placement::Contiguous)?;
        let distance = greatest_distance(session)?;
        let large = Arc::new(Buffer::new(&session.context, distance + SPARE_BYTES)?);
        for (operand, far) in moves {
            // The host would copy all that lies between the two ends.
            if session.has_fallen_back()? {
                break;
            }
            let images = Images::new(self, Placement::Contiguous);
            let layout = far.moved(&images.views[operand].layout, distance);
            let outcome = self.run_in(session, folded(images, operand, far), operand, &large, &layout);
            outcome.map_err(|failure| far.blame(&self.operands[operand].label(), &layout, failure))?;
        }
        Ok(())
    }

    /// `operand` has this `layout` in `large`, whose two ends are the two halves of its image.
    fn run_in(
        &self,
        session: &Session,
        images: Images,
        operand: usize,
        large: &Arc<Buffer>,
        layout: &Layout,
    ) -> Result<(), Failure> {
        let op = Op::find(self.op)?;
        let half = images.buffers[operand].len() / 2;
        let ends = [0, large.bytes() - SPARE_BYTES];
        for (start, image) in ends.into_iter().zip(images.buffers[operand].chunks(half)) {
            large.write(start, image)?;
        }
        let small_buffers = images.upload(self, &op, &session.context, |buffer| &images.buffers[buffer])?;
        let mut buffers = small_buffers.clone();
        buffers[operand] = large.clone();
        let mut views = images.views.clone();
        views[operand].layout = layout.clone();
        and_wait(self.prepare(&op, None, &views, &buffers)?.run(&session.context), &session.context)?;

        let mut after = small_buffers.iter().map(|buffer| buffer.read()).collect::<Result<Vec<_>, _>>()?;
        for (start, image) in ends.into_iter().zip(after[operand].chunks_mut(half)) {
            large.read_into(start, image)?;
        }
        Change { trial: self, before: &images, after: &after }.check_all(&op, &[])
    }
}

fn greatest_distance(session: &Session) -> Result<usize, Stop> {
    let mut outcome = Ok(0);
    for distance in DISTANCE_POWERS.rev().map(|power| 1 << power) {
        outcome = session.needs_memory(&[distance + SPARE_BYTES, SPARE_BYTES]).map(|()| distance);
        if !matches!(outcome, Err(Stop::Skipped(_))) {
            break;
        }
    }
    outcome
}

/// Doubles an operand's image, with the second half standing for the far end. What it leaves behind is poison.
fn folded(mut images: Images, operand: usize, far: Far) -> Images {
    let (near, image) = (&images.views[operand].layout, &images.buffers[operand]);
    let size = near.dtype.size();
    let layout = far.moved(near, image.len());
    // An image starts with its guard band.
    let mut doubled = image[..size].repeat(2 * image.len() / size);
    for (at, element) in layout.byte_positions().into_iter().zip(near.gather(image).chunks(size)) {
        doubled[at..at + size].copy_from_slice(element);
    }
    images.views[operand].layout = layout;
    images.buffers[operand] = doubled;
    images
}
