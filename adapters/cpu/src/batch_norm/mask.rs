//! Where the bits of a fused norm's mask lie, and the slow way to those that a kernel cannot reach.
//!
//! An element's bit is found from two sums of strides: bytes for the dimensions that are not packed, and an index along
//! the one that is. A kernel needs its runs to go along the packed dimension, through adjacent bytes.

use super::tile::{MASK, Operand, Orientation, Tile};
use opdock_sdk::{Packing, Tensor};
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

#[derive(Clone, Copy)]
pub struct Mask {
    packing: Packing,
    /// In bytes, for the samples, the channels and the positions.
    strides: [isize; 3],
    /// Elements along the packed dimension.
    extent: usize,
}

impl Mask {
    pub fn new(input: &Tensor, mask: &Tensor) -> Self {
        let packing = Packing::of(input, mask).expect("the validator accepts no other mask");
        // The stride of a dimension of size 1 may be anything.
        let strides = [0, 1, 2].map(|index| if mask.shape()[index] > 1 { mask.strides()[index] as isize } else { 1 });
        Self { packing, strides, extent: Packing::unpacked_shape(input)[packing.dimension()] as usize }
    }

    /// The bytes and the index that one step in a dimension of the input adds.
    pub fn steps(&self, input_shape: &[i64], dimension: usize) -> [isize; 2] {
        let own = dimension.min(2);
        let elements = if own == 2 { input_shape[dimension + 1..].iter().product::<i64>() as isize } else { 1 };
        if own == self.packing.dimension() { [0, elements] } else { [elements * self.strides[own], 0] }
    }

    /// The orientation whose runs go along the packed dimension.
    pub fn orientation(&self) -> Orientation {
        match self.packing {
            Packing::Positions => Orientation::Planes,
            Packing::Channels => Orientation::Columns,
        }
    }

    /// Whether a kernel can reach the bits, if its runs have `length` elements whose indices are `step` apart.
    pub fn suits(&self, orientation: Orientation, length: usize, step: isize) -> bool {
        orientation == self.orientation() && self.byte_stride() == 1 && length == self.extent && step == 1
    }

    fn byte_stride(&self) -> isize {
        self.strides[self.packing.dimension()]
    }
}

/// The bits of a tile in a mask that does not suit it.
pub struct ScatteredBits {
    pub mask: Mask,
    /// The index of the tile's first element.
    pub first: isize,
    /// What the tile's channels, outer positions and inner positions add to the index.
    pub steps: [isize; 3],
}

impl ScatteredBits {
    /// Copies the bits into `staged`, which suits the tile and is zeroed.
    ///
    /// # Safety
    /// Both masks are valid over the tile.
    pub unsafe fn gather(&self, tile: &Tile, staged: &Operand) {
        self.for_each(tile, staged, |byte, index, staged_byte, staged_bit| {
            // SAFETY: the caller's promise.
            unsafe { *staged_byte |= (*byte >> (index % 8) & 1) << staged_bit };
        });
    }

    /// Copies the bits from `staged`. Another thread's tile may share a byte, so the writes are atomic.
    ///
    /// # Safety
    /// As for `gather`.
    pub unsafe fn scatter(&self, tile: &Tile, staged: &Operand) {
        self.for_each(tile, staged, |byte, index, staged_byte, staged_bit| {
            // SAFETY: the caller's promise, and every thread writes this mask in this way.
            let (byte, bit) = unsafe { (AtomicU8::from_ptr(byte), *staged_byte >> staged_bit & 1) };
            // The last element also clears the bits that belong to none.
            let own = if index + 1 == self.mask.extent { u8::MAX } else { 1 } << (index % 8);
            byte.update(Relaxed, Relaxed, |old| old & !own | bit << (index % 8));
        });
    }

    /// Calls `visit` with each element's byte and index in the mask, and then its byte and bit in `staged`.
    fn for_each(&self, tile: &Tile, staged: &Operand, visit: impl Fn(*mut u8, usize, *mut u8, usize)) {
        let [channel_step, outer_step, inner_step] = self.steps;
        for outer in 0..tile.outer {
            for channel in 0..tile.channels {
                let first = self.first + channel as isize * channel_step + outer as isize * outer_step;
                for inner in 0..tile.inner {
                    let index = first + inner as isize * inner_step;
                    let line = tile.operands[MASK].at::<u8>(channel, outer, inner);
                    let along_run = if tile.orientation == Orientation::Planes { inner } else { channel };
                    let staged_byte = staged.at::<u8>(channel, outer, inner).wrapping_add(along_run / 8);
                    let byte = line.wrapping_offset(index / 8 * self.mask.byte_stride());
                    visit(byte, index as usize, staged_byte, along_run % 8);
                }
            }
        }
    }
}
