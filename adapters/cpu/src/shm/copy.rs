//! Copies between the caller's buffers and shared memory, through the caches or past them.

use super::segment::SLOT_BYTES;
use crate::simd::{self, CACHE_LINE, Kernel, Memory, Simd, Vector};

const LONG_COPY_BYTES: usize = 1024;
/// How much of one stream a loop takes before it turns to the next. A whole number of vectors of any kind.
pub const TURN_BYTES: usize = 256;

/// The two ends of a copy.
#[derive(Clone, Copy)]
pub struct Transfer {
    pub from: *const u8,
    pub to: *mut u8,
}

impl Transfer {
    #[inline(always)]
    pub fn at(self, offset: usize) -> Self {
        Self { from: self.from.wrapping_add(offset), to: self.to.wrapping_add(offset) }
    }

    /// Whether its bytes can travel as floats.
    #[inline(always)]
    pub fn is_aligned(self) -> bool {
        self.from.cast::<f32>().is_aligned() && self.to.cast::<f32>().is_aligned()
    }
}

/// How a copy writes.
#[derive(Clone, Copy, PartialEq)]
pub enum Stores {
    Cached,
    /// Straight to memory, without first fetching what they overwrite. `finish_streaming` must follow.
    Streaming,
}

impl Stores {
    /// For an output of `bytes`, which from some size on would not stay in the caches anyway.
    #[inline]
    pub fn for_output(bytes: usize) -> Self {
        if bytes >= 8 << 20 { Self::Streaming } else { Self::Cached }
    }

    /// For an output with a part for each of `ranks`. A call of one step never streams, and so needs no fence.
    #[inline]
    pub fn for_parts(longest: usize, ranks: usize) -> Self {
        if longest > SLOT_BYTES { Self::for_output(longest.saturating_mul(ranks)) } else { Self::Cached }
    }

    /// # Safety
    /// Unless `bytes` is 0, both ranges are valid and do not overlap.
    #[inline(always)]
    pub unsafe fn copy(self, from: *const u8, to: *mut u8, bytes: usize) {
        // SAFETY: both ranges hold `bytes`, and with none they are not touched.
        unsafe {
            match bytes {
                0 => {}
                1..LONG_COPY_BYTES => from.copy_to_nonoverlapping(to, bytes),
                _ => self.copy_long(from, to, bytes),
            }
        }
    }

    /// Copies `TURN_BYTES`, as part of a kernel.
    ///
    /// # Safety
    /// Both ranges are valid and do not overlap, and the transfer is aligned.
    #[inline(always)]
    pub unsafe fn copy_turn<S: Simd>(self, Transfer { from, to }: Transfer) {
        let turn = Lines { from: from.cast(), to: to.cast(), lines: TURN_BYTES / CACHE_LINE };
        match self {
            Self::Streaming if to.addr().is_multiple_of(CACHE_LINE) => {
                let pair_floats = 2 * S::F32::LANES;
                for pair in 0..TURN_BYTES / size_of::<f32>() / pair_floats {
                    let index = pair * pair_floats;
                    // SAFETY: the pair lies within both ranges, and `Streaming` obliges the caller to finish.
                    unsafe { S::F32::stream_pair(S::F32::load_pair(turn.from.add(index)), turn.to.add(index)) };
                }
            }
            #[cfg(target_arch = "x86_64")]
            Self::Streaming if to.addr().is_multiple_of(16) => _ = turn.stream(),
            _ => _ = turn.run::<S>(),
        }
    }

    /// # Safety
    /// Both ranges are valid and do not overlap.
    unsafe fn copy_long(self, from: *const u8, to: *mut u8, bytes: usize) {
        let whole = Lines { from: from.cast(), to: to.cast(), lines: bytes / CACHE_LINE };
        let done = match self {
            #[cfg(target_arch = "x86_64")]
            Self::Streaming if to.addr().is_multiple_of(16) => whole.stream(),
            _ if whole.from.is_aligned() && whole.to.is_aligned() => simd::run(whole),
            _ => 0,
        };
        if done < bytes {
            // SAFETY: this is the end of both ranges.
            unsafe { from.add(done).copy_to_nonoverlapping(to.add(done), bytes - done) };
        }
    }
}

/// A copy that always goes forwards, and gives its size. `memcpy` goes backwards for some distances between the two
/// ranges, which hides from the processor that one strip continues the last.
///
/// Only `Stores` makes one, so its ranges are valid, and aligned for the way that it is run.
struct Lines {
    from: *const f32,
    to: *mut f32,
    lines: usize,
}

const FLOATS_PER_LINE: usize = CACHE_LINE / size_of::<f32>();

impl Kernel for Lines {
    type Output = usize;

    #[inline(always)]
    fn run<S: Simd>(self) -> usize {
        for vector in 0..self.lines * (FLOATS_PER_LINE / S::F32::LANES) {
            let index = vector * S::F32::LANES;
            // SAFETY: the vector lies within both ranges.
            unsafe { S::F32::load(self.from.add(index)).store(self.to.add(index)) };
        }
        self.lines * CACHE_LINE
    }
}

#[cfg(target_arch = "x86_64")]
impl Lines {
    #[inline(always)]
    fn stream(self) -> usize {
        use std::arch::x86_64::{_mm_loadu_ps, _mm_stream_ps};
        for line in 0..self.lines {
            for index in [0, 4, 8, 12].map(|lane| line * FLOATS_PER_LINE + lane) {
                // SAFETY: the vector lies within both ranges, and its target is aligned.
                unsafe { _mm_stream_ps(self.to.add(index), _mm_loadu_ps(self.from.add(index))) };
            }
        }
        self.lines * CACHE_LINE
    }
}

/// Starts to take the cache line at `address` from the processors that have read it.
#[inline]
pub fn prefetch_for_writing<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and the x86-64 processors that lack this one ignore it.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, preserves_flags, readonly))
    };
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}
