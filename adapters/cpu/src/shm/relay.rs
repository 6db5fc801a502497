//! What one of two ranks does between steps, as a single loop: it empties its lane, and refills or claims it.
//!
//! The lane comes from the other processor and the buffers often from memory. In turns of a few cache lines, the
//! processor waits for all of them at once. That takes a fifth less time than strips, which need a call for each copy.

use super::copy::Stores::{self, Cached};
use super::copy::{TURN_BYTES, Transfer};
use crate::simd::{self, CACHE_LINE, Kernel, Simd};

/// What follows each turn of reading a lane.
#[derive(Clone, Copy)]
pub struct Relay {
    /// From the next chunk of the input to the lane.
    pub refill: Transfer,
    /// For the outputs.
    pub stores: Stores,
}

impl Relay {
    /// Runs `received`, `own` and the refill for the whole turns in `bytes`, and gives how many bytes that was. It does
    /// nothing if a buffer is not aligned for vectors of floats.
    ///
    /// # Safety
    /// Every range holds `bytes`, and none overlaps another, except that the refill goes to where `received` comes
    /// from. `finish_streaming` follows.
    pub unsafe fn copy(self, received: Transfer, own: Option<Transfer>, bytes: usize) -> usize {
        if !(self.refill.is_aligned() && received.is_aligned() && own.is_none_or(Transfer::is_aligned)) {
            return 0;
        }
        let turns = bytes / TURN_BYTES;
        simd::run(Copies { relay: self, received, own, turns });
        turns * TURN_BYTES
    }
}

/// Only `Relay::copy` makes one, so its ranges are aligned and hold the turns.
struct Copies {
    relay: Relay,
    received: Transfer,
    own: Option<Transfer>,
    turns: usize,
}

impl Kernel for Copies {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self) {
        let Self { relay, received, own, turns } = self;
        for turn in 0..turns {
            let offset = turn * TURN_BYTES;
            // SAFETY: the turn lies within every range, and the lane is read before it is written.
            unsafe {
                relay.stores.copy_turn::<S>(received.at(offset));
                if let Some(own) = own {
                    relay.stores.copy_turn::<S>(own.at(offset));
                }
                Cached.copy_turn::<S>(relay.refill.at(offset));
            }
        }
    }
}

/// Writes to each cache line in `bytes` of a lane, whose contents are no longer needed.
///
/// A line that this processor has only read is shared with the writer's, whose next store must first have it struck
/// out here. Those requests go one by one, and take up to nine times as long as fetching lines that were written last.
///
/// # Safety
/// The range is valid, and no other rank uses it.
#[inline(always)]
pub unsafe fn claim(lane: *mut u8, bytes: usize) {
    for line in 0..bytes.div_ceil(CACHE_LINE) {
        // SAFETY: the byte lies within the range.
        unsafe { lane.add(line * CACHE_LINE).write_volatile(0) };
    }
}

/// Copies `bytes` out of a lane, and claims them.
///
/// # Safety
/// As for `Stores::copy` and `claim`.
#[inline(always)]
pub unsafe fn copy_and_claim(stores: Stores, lane: *mut u8, to: *mut u8, bytes: usize) {
    let transfer = Transfer { from: lane, to };
    let turns = if transfer.is_aligned() { bytes / TURN_BYTES } else { 0 };
    if turns > 0 {
        simd::run(Claims { stores, transfer, turns });
    }
    let done = turns * TURN_BYTES;
    // SAFETY: this is the end of both ranges.
    unsafe {
        stores.copy(lane.add(done), to.add(done), bytes - done);
        claim(lane.add(done), bytes - done);
    }
}

/// Only `copy_and_claim` makes one, so its ranges are aligned and hold the turns, and it comes from a lane.
struct Claims {
    stores: Stores,
    transfer: Transfer,
    turns: usize,
}

impl Kernel for Claims {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self) {
        for turn in 0..self.turns {
            let transfer = self.transfer.at(turn * TURN_BYTES);
            // SAFETY: the turn lies within both ranges, and is read before it is claimed.
            unsafe {
                self.stores.copy_turn::<S>(transfer);
                claim(transfer.from.cast_mut(), TURN_BYTES);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::simd::finish_streaming;

    const BYTES: usize = 5 * TURN_BYTES + 77;

    /// `BYTES` that start a given distance past a cache line, among guards.
    #[derive(Clone, PartialEq)]
    struct Buffer {
        memory: Vec<u8>,
        start: usize,
    }

    impl Buffer {
        fn new(seed: usize, past_line: usize) -> Self {
            let mut memory = vec![0xff; BYTES + 3 * CACHE_LINE];
            let start = memory.as_ptr().align_offset(CACHE_LINE) + past_line;
            for (index, byte) in memory[start..][..BYTES].iter_mut().enumerate() {
                *byte = 1 + ((seed * 31 + index) % 251) as u8;
            }
            Self { memory, start }
        }

        fn pointer(&mut self) -> *mut u8 {
            self.memory[self.start..].as_mut_ptr()
        }

        /// This buffer, with its first `bytes` from `source`.
        fn with(&self, source: &Self, bytes: usize) -> Self {
            let mut changed = self.clone();
            changed.memory[self.start..][..bytes].copy_from_slice(&source.memory[source.start..][..bytes]);
            changed
        }
    }

    fn for_each_case(test: impl Fn(&str, Stores, usize)) {
        simd::for_each_isa(|isa| {
            for stores in [Cached, Stores::Streaming] {
                for past_line in [0, 16, 4, 1] {
                    test(&format!("{isa}, {past_line} past a line"), stores, past_line);
                }
            }
        });
    }

    #[test]
    fn a_relay_moves_just_the_bytes_that_it_reports() {
        for_each_case(|case, stores, past_line| {
            let (mut lane, mut next, mut own) = (Buffer::new(1, 0), Buffer::new(2, 8), Buffer::new(3, 0));
            let (mut output, mut own_output) = (Buffer::new(4, past_line), Buffer::new(5, past_line));
            let whole = if past_line == 1 { 0 } else { 5 * TURN_BYTES };
            let expected = [output.with(&lane, whole), own_output.with(&own, whole), lane.with(&next, whole)];

            let shared = lane.pointer();
            let relay = Relay { refill: Transfer { from: next.pointer(), to: shared }, stores };
            let received = Transfer { from: shared, to: output.pointer() };
            let own = Transfer { from: own.pointer(), to: own_output.pointer() };
            // SAFETY: the five buffers are apart, and each holds the bytes.
            let done = unsafe { relay.copy(received, Some(own), BYTES) };
            finish_streaming();
            assert!(done == whole && [output, own_output, lane] == expected, "{case}");
        });
    }

    #[test]
    fn a_lane_is_read_before_each_of_its_lines_is_claimed() {
        for_each_case(|case, stores, past_line| {
            let (mut lane, mut output) = (Buffer::new(1, 0), Buffer::new(2, past_line));
            let expected = output.with(&lane, BYTES);
            let mut claimed = lane.clone();
            claimed.memory[lane.start..][..BYTES].iter_mut().step_by(CACHE_LINE).for_each(|byte| *byte = 0);
            // SAFETY: the buffers are apart, and each holds the bytes.
            unsafe { copy_and_claim(stores, lane.pointer(), output.pointer(), BYTES) };
            finish_streaming();
            assert!(output == expected && lane == claimed, "{case}");
        });
    }
}
