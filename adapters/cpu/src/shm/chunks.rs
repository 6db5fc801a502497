//! Copies of whole chunks, for a broadcast, in which a rank only writes shared memory or only reads it.

use super::copy::Stores::{self, Cached, Streaming};
use super::segment::SLOT_BYTES;
use crate::simd::{self, CACHE_LINE, Kernel, Memory, Simd, Vector, finish_streaming};
use std::time::{Duration, Instant};

/// One stream cannot keep enough requests to memory in flight, so a chunk is copied as several, in turns.
const STREAMS: usize = 4;
const TURN_BYTES: usize = 512;
/// Not a whole number of pages, or the streams would compete for the same places in the caches.
const STREAM_BYTES: usize = SLOT_BYTES / STREAMS - TURN_BYTES;

/// As `Stores::copy`, for at most a slot that comes from main memory or goes there.
///
/// # Safety
/// Both ranges are valid and do not overlap.
pub unsafe fn copy(stores: Stores, from: *const u8, to: *mut u8, bytes: usize) {
    let head = to.addr().wrapping_neg() % CACHE_LINE;
    let done = head + STREAMS * STREAM_BYTES;
    let streams = Streams { from: from.wrapping_add(head).cast(), to: to.wrapping_add(head).cast(), stores };
    // SAFETY: the caller vouches for both ranges, and the pieces lie within them.
    unsafe {
        if bytes < done || !streams.from.is_aligned() {
            return stores.copy(from, to, bytes);
        }
        stores.copy(from, to, head);
        simd::run(streams);
        stores.copy(from.add(done), to.add(done), bytes - done);
    }
}

/// Only `copy` makes one, so both ranges hold all the streams, and `to` starts a cache line.
struct Streams {
    from: *const f32,
    to: *mut f32,
    stores: Stores,
}

impl Kernel for Streams {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self) {
        let pair_bytes = 2 * S::F32::LANES * size_of::<f32>();
        for turn in 0..STREAM_BYTES / TURN_BYTES {
            for stream in 0..STREAMS {
                for pair in 0..TURN_BYTES / pair_bytes {
                    let offset = stream * STREAM_BYTES + turn * TURN_BYTES + pair * pair_bytes;
                    // SAFETY: the pair lies within both ranges, and `Streaming` obliges the caller to finish.
                    unsafe {
                        let (pair, to) = (S::F32::load_pair(self.from.byte_add(offset)), self.to.byte_add(offset));
                        match self.stores {
                            Cached => S::F32::store_pair(pair, to),
                            Streaming => S::F32::stream_pair(pair, to),
                        }
                    }
                }
            }
        }
    }
}

/// Fills a slot that other ranks have read, with the stores that were faster when both were last tried.
///
/// Cached stores must take each line back from its readers. That is quick if they share a cache with this processor,
/// and otherwise takes twice as long as going through memory. A scheduler or hypervisor changes which at any time.
#[derive(Default)]
pub struct Refiller {
    chunks: usize,
    /// What the timed steps of the last trial took, by `Stores`. A step includes the wait for the readers.
    taken: [Duration; 2],
    timing: Option<(Stores, Instant)>,
}

impl Refiller {
    /// A trial first fills both slots untimed, since that shows what the other stores left behind.
    const UNTIMED_CHUNKS: usize = 2;
    const TRIAL_CHUNKS: usize = 4;
    const CHUNKS_BETWEEN_TRIALS: usize = 256;

    /// # Safety
    /// Both ranges hold a slot, and do not overlap.
    pub unsafe fn fill(&mut self, from: *const u8, to: *mut u8) {
        let tried = [Cached, Streaming].get(self.chunks / Self::TRIAL_CHUNKS).copied();
        let best = if self.taken[Cached as usize] <= self.taken[Streaming as usize] { Cached } else { Streaming };
        match tried {
            Some(stores) if self.chunks % Self::TRIAL_CHUNKS < Self::UNTIMED_CHUNKS => {
                self.taken[stores as usize] = Duration::ZERO;
            }
            _ => self.timing = tried.map(|stores| (stores, Instant::now())),
        }
        self.chunks = (self.chunks + 1) % Self::CHUNKS_BETWEEN_TRIALS;
        // SAFETY: the caller's promise.
        unsafe { copy(tried.unwrap_or(best), from, to, SLOT_BYTES) };
        finish_streaming();
    }

    pub fn end_step(&mut self) {
        if let Some((stores, start)) = self.timing.take() {
            self.taken[stores as usize] += start.elapsed();
        }
    }
}
