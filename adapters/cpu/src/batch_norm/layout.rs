//! How a call's tensors lie in memory, and the tiles that cover them.
//!
//! A position is an index into every dimension but the channels. Positions are numbered in the input's memory order.

use super::mask::{Mask, ScatteredBits};
use super::staging::{self, Staging};
use super::tensors::Tensors;
use super::tile::{
    self, Affine, DATA, INPUT, MASK, MAX_JOINED_PLANE, OUTPUTS, Operand, Orientation, SECOND_INPUT, STREAMS, Sums, Tile,
};
use opdock_sdk::{Float, Output, Tensor};
use std::marker::PhantomData;
use std::ops::Range;

/// Fewer channels than this do not fill a vector.
const FEW_CHANNELS: usize = 16;
/// Bounds the chain of additions in a tile of very short runs.
const MAX_OUTER_SUMMED: usize = 256;

/// A plane is cut only after a multiple of this: whole pairs of vectors, and whole bytes of a mask.
const PLANE_PIECE: usize = 32;

/// Follows the operands in a dimension's strides: the step in the index along a mask's packed dimension.
const MASK_INDEX: usize = MASK + 1;

#[derive(Clone, Copy)]
struct Dimension {
    size: usize,
    /// In bytes, for each operand; and then `MASK_INDEX`.
    strides: [isize; 6],
}

const UNIT: Dimension = Dimension { size: 1, strides: [0; 6] };

#[derive(Clone, Copy)]
pub struct Layout<'a> {
    pub dtype: Float,
    pub channels: usize,
    pub positions: usize,
    pub orientation: Orientation,
    is_backward: bool,
    is_fused: bool,
    /// At channel 0 and position 0.
    operands: [Operand; 5],
    /// The mask, if a kernel cannot reach its bits.
    scattered_mask: Option<Mask>,
    channel_dimension: Dimension,
    /// Innermost first, and joined wherever every operand allows.
    dimensions: [Dimension; 4],
    tensors: PhantomData<&'a Tensor>,
}

// SAFETY: only `map` writes through the addresses, and its callers keep their parts separate.
unsafe impl Sync for Layout<'_> {}

impl<'a> Layout<'a> {
    pub fn new(tensors: Tensors<'a>) -> Self {
        let Tensors { input, second_input, outputs, mask, is_backward, is_fused } = tensors;
        let (dtype, shape, elements) = (Float::of(input), input.shape(), input.len());
        let [output, second_output] = outputs.map(|output| output.map(Output::as_ref));
        let tensors = if elements == 0 { [None; 5] } else { [Some(input), second_input, output, second_output, mask] };
        let mask = tensors[MASK].map(|mask| Mask::new(input, mask));
        let dimension = |index: usize| {
            let mut dimension = Dimension { size: shape[index] as usize, ..UNIT };
            // The stride of a dimension of size 1 means nothing, and may be anything.
            if dimension.size > 1 {
                for (stride, tensor) in dimension.strides.iter_mut().zip(&tensors[DATA]) {
                    *stride = tensor.map_or(0, |tensor| tensor.strides()[index] as isize * dtype.size() as isize);
                }
                dimension.strides[MASK..].copy_from_slice(&mask.map_or([0; 2], |mask| mask.steps(shape, index)));
            }
            dimension
        };
        let channel_dimension = dimension(1);
        let mut dimensions = [UNIT; 4];
        if elements > 0 {
            let innermost_first = (2..shape.len()).rev().chain([0]);
            for (to, index) in dimensions.iter_mut().zip(innermost_first) {
                *to = dimension(index);
            }
        }
        let dimensions = join(dimensions);
        let operands: [Operand; 5] = std::array::from_fn(|index| Operand {
            address: tensors[index].map_or(std::ptr::null_mut(), Tensor::address),
            channel: channel_dimension.strides[index],
            outer: dimensions[1].strides[index],
            inner: dimensions[0].strides[index],
        });
        let orientation = match mask.map(|mask| mask.orientation()) {
            Some(orientation) if orientation.suits(&operands[INPUT], dtype.size()) => orientation,
            _ => orient(&operands[DATA], channel_dimension.size, dtype.size()),
        };
        let run = if orientation == Orientation::Planes { dimensions[0] } else { channel_dimension };
        Self {
            dtype,
            channels: channel_dimension.size,
            positions: elements.checked_div(channel_dimension.size).unwrap_or(0),
            orientation,
            is_backward,
            is_fused,
            operands,
            scattered_mask: mask.filter(|mask| !mask.suits(orientation, run.size, run.strides[MASK_INDEX])),
            channel_dimension,
            dimensions,
            tensors: PhantomData,
        }
    }

    pub fn elements(&self) -> usize {
        self.channels * self.positions
    }

    fn suits(&self, operand: &Operand) -> bool {
        self.orientation.suits(operand, self.dtype.size())
    }

    pub fn is_staged(&self) -> bool {
        self.scattered_mask.is_some() || !self.operands[DATA].iter().all(|operand| self.suits(operand))
    }

    /// The nearest position, at or before this one, where a task may start.
    pub fn cut_before(&self, position: usize) -> usize {
        let piece =
            if self.orientation == Orientation::Planes { PLANE_PIECE } else { tile::joined_rows(self.channels) };
        position - position % self.dimensions[0].size % piece
    }

    /// Not for an output that is staged, or that was just read.
    fn can_bypass_cache(&self) -> bool {
        let inputs = [INPUT, SECOND_INPUT].map(|index| self.operands[index].address);
        let mut outputs = self.operands[OUTPUTS].iter().filter(|output| output.is_present());
        outputs.all(|output| self.suits(output) && !inputs.contains(&output.address))
    }

    /// The most channels that `reduce` and `map` take at once.
    pub fn max_channels(&self) -> usize {
        match self.orientation {
            _ if self.is_staged() => staging::MAX_CHANNELS,
            Orientation::Planes if self.dimensions[0].size <= MAX_JOINED_PLANE => {
                Orientation::Columns.max_channels() / MAX_JOINED_PLANE
            }
            orientation => orientation.max_channels(),
        }
    }

    /// Bytes of one channel that a reduction reads.
    pub fn channel_bytes(&self) -> usize {
        self.positions.saturating_mul((1 + usize::from(self.is_backward)) * self.dtype.size())
    }

    /// Bytes of one channel's innermost positions, such as a plane; never 0.
    pub fn run_bytes(&self) -> usize {
        self.dimensions[0].size.saturating_mul(self.dtype.size())
    }

    /// The most positions in a tile of a reduction.
    fn max_summed(&self) -> usize {
        let (limit, group) = (self.orientation.max_summed(), self.dimensions[0].size.saturating_mul(STREAMS));
        let is_one_run =
            self.dimensions[1].size == 1 && tile::has_dense_rows(&self.operands, self.channels, self.dtype);
        match self.orientation {
            // Each column sums only a part of the rows that are joined.
            Orientation::Columns if is_one_run => limit * tile::joined_rows(self.channels),
            // Runs that are left over from a group are slower.
            Orientation::Planes if group <= limit => limit - limit % group,
            _ => limit,
        }
    }

    /// Without the operands that a reduction does not read.
    fn for_reduction(mut self) -> Self {
        self.operands[OUTPUTS].fill(Operand::default());
        if !self.is_backward {
            self.operands[SECOND_INPUT..].fill(Operand::default());
            self.scattered_mask = None;
        }
        self
    }

    /// Adds `positions` of `channels` to `sums`.
    pub fn reduce(&self, channels: Range<usize>, positions: Range<usize>, sums: &mut [Sums]) {
        let inputs = self.for_reduction();
        let limits = (inputs.max_summed(), MAX_OUTER_SUMMED);
        // SAFETY: a tile lies within the tensors and suits its orientation, and this layout has no outputs.
        unsafe { inputs.for_each_tile(channels, positions, limits, |tile| tile::reduce(tile, sums)) };
    }

    /// Writes `positions` of `channels`; past the cache if the output `is_large`.
    ///
    /// # Safety
    /// The layout has an output, and no other thread uses these elements of it. The positions start and end at a cut
    /// or at the tensor's end, and so do the channels of columns at a multiple of 8.
    pub unsafe fn map(&self, channels: Range<usize>, positions: Range<usize>, affines: &[Affine], is_large: bool) {
        let bypass_cache = is_large && self.can_bypass_cache();
        let limits = (usize::MAX, usize::MAX);
        // SAFETY: as in `reduce`, and validation lets an output overlap only the same view.
        unsafe {
            self.for_each_tile(channels, positions, limits, |&tile| tile::map(&Tile { bypass_cache, ..tile }, affines))
        };
    }

    /// Calls `kernel` with each tile, staged if need be.
    ///
    /// # Safety
    /// `kernel` writes all of any output, and no other thread uses those elements.
    unsafe fn for_each_tile(
        &self,
        channels: Range<usize>,
        mut positions: Range<usize>,
        (max_positions, max_outer): (usize, usize),
        mut kernel: impl FnMut(&Tile),
    ) {
        assert!(channels.end <= self.channels && positions.end <= self.positions);
        let mut staging = self.is_staged().then(Staging::default);
        let max_positions = if staging.is_some() { staging::MAX_POSITIONS } else { max_positions };
        while !positions.is_empty() {
            let (tile, bits) = self.tile(&channels, positions.start, positions.len().min(max_positions), max_outer);
            positions.start += tile.outer * tile.inner;
            match &mut staging {
                // SAFETY: the caller's promise, and the tile lies within the tensors.
                Some(staging) => unsafe { staging.run(&tile, bits, &mut kernel) },
                None => kernel(&tile),
            }
        }
    }

    /// The largest tile that starts at `position`: whole inner runs, or else part of one.
    fn tile(
        &self,
        channels: &Range<usize>,
        position: usize,
        limit: usize,
        max_outer: usize,
    ) -> (Tile, Option<ScatteredBits>) {
        let mut rest = position;
        let indices = self.dimensions.map(|dimension| {
            let index = rest % dimension.size;
            rest /= dimension.size;
            index
        });
        let offset = |which: usize| -> isize {
            let step = |dimension: &Dimension, index: usize| dimension.strides[which] * index as isize;
            let of_position = self.dimensions.iter().zip(indices).map(|(dimension, index)| step(dimension, index));
            of_position.sum::<isize>() + step(&self.channel_dimension, channels.start)
        };
        let mut operands = self.operands;
        for (which, operand) in operands.iter_mut().enumerate().filter(|(_, operand)| operand.is_present()) {
            let along_packed = if which == MASK && self.scattered_mask.is_none() { offset(MASK_INDEX) / 8 } else { 0 };
            operand.address = operand.address.wrapping_offset(offset(which) + along_packed);
        }
        let bits = self.scattered_mask.map(|mask| {
            let dimensions = [self.channel_dimension, self.dimensions[1], self.dimensions[0]];
            ScatteredBits { mask, first: offset(MASK_INDEX), steps: dimensions.map(|it| it.strides[MASK_INDEX]) }
        });
        let [inner, outer, ..] = self.dimensions.map(|dimension| dimension.size);
        let (outer, inner) = match indices[0] {
            0 if inner <= limit => ((limit / inner).min(outer - indices[1]).min(max_outer), inner),
            index => (1, (inner - index).min(limit)),
        };
        let Self { dtype, orientation, is_backward, is_fused, .. } = *self;
        let (channels, bypass_cache) = (channels.len(), false);
        (Tile { dtype, orientation, channels, outer, inner, operands, is_backward, is_fused, bypass_cache }, bits)
    }
}

/// Sorts dimensions by the input's strides, and makes one of any two that every operand steps through evenly.
fn join(mut dimensions: [Dimension; 4]) -> [Dimension; 4] {
    // A stride of 0 wraps around, to come last.
    dimensions.sort_by_key(|dimension| dimension.strides[INPUT].unsigned_abs().wrapping_sub(1));
    let mut joined = [UNIT; 4];
    let mut count = 0;
    for dimension in dimensions.into_iter().filter(|dimension| dimension.size > 1) {
        match joined[..count].last_mut() {
            Some(last) if last.strides.map(|stride| stride.wrapping_mul(last.size as isize)) == dimension.strides => {
                last.size *= dimension.size;
            }
            _ => {
                joined[count] = dimension;
                count += 1;
            }
        }
    }
    joined
}

/// The orientation that stages the least. The input counts for most, as every pass reads it.
fn orient(operands: &[Operand], channels: usize, element_size: usize) -> Orientation {
    let staged = |orientation: Orientation| -> u32 {
        let weighted = operands.iter().zip([3, 2, 2, 2]);
        weighted.filter(|(operand, _)| !orientation.suits(operand, element_size)).map(|(_, weight)| weight).sum()
    };
    match staged(Orientation::Columns) {
        0 => Orientation::Columns,
        cost if cost <= staged(Orientation::Planes) && channels >= FEW_CHANNELS => Orientation::Columns,
        _ => Orientation::Planes,
    }
}
