//! Copies between the caller's buffers and shared memory, through the caches or past them.

use super::segment::SLOT_BYTES;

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
        // SAFETY: the caller vouches for both ranges.
        unsafe {
            match self {
                _ if bytes == 0 => {}
                #[cfg(target_arch = "x86_64")]
                Self::Streaming => stream(from, to, bytes),
                _ => from.copy_to_nonoverlapping(to, bytes),
            }
        }
    }
}

/// # Safety
/// Both ranges are valid and do not overlap.
#[cfg(target_arch = "x86_64")]
unsafe fn stream(from: *const u8, to: *mut u8, bytes: usize) {
    use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_stream_si128};
    const VECTOR: usize = size_of::<__m128i>();
    const LINE: usize = super::segment::CACHE_LINE;
    // SAFETY: the caller vouches for both ranges, and the vectors are stored aligned.
    unsafe {
        if !to.addr().is_multiple_of(VECTOR) || !bytes.is_multiple_of(LINE) {
            return from.copy_to_nonoverlapping(to, bytes);
        }
        for line in 0..bytes / LINE {
            for vector in 0..LINE / VECTOR {
                let offset = line * LINE + vector * VECTOR;
                _mm_stream_si128(to.add(offset).cast(), _mm_loadu_si128(from.add(offset).cast()));
            }
        }
    }
}

/// Orders earlier streaming stores before all later stores, which nothing else does.
#[inline]
pub fn finish_streaming() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has it.
    unsafe {
        std::arch::x86_64::_mm_sfence()
    };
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
