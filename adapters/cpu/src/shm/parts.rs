//! Buffers that have a part for each rank, and the check that ranks agree on the sizes of those parts.

use super::segment::{MAX_RANKS, SLOT_BYTES};
use super::signature::Signature;
use super::step::Route::Shared;
use super::step::Steps;
use opdock_sdk::abi::{OPDOCK_MISMATCH, opdock_collective};
use opdock_sdk::{Error, Result};

/// The elements for, or from, each rank.
#[derive(Clone, Copy)]
pub struct Parts {
    /// One of the lists of the call in progress, or null if every part has `each`.
    listed: *const i64,
    each: usize,
    pub ranks: usize,
}

impl Parts {
    #[inline(always)]
    pub fn new(call: &opdock_collective, listed: *const i64, ranks: usize) -> Self {
        Self { listed, each: call.count as usize, ranks }
    }

    #[inline(always)]
    pub fn equal(each: usize, ranks: usize) -> Self {
        Self { listed: std::ptr::null(), each, ranks }
    }

    #[inline(always)]
    pub fn count(self, rank: usize) -> usize {
        // SAFETY: a call's list has an entry for each rank.
        if self.listed.is_null() { self.each } else { unsafe { *self.listed.add(rank) as usize } }
    }

    #[inline(always)]
    pub fn longest(self) -> usize {
        (0..self.ranks).map(|rank| self.count(rank)).fold(0, usize::max)
    }

    #[inline(always)]
    pub fn differ(self) -> bool {
        (1..self.ranks).any(|rank| self.count(rank) != self.count(0))
    }

    /// Each rank with the start and the size of its part, for elements of that many bytes.
    #[inline(always)]
    pub fn locate(self, element: usize) -> impl Iterator<Item = (usize, usize, usize)> {
        let mut end = 0;
        (0..self.ranks).map(move |rank| {
            let bytes = self.count(rank) * element;
            end += bytes;
            (rank, end - bytes, bytes)
        })
    }
}

/// Fails on every rank if any two disagree on a count. Only then do the lists travel, in a step of their own.
pub fn compare_counts<const PAIR: bool>(steps: &mut Steps<PAIR>, sent: Parts, expected: Parts) -> Result {
    type Entry = [usize; 2];
    const _: () = assert!(MAX_RANKS * size_of::<Entry>() <= SLOT_BYTES);
    let link = steps.ranks.link;
    if Signature::digests_agree((0..link.size).map(|rank| steps.signature(rank))) {
        return Ok(());
    }
    for rank in 0..link.size {
        // SAFETY: a slot holds an entry for each rank.
        unsafe { *steps.outgoing(0).cast::<Entry>().add(rank) = [sent.count(rank), expected.count(rank)] };
    }
    steps.exchange()?;
    // SAFETY: every rank has published such a table, and none writes again.
    let entry = |rank: usize, peer: usize| unsafe { *steps.incoming(Shared, rank, 0).cast::<Entry>().add(peer) };
    let call = steps.signature(link.rank).describe(link);
    let mut message = format!("ranks made different calls to {call}");
    let mut pairs = (0..link.size).flat_map(|from| (0..link.size).map(move |to| (from, to)));
    if let Some((from, to)) = pairs.find(|&(from, to)| entry(from, to)[0] != entry(to, from)[1]) {
        let (sent, expected, from, to) = (entry(from, to)[0], entry(to, from)[1], link.name(from), link.name(to));
        message += &format!(": rank {from} sends {sent} elements to rank {to}, but rank {to} expects {expected}");
    }
    Err(link.fail(Error::new(OPDOCK_MISMATCH, message)))
}
