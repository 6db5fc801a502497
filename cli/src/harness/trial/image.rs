//! The host's copy of what a call's buffers hold before it.

use super::operands::{Operand, Trial, View};
use super::placement::{GUARD_BYTES, Placement};
use crate::client::{Buffer, Context, DType, Op, Result};
use opdock_sdk::Float;
use std::sync::Arc;

/// Every byte that is no element of an input holds poison.
pub struct Images {
    /// One for each operand.
    pub views: Vec<View>,
    pub buffers: Vec<Vec<u8>>,
}

impl Images {
    pub fn new(trial: &Trial, placement: Placement) -> Self {
        Self::with_guards(trial, placement, if placement == Placement::ExactFit { 0 } else { GUARD_BYTES })
    }

    pub fn with_guards(trial: &Trial, placement: Placement, guard_bytes: usize) -> Self {
        let mut images = Self { views: Vec::new(), buffers: Vec::new() };
        for (index, operand) in trial.operands.iter().enumerate() {
            let size = operand.dtype.size();
            let mut layout = placement.layout(operand, index, guard_bytes);
            let buffer = if let (Placement::InPlace, Some(alias)) = (placement, operand.alias) {
                layout.byte_offset += alias.first_element * size;
                let outer = trial.operands.iter().position(|other| other.name == alias.inside);
                images.views[outer.expect("an operand lies inside an earlier one")].buffer
            } else {
                // A kernel that takes the tensor for contiguous stays inside the buffer too.
                let dense_end = layout.byte_offset + operand.element_count() * size;
                let end = layout.extent().map_or(0, |extent| extent.end).max(dense_end) + guard_bytes;
                let buffer = images.buffers.len();
                images.buffers.push(Poison::of(operand.dtype, buffer).bytes().repeat(end / size));
                buffer
            };
            if let Some(elements) = &operand.before {
                for (at, bits) in layout.byte_positions().into_iter().zip(elements) {
                    images.buffers[buffer][at..at + size].copy_from_slice(&bits.to_le_bytes()[..size]);
                }
            }
            images.views.push(View { buffer, layout });
        }
        images
    }

    /// The first operand that lies in a buffer.
    pub fn owner<'a>(&self, trial: &'a Trial, buffer: usize) -> &'a Operand {
        &trial.operands[self.views.iter().position(|view| view.buffer == buffer).expect("each buffer has an operand")]
    }

    /// Allocates the call's buffers, each holding what `contents` makes of its index.
    pub fn upload<C: AsRef<[u8]>>(
        &self,
        trial: &Trial,
        op: &Op,
        stream: &Context,
        contents: impl Fn(usize) -> C,
    ) -> Result<Vec<Arc<Buffer>>> {
        let upload_one = |buffer: usize| {
            let context = self.owner(trial, buffer).context(op, stream)?;
            Buffer::holding(&context, contents(buffer).as_ref()).map(Arc::new)
        };
        (0..self.buffers.len()).map(upload_one).collect()
    }
}

/// A signalling NaN, or a large negative integer, that names its buffer: a kernel that reads it spoils its result,
/// and a kernel that copies it leaves a trace.
#[derive(Clone, Copy)]
pub struct Poison {
    bits: u64,
    /// Arithmetic sets it in a NaN.
    quiet_bit: u64,
    size: usize,
}

impl Poison {
    pub fn of(dtype: DType, buffer: usize) -> Self {
        let (bits, quiet_bit) = match Float::new(dtype) {
            Some(Float::F16) => (0x7d00, 1 << 9),
            Some(Float::BF16) => (0x7f80, 1 << 6),
            Some(Float::F32) => (0x7fa5_a500, 1 << 22),
            Some(Float::F64) => (0x7ff5_a5a5_a5a5_a500, 1 << 51),
            None => (0xa5a5_a5a5_a5a5_a580, 0),
        };
        let tag = 1 + buffer as u64 % 63;
        let size = dtype.size();
        Self { bits: (bits | tag) & u64::MAX >> (64 - 8 * size), quiet_bit, size }
    }

    fn bytes(self) -> Vec<u8> {
        self.bits.to_le_bytes()[..self.size].to_vec()
    }

    /// Whether an element is this poison, or the quiet NaN that arithmetic makes of it.
    pub fn is_in(self, element: &[u8]) -> bool {
        let mut bytes = [0; 8];
        bytes[..self.size].copy_from_slice(element);
        u64::from_le_bytes(bytes) | self.quiet_bit == self.bits | self.quiet_bit
    }
}
