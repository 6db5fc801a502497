//! When the rows of a list are fetched from memory.
//!
//! A prefetch waits for its page walk, so only a loop that does nothing else keeps many walks in flight. Rows are
//! therefore fetched in bursts, and into the level 2 cache, which can wait for the most lines at once.

use std::ops::Range;

/// How many rows are fetched at a time.
pub const BURST: usize = 64;
/// How many rows before its turn a burst is fetched, at least.
pub const DISTANCE: usize = 48;

/// The places to fetch before those of `next` are used, when all of `whole` will be, in order.
#[inline(always)]
pub fn before(next: Range<usize>, whole: Range<usize>) -> Range<usize> {
    let start = if next.start == whole.start { next.start } else { next.start + DISTANCE };
    start.min(whole.end)..(next.end + DISTANCE).min(whole.end)
}

/// Divides `whole` into bursts.
#[inline(always)]
pub fn bursts(whole: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    whole.clone().step_by(BURST).map(move |start| start..whole.end.min(start + BURST))
}
