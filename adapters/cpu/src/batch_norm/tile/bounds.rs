//! Which elements a tile holds, and where they lie in each tensor.

use opdock_sdk::Float;
use std::ops::Range;

/// Indices of a tile's operands, whose parts `Tensors` describes.
pub const INPUT: usize = 0;
pub const SECOND_INPUT: usize = 1;
pub const OUTPUTS: Range<usize> = 2..4;
/// Its bits run as the orientation says, from the start of a byte. Its stride in that direction is 0.
pub const MASK: usize = 4;
/// The operands that hold numbers.
pub const DATA: Range<usize> = 0..MASK;

/// How many distant runs a reduction works on at once. One stream alone does not get a core's full memory bandwidth.
pub const STREAMS: usize = 4;

/// Which direction has a stride of one element, and so runs along vectors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Orientation {
    /// The inner positions, as in a contiguous tensor.
    Planes,
    /// The channels, as in a channels-last or `[N, C]` tensor.
    Columns,
}

impl Orientation {
    pub const fn max_channels(self) -> usize {
        match self {
            Self::Planes => 256,
            Self::Columns => 2048,
        }
    }

    /// The most positions to sum in the precision of the statistics. See `Sums`.
    pub const fn max_summed(self) -> usize {
        match self {
            Self::Planes => 16384,
            Self::Columns => 512,
        }
    }
}

/// Where a tile's elements lie in one tensor. Strides are in bytes.
#[derive(Clone, Copy, Default)]
pub struct Operand {
    /// If absent it is NULL, and the strides are 0.
    pub address: *mut u8,
    pub channel: isize,
    pub outer: isize,
    pub inner: isize,
}

impl Orientation {
    /// Whether the operand's elements are adjacent in this direction.
    pub fn suits(self, operand: &Operand, element_size: usize) -> bool {
        let stride = if self == Self::Planes { operand.inner } else { operand.channel };
        !operand.is_present() || stride == element_size as isize
    }
}

impl Operand {
    #[inline(always)]
    pub fn at<T>(&self, channel: usize, outer: usize, inner: usize) -> *mut T {
        let offset = channel as isize * self.channel + outer as isize * self.outer + inner as isize * self.inner;
        self.address.wrapping_offset(offset).cast()
    }

    pub fn is_present(&self) -> bool {
        !self.address.is_null()
    }
}

/// `channels` channels at `outer * inner` positions; never empty.
#[derive(Clone, Copy)]
pub struct Tile {
    pub dtype: Float,
    pub orientation: Orientation,
    pub channels: usize,
    pub outer: usize,
    pub inner: usize,
    pub operands: [Operand; 5],
    pub is_backward: bool,
    pub is_fused: bool,
    /// Write the outputs straight to memory, where they are aligned.
    pub bypass_cache: bool,
}

impl Tile {
    /// Whether each channel's inner positions directly follow the previous channel's.
    #[inline(always)]
    pub fn has_adjacent_planes(&self) -> bool {
        are_adjacent(&self.operands, self.dtype, self.inner, |operand| operand.channel)
    }
}

/// Whether runs of `length` elements, one `stride` apart, follow each other with no gap in any operand.
#[inline(always)]
pub fn are_adjacent(operands: &[Operand; 5], dtype: Float, length: usize, stride: impl Fn(&Operand) -> isize) -> bool {
    let has_stride = |operand: &Operand, bytes: usize| !operand.is_present() || stride(operand) == bytes as isize;
    let mask = &operands[MASK];
    operands[DATA].iter().all(|operand| has_stride(operand, length * dtype.size()))
        && (!mask.is_present() || length.is_multiple_of(8) && has_stride(mask, length / 8))
}
