//! The ways in which a call's tensors are laid out in memory and reach the device.

use super::Operand;
use crate::check::requirement::Requirement;
use crate::client::Layout;

/// Before and after every tensor. A multiple of any alignment that a kernel could look for.
pub const GUARD_BYTES: usize = 1024;

#[derive(Clone, Copy, PartialEq)]
pub enum Placement {
    Contiguous,
    ChannelsLast,
    /// Every second tensor is channels-last.
    Mixed,
    /// With gaps in every dimension.
    Sliced,
    Transposed,
    /// With negative strides.
    Flipped,
    /// With a stride of 0 in the first dimension of inputs that repeat along it.
    Expanded,
    /// Contiguous, one element past an aligned address.
    Misaligned,
    MisalignedChannelsLast,
    /// Outputs share the memory of the inputs that they may alias.
    InPlace,
    /// On a busy stream, whose earlier work delivers the inputs.
    Queued,
    /// At the very start of its allocation, so with no guard band in front. It only serves to explain a failure.
    NoOffset,
}

impl Placement {
    pub fn name(self) -> &'static str {
        match self {
            Self::Contiguous | Self::NoOffset => "contiguous",
            Self::ChannelsLast => "channels_last",
            Self::Mixed => "mixed_layouts",
            Self::Sliced => "sliced",
            Self::Transposed => "transposed",
            Self::Flipped => "flipped",
            Self::Expanded => "expanded",
            Self::Misaligned => "misaligned",
            Self::MisalignedChannelsLast => "misaligned_channels_last",
            Self::InPlace => "in_place",
            Self::Queued => "queued",
        }
    }

    /// The next simpler placement, the requirement to blame if that one works, and what sets it apart.
    pub fn simpler(self) -> Option<(Self, Requirement, &'static str)> {
        let aligned = "aligned tensors";
        Some(match self {
            Self::NoOffset => return None,
            Self::Contiguous => (Self::NoOffset, Requirement::ByteOffset, "a byte_offset of 0"),
            Self::Misaligned => (Self::Contiguous, Requirement::ElementAlignment, aligned),
            Self::MisalignedChannelsLast => (Self::ChannelsLast, Requirement::ElementAlignment, aligned),
            Self::InPlace => (Self::Contiguous, Requirement::Aliasing, "a separate output"),
            Self::Queued => (Self::Contiguous, Requirement::KernelOrder, "an idle default stream"),
            _ => (Self::Contiguous, Requirement::Strides, "contiguous tensors"),
        })
    }

    /// For the operand at `index` of its call.
    pub fn layout(self, operand: &Operand, index: usize) -> Layout {
        let (shape, size) = (&operand.shape, operand.dtype.size());
        let channels_last =
            matches!(self, Self::ChannelsLast | Self::MisalignedChannelsLast) || self == Self::Mixed && index % 2 == 1;
        // From the outermost dimension in memory to the innermost.
        let mut order: Vec<usize> = (0..shape.len()).collect();
        if channels_last && shape.len() > 2 {
            order[1..].rotate_left(1);
        } else if self == Self::Transposed && !operand.is_table {
            order.reverse();
        }
        let gaps = i64::from(self == Self::Sliced);
        let mut strides = vec![0; shape.len()];
        let mut step = if operand.is_table { 1 } else { 1 + gaps * (1 + index as i64 % 2) };
        for &dim in order.iter().rev() {
            strides[dim] = step;
            step *= shape[dim].max(1) + gaps;
        }
        let mut byte_offset = match self {
            Self::NoOffset => 0,
            Self::Misaligned | Self::MisalignedChannelsLast => GUARD_BYTES + size,
            _ => GUARD_BYTES,
        };
        if self == Self::Flipped {
            for dim in (0..shape.len()).step_by(2) {
                byte_offset += ((shape[dim] - 1).max(0) * strides[dim]) as usize * size;
                strides[dim] *= -1;
            }
        }
        if self == Self::Expanded && operand.repeats_along_first_dimension() {
            strides[0] = 0;
        }
        Layout { dtype: operand.dtype, shape: shape.clone(), strides, byte_offset }
    }
}
