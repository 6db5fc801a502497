//! Loads, arithmetic and stores along a run of adjacent elements, which the kernels of both orientations share.
//!
//! Each step takes `count` elements from `start` on, where `count` is at most a pair. With a mask, `start` is a
//! multiple of 8, and so is `count` unless the run ends there. Nothing prefetches: a few distant runs, each read in
//! order, are what the processor's own prefetcher follows best.

use super::bounds::Tile;
use super::form::{Form, Pair};
use crate::simd::{CACHE_LINE, Memory, Vector};

/// The same run of adjacent elements in each operand. An absent operand is NULL.
pub struct Run<F: Form> {
    input: *const F::Element,
    second_input: *const F::Element,
    output: *mut F::Element,
    second_output: *mut F::Element,
    mask: *mut u8,
}

/// `x`, and then the residual going forward or the masked `dy` going backward. What is absent is 0.
pub struct Loaded<F: Form> {
    pub input: Pair<F>,
    second: Pair<F>,
}

impl<F: Form> Run<F> {
    #[inline(always)]
    pub fn at(tile: &Tile, channel: usize, outer: usize, inner: usize) -> Self {
        let [input, second_input, output, second_output, mask] = &tile.operands;
        Self {
            input: input.at(channel, outer, inner),
            second_input: second_input.at(channel, outer, inner),
            output: output.at(channel, outer, inner),
            second_output: second_output.at(channel, outer, inner),
            mask: mask.at(channel, outer, inner),
        }
    }

    /// The rest of a run that is being reduced.
    #[inline(always)]
    pub fn skip(&self, count: usize) -> Self {
        Self {
            input: self.input.wrapping_add(count),
            second_input: self.second_input.wrapping_add(count),
            mask: self.mask.wrapping_add(count / 8),
            ..*self
        }
    }

    /// Lanes past `count` are 0.
    ///
    /// # Safety
    /// The run has these elements.
    #[inline(always)]
    pub unsafe fn load(&self, start: usize, count: usize) -> Loaded<F> {
        let mut second = [F::Vector::zero(); 2];
        // SAFETY: the caller's promise. Going backward there is always a gradient, and if fused a mask.
        unsafe {
            if F::BACKWARD || F::FUSED && !self.second_input.is_null() {
                second = load::<F>(self.second_input.add(start), count);
            }
            if F::BACKWARD && F::FUSED {
                second = Memory::<F::Element>::keep_pair(second, read_bits(self.mask.add(start / 8), count));
            }
            Loaded { input: load::<F>(self.input.add(start), count), second }
        }
    }

    /// Writes every output, from the fields of an `Affine` in their order.
    ///
    /// # Safety
    /// As for `load`. To bypass the cache, the outputs are aligned at `start`.
    #[inline(always)]
    unsafe fn write(&self, start: usize, count: usize, loaded: Loaded<F>, affine: &[Pair<F>; 4], bypass_cache: bool) {
        let values = [loaded.apply(affine, 0), loaded.apply(affine, 1)];
        // SAFETY: the caller's promise. Only a fused backward pass can lack the first output.
        unsafe {
            if !F::FUSED {
                store::<F>(values, self.output.add(start), count, bypass_cache);
            } else if F::BACKWARD {
                if !self.output.is_null() {
                    store::<F>(values, self.output.add(start), count, bypass_cache);
                }
                if !self.second_output.is_null() {
                    store::<F>(loaded.second, self.second_output.add(start), count, bypass_cache);
                }
            } else {
                let (rectified, bits) = Memory::<F::Element>::rectify_pair(values);
                store::<F>(rectified, self.output.add(start), count, bypass_cache);
                if !self.mask.is_null() {
                    write_bits(bits, self.mask.add(start / 8), count);
                }
            }
        }
    }

    /// What the outputs must be aligned to, to bypass the cache.
    const ALIGNMENT: usize = {
        let pair = F::PAIR * size_of::<F::Element>();
        if pair < CACHE_LINE { pair } else { CACHE_LINE }
    };

    #[inline(always)]
    fn is_aligned(&self, start: usize) -> bool {
        let is_aligned = |output: *mut F::Element| {
            output.is_null() || output.wrapping_add(start).addr().is_multiple_of(Self::ALIGNMENT)
        };
        is_aligned(self.output) && is_aligned(self.second_output)
    }

    /// How many elements come before the output is aligned; 0 if a step may not start there.
    #[inline(always)]
    pub fn unaligned_head(&self) -> usize {
        let head = self.output.addr().wrapping_neg() % Self::ALIGNMENT / size_of::<F::Element>();
        if self.mask.is_null() || head.is_multiple_of(8) { head } else { 0 }
    }
}

/// Two runs of the same channels, which a map takes together so that they share what it loads for the channels.
pub struct TwoRuns<F: Form> {
    runs: [Run<F>; 2],
    /// If so, both are the same run, and it is written once.
    is_single: bool,
    bypass_cache: bool,
}

impl<F: Form> TwoRuns<F> {
    /// `bypass_cache_from` is where the steps of whole pairs start, if they are to bypass the cache.
    #[inline(always)]
    pub fn new(runs: [Run<F>; 2], is_single: bool, bypass_cache_from: Option<usize>) -> Self {
        let bypass_cache =
            bypass_cache_from.is_some_and(|start| runs[0].is_aligned(start) && runs[1].is_aligned(start));
        Self { runs, is_single, bypass_cache }
    }

    /// # Safety
    /// The runs have these elements, and the thread finishes the streaming afterwards.
    #[inline(always)]
    pub unsafe fn map(&self, start: usize, count: usize, affine: &[Pair<F>; 4]) {
        // SAFETY: the caller's promise, and `new` has checked the alignment.
        unsafe {
            // Both loads come first: a load waits for an earlier store to the same offset in any page, and runs are
            // often whole pages apart.
            let (first, second) = (self.runs[0].load(start, count), self.runs[1].load(start, count));
            self.runs[0].write(start, count, first, affine, self.bypass_cache);
            if !self.is_single {
                self.runs[1].write(start, count, second, affine, self.bypass_cache);
            }
        }
    }
}

/// Covers `0..count` two at a time, `distance` apart. Those past twice the distance come alone, as twice the same.
#[inline(always)]
pub fn two_at_a_time(count: usize, distance: usize) -> impl Iterator<Item = [usize; 2]> {
    (distance..count).map(move |second| [if second < 2 * distance { second - distance } else { second }, second])
}

impl<F: Form> Loaded<F> {
    /// Adds to the linear and quadratic terms of `Sums`.
    #[inline(always)]
    pub fn accumulate(&self, center: Pair<F>, [linear, quadratic]: &mut [Pair<F>; 2]) {
        for half in 0..2 {
            let distance = self.input[half] - center[half];
            let factor = if F::BACKWARD { self.second[half] } else { distance };
            linear[half] = linear[half] + factor;
            quadratic[half] = factor.mul_add(distance, quadratic[half]);
        }
    }

    #[inline(always)]
    fn apply(&self, [center, scale, shift, gradient_scale]: &[Pair<F>; 4], half: usize) -> F::Vector {
        let distance = if F::CENTERED { self.input[half] - center[half] } else { self.input[half] };
        let value = distance.mul_add(scale[half], shift[half]);
        match (F::BACKWARD, F::FUSED) {
            (true, _) => self.second[half].mul_add(gradient_scale[half], value),
            (false, true) => value + self.second[half],
            (false, false) => value,
        }
    }
}

/// # Safety
/// `count` elements at `from` are readable.
#[inline(always)]
unsafe fn load<F: Form>(from: *const F::Element, count: usize) -> Pair<F> {
    // SAFETY: the caller's promise.
    unsafe { if count == F::PAIR { Memory::load_pair(from) } else { Memory::load_pair_first(from, count) } }
}

/// # Safety
/// `count` elements at `to` are writable. If they are a whole pair that is to bypass the cache, they are aligned.
#[inline(always)]
unsafe fn store<F: Form>(pair: Pair<F>, to: *mut F::Element, count: usize, bypass_cache: bool) {
    // SAFETY: the caller's promise.
    unsafe {
        if count != F::PAIR {
            Memory::store_pair_first(pair, to, count)
        } else if bypass_cache {
            Memory::stream_pair(pair, to)
        } else {
            Memory::store_pair(pair, to)
        }
    }
}

/// The bytes that hold 1 to 32 bits.
///
/// # Safety
/// They are readable.
#[inline(always)]
unsafe fn read_bits(from: *const u8, count: usize) -> u32 {
    // SAFETY: the caller's promise.
    unsafe {
        match count {
            ..=8 => from.read().into(),
            9..=16 => u16::from_le_bytes(from.cast::<[u8; 2]>().read()).into(),
            17..=24 => u32::from_le_bytes([from.read(), from.add(1).read(), from.add(2).read(), 0]),
            _ => u32::from_le_bytes(from.cast::<[u8; 4]>().read()),
        }
    }
}

/// Writes the first 1 to 32 of `bits`, and zeros up to the end of a byte.
///
/// # Safety
/// Those bytes are writable.
#[inline(always)]
unsafe fn write_bits(bits: u32, to: *mut u8, count: usize) {
    let [a, b, c, d] = (bits & u32::MAX >> (32 - count)).to_le_bytes();
    // SAFETY: the caller's promise.
    unsafe {
        match count {
            ..=8 => to.write(a),
            9..=16 => to.cast::<[u8; 2]>().write([a, b]),
            17..=24 => to.cast::<[u8; 3]>().write([a, b, c]),
            _ => to.cast::<[u8; 4]>().write([a, b, c, d]),
        }
    }
}
