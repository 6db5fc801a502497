//! Brings operands that do not lie as a tile's orientation needs through a small buffer that does.

use super::mask::ScatteredBits;
use super::tile::{DATA, MASK, OUTPUTS, Operand, Orientation, Tile};
use opdock_sdk::Float;

/// The limits of a tile that is staged, so that its buffers stay in cache.
pub const MAX_CHANNELS: usize = 64;
pub const MAX_POSITIONS: usize = 256;

/// One buffer for each operand, allocated when first needed.
#[derive(Default)]
pub struct Staging {
    data: [Vec<u64>; DATA.end],
    mask: Vec<u8>,
}

impl Staging {
    /// Calls `kernel` with an equal tile whose operands all suit its orientation. `bits` is for a mask that does not.
    ///
    /// # Safety
    /// The tile's operands are valid, and `kernel` writes all of any output.
    pub unsafe fn run(&mut self, tile: &Tile, bits: Option<ScatteredBits>, kernel: impl FnOnce(&Tile)) {
        let is_staged = |index: &usize| !tile.orientation.suits(&tile.operands[*index], tile.dtype.size());
        let mut staged = *tile;
        // SAFETY: the caller's promise, and each buffer holds the tile.
        unsafe {
            for index in DATA.filter(is_staged) {
                staged.operands[index] = self.data_buffer(tile, index);
                if !OUTPUTS.contains(&index) {
                    copy(tile, &tile.operands[index], &staged.operands[index]);
                }
            }
            if let Some(bits) = &bits {
                staged.operands[MASK] = self.mask_buffer(tile);
                if tile.is_backward {
                    bits.gather(tile, &staged.operands[MASK]);
                }
            }
            kernel(&staged);
            for index in OUTPUTS.filter(is_staged) {
                copy(tile, &staged.operands[index], &tile.operands[index]);
            }
            if let Some(bits) = &bits
                && !tile.is_backward
            {
                bits.scatter(tile, &staged.operands[MASK]);
            }
        }
    }

    fn data_buffer(&mut self, tile: &Tile, index: usize) -> Operand {
        let Tile { channels, outer, inner, .. } = *tile;
        let size = tile.dtype.size();
        self.data[index].reserve((channels * outer * inner * size).div_ceil(8));
        let strides = match tile.orientation {
            Orientation::Planes => [inner, channels * inner, 1],
            Orientation::Columns => [1, channels * inner, channels],
        };
        let [channel, outer, inner] = strides.map(|stride| (stride * size) as isize);
        Operand { address: self.data[index].as_mut_ptr().cast(), channel, outer, inner }
    }

    /// It is zeroed.
    fn mask_buffer(&mut self, tile: &Tile) -> Operand {
        let Tile { channels, outer, inner, .. } = *tile;
        let strides = match tile.orientation {
            Orientation::Planes => [inner.div_ceil(8), channels * inner.div_ceil(8), 0],
            Orientation::Columns => [0, inner * channels.div_ceil(8), channels.div_ceil(8)],
        };
        self.mask.clear();
        self.mask.resize(outer * strides[1], 0);
        let [channel, outer, inner] = strides.map(|stride| stride as isize);
        Operand { address: self.mask.as_mut_ptr(), channel, outer, inner }
    }
}

/// # Safety
/// Both operands are valid over the tile's extent, and separate.
unsafe fn copy(tile: &Tile, from: &Operand, to: &Operand) {
    // SAFETY: the caller's promise, and each type has the size of an element.
    unsafe {
        match tile.dtype {
            Float::F16 | Float::BF16 => copy_as::<u16, 8>(tile, from, to),
            Float::F32 => copy_as::<u32, 4>(tile, from, to),
            Float::F64 => copy_as::<u64, 2>(tile, from, to),
        }
    }
}

/// Between contiguous and channels-last this is a transposition, done in squares of `N` elements: 16 bytes a side.
///
/// # Safety
/// As for `copy`.
unsafe fn copy_as<T: Copy, const N: usize>(tile: &Tile, from: &Operand, to: &Operand) {
    let size = size_of::<T>() as isize;
    let from_planes = from.inner == size && to.channel == size;
    let from_columns = from.channel == size && to.inner == size;
    let line_strides = if from_planes { (from.channel, to.inner) } else { (from.inner, to.channel) };
    let squares = from_planes || from_columns;
    let (square_channels, square_inner) = if squares { (tile.channels / N * N, tile.inner / N * N) } else { (0, 0) };
    for outer in 0..tile.outer {
        for channel in (0..square_channels).step_by(N) {
            for inner in (0..square_inner).step_by(N) {
                // SAFETY: the square lies in the tile.
                unsafe {
                    transpose::<T, N>(from.at(channel, outer, inner), to.at(channel, outer, inner), line_strides)
                };
            }
        }
        for channel in 0..tile.channels {
            let done = if channel < square_channels { square_inner } else { 0 };
            for inner in done..tile.inner {
                // SAFETY: the element lies in the tile.
                unsafe { to.at::<T>(channel, outer, inner).write(from.at::<T>(channel, outer, inner).read()) };
            }
        }
    }
}

/// # Safety
/// Each side has `N` lines of `N` elements, the given number of bytes apart.
#[inline(always)]
unsafe fn transpose<T: Copy, const N: usize>(from: *const T, to: *mut T, (from_stride, to_stride): (isize, isize)) {
    // SAFETY: the caller's promise.
    let mut lines: [[T; N]; N] =
        std::array::from_fn(|line| unsafe { from.byte_offset(line as isize * from_stride).cast::<[T; N]>().read() });
    for _ in 0..N.ilog2() {
        lines = std::array::from_fn(|line| interleave(lines[line / 2], lines[line / 2 + N / 2], line % 2 == 1));
    }
    for (line, elements) in lines.into_iter().enumerate() {
        // SAFETY: the caller's promise.
        unsafe { to.byte_offset(line as isize * to_stride).cast::<[T; N]>().write(elements) };
    }
}

/// Alternate elements from the lower halves of two lines, or from the upper ones.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn interleave<T: Copy, const N: usize>(first: [T; N], second: [T; N], upper: bool) -> [T; N] {
    use std::{arch::x86_64::*, mem::transmute_copy};
    const { assert!(size_of::<[T; N]>() == 16) };
    // SAFETY: a line is 16 bytes of integers, and every x86-64 processor has SSE2.
    unsafe {
        let (first, second) = (transmute_copy(&first), transmute_copy(&second));
        transmute_copy(&match (N, upper) {
            (8, false) => _mm_unpacklo_epi16(first, second),
            (8, true) => _mm_unpackhi_epi16(first, second),
            (4, false) => _mm_unpacklo_epi32(first, second),
            (4, true) => _mm_unpackhi_epi32(first, second),
            (_, false) => _mm_unpacklo_epi64(first, second),
            (_, true) => _mm_unpackhi_epi64(first, second),
        })
    }
}

#[cfg(not(target_arch = "x86_64"))]
#[inline(always)]
fn interleave<T: Copy, const N: usize>(first: [T; N], second: [T; N], upper: bool) -> [T; N] {
    std::array::from_fn(|index| [first, second][index % 2][index / 2 + usize::from(upper) * N / 2])
}
