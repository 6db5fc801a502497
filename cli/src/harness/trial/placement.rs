//! The ways in which a call's tensors are laid out in memory and reach the device.

use super::operands::{Operand, Trial};
use crate::client::Layout;
use crate::harness::requirement::Requirement;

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
    /// The innermost dimension is dense, and each of its runs is followed by a gap of one element.
    Padded,
    PaddedChannelsLast,
    Transposed,
    /// With negative strides.
    Flipped,
    /// With a stride of 0 in the first dimension of inputs that repeat along it.
    Expanded,
    /// Contiguous, one element past an aligned address.
    Misaligned,
    MisalignedChannelsLast,
    OneMisaligned(OddOneOut),
    OneSliced(OddOneOut),
    /// Outputs share the memory of the inputs that they may alias.
    InPlace,
    /// On a busy stream, whose earlier work delivers the inputs.
    Queued,
    /// Each tensor is its whole allocation, with no guard bands.
    ExactFit,
    /// At the very start of its allocation, so with no guard band in front. It only serves to explain a failure.
    NoOffset,
}

/// One operand that differs from the rest, which are dense and aligned. A kernel must test each for its fast path.
#[derive(Clone, Copy, PartialEq)]
pub struct OddOneOut {
    operand: usize,
    is_channels_last: bool,
}

/// What to try after a placement has failed.
pub struct Simpler {
    pub placement: Placement,
    /// To blame if that one works.
    pub requirement: Requirement,
    /// What sets it apart, for the message.
    pub difference: &'static str,
}

impl Placement {
    pub fn name(self) -> &'static str {
        match self {
            Self::Contiguous | Self::NoOffset => "contiguous",
            Self::ChannelsLast => "channels_last",
            Self::Mixed => "mixed_layouts",
            Self::Sliced => "sliced",
            Self::Padded => "padded",
            Self::PaddedChannelsLast => "padded_channels_last",
            Self::Transposed => "transposed",
            Self::Flipped => "flipped",
            Self::Expanded => "expanded",
            Self::Misaligned => "misaligned",
            Self::MisalignedChannelsLast => "misaligned_channels_last",
            Self::OneMisaligned(_) => "one_misaligned",
            Self::OneSliced(_) => "one_sliced",
            Self::InPlace => "in_place",
            Self::Queued => "queued",
            Self::ExactFit => "exact_fit",
        }
    }

    pub(super) fn simpler(self) -> Option<Simpler> {
        let dense = if self.is_channels_last(0) { Self::ChannelsLast } else { Self::Contiguous };
        let (placement, requirement, difference) = match self {
            Self::NoOffset => return None,
            Self::Contiguous => (Self::NoOffset, Requirement::ByteOffset, "a byte_offset of 0"),
            Self::ExactFit => (Self::NoOffset, Requirement::Reads, "room after each tensor"),
            Self::InPlace => (Self::Contiguous, Requirement::Aliasing, "a separate output"),
            Self::Queued => (Self::Contiguous, Requirement::KernelOrder, "an idle default stream"),
            Self::Misaligned | Self::MisalignedChannelsLast | Self::OneMisaligned(_) => {
                (dense, Requirement::ElementAlignment, "aligned tensors")
            }
            Self::ChannelsLast
            | Self::Mixed
            | Self::Sliced
            | Self::OneSliced(_)
            | Self::Padded
            | Self::PaddedChannelsLast
            | Self::Transposed
            | Self::Flipped
            | Self::Expanded => (Self::Contiguous, Requirement::Strides, "contiguous tensors"),
        };
        Some(Simpler { placement, requirement, difference })
    }

    /// For a message: which operand is the odd one out, if any.
    pub(super) fn remark(self, trial: &Trial) -> Option<String> {
        let (Self::OneMisaligned(odd) | Self::OneSliced(odd)) = self else { return None };
        let oddity = if self.is_sliced(odd.operand) { "sliced" } else { "misaligned" };
        Some(format!("with only '{}' {oddity}", trial.operands.get(odd.operand)?.label()))
    }

    /// For the operand at `index` of its call, after a guard band of `guard_bytes`.
    pub(super) fn layout(self, operand: &Operand, index: usize, guard_bytes: usize) -> Layout {
        let mut layout = Layout {
            dtype: operand.dtype,
            shape: operand.shape.clone(),
            strides: self.strides(operand, index),
            byte_offset: if self == Self::NoOffset { 0 } else { guard_bytes },
        };
        if self.is_misaligned(index) {
            layout.byte_offset += operand.dtype.size();
        }
        if self == Self::Flipped {
            for dim in (0..operand.shape.len()).step_by(2) {
                let last = (operand.shape[dim] - 1).max(0);
                layout.byte_offset += (last * layout.strides[dim]) as usize * operand.dtype.size();
                layout.strides[dim] *= -1;
            }
        }
        if self == Self::Expanded && operand.repeats_along_first_dimension() {
            layout.strides[0] = 0;
        }
        layout
    }

    fn strides(self, operand: &Operand, index: usize) -> Vec<i64> {
        let ndim = operand.shape.len();
        let mut outermost_first = Vec::from_iter(0..ndim);
        if self.is_channels_last(index) && ndim > 2 {
            outermost_first[1..].rotate_left(1);
        } else if self == Self::Transposed && !operand.is_table {
            outermost_first.reverse();
        }
        if operand.is_transposed {
            outermost_first.swap(ndim - 2, ndim - 1);
        }
        let is_sliced = self.is_sliced(index);
        let gap = i64::from(is_sliced || matches!(self, Self::Padded | Self::PaddedChannelsLast));
        // Neighbouring operands get different steps, so that one's strides do not serve for the other.
        let mut step = if is_sliced && !operand.is_table { 2 + index as i64 % 2 } else { 1 };
        let mut strides = vec![0; ndim];
        for &dim in outermost_first.iter().rev() {
            strides[dim] = step;
            step *= operand.shape[dim].max(1) + gap;
        }
        strides
    }

    fn is_channels_last(self, index: usize) -> bool {
        if let Self::OneMisaligned(odd) | Self::OneSliced(odd) = self {
            return odd.is_channels_last;
        }
        matches!(self, Self::ChannelsLast | Self::MisalignedChannelsLast | Self::PaddedChannelsLast)
            || self == Self::Mixed && index % 2 == 1
    }

    fn is_misaligned(self, index: usize) -> bool {
        matches!(self, Self::Misaligned | Self::MisalignedChannelsLast)
            || matches!(self, Self::OneMisaligned(odd) if odd.operand == index)
    }

    fn is_sliced(self, index: usize) -> bool {
        self == Self::Sliced || matches!(self, Self::OneSliced(odd) if odd.operand == index)
    }

    /// Only the operand at `index` is misaligned, and all are contiguous.
    pub fn only_misaligned(index: usize) -> Self {
        Self::OneMisaligned(OddOneOut { operand: index, is_channels_last: false })
    }
}

impl Trial {
    /// The placements in which each operand in turn is the odd one out.
    pub fn each_operand(&self, placement: fn(OddOneOut) -> Placement) -> Vec<Placement> {
        let has_channels = self.operands.iter().any(|operand| operand.shape.len() > 2);
        let orders: &[bool] = if has_channels { &[false, true] } else { &[false] };
        let mut placements = Vec::new();
        for &is_channels_last in orders {
            placements
                .extend((0..self.operands.len()).map(|operand| placement(OddOneOut { operand, is_channels_last })));
        }
        placements
    }
}
