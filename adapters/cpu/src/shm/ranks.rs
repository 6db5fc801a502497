//! The ranks of a group, as the loops of a collective see them.

use super::member::Member;
use super::segment::{Block, SLOT_BYTES, Slot};

/// With `PAIR` the compiler knows that there are two, and drops every loop over them.
#[derive(Clone, Copy)]
pub struct Ranks<'a, const PAIR: bool> {
    pub member: &'a Member,
    pub own: usize,
    blocks: &'a [Block],
}

impl<'a, const PAIR: bool> Ranks<'a, PAIR> {
    #[inline(always)]
    pub fn new(member: &'a Member) -> Self {
        Self { member, own: member.rank, blocks: member.blocks() }
    }

    #[inline(always)]
    pub fn size(self) -> usize {
        if PAIR { 2 } else { self.blocks.len() }
    }

    /// The bytes of a step through the lanes. For two ranks, that is as many slots as hold `wanted`, if they fit.
    ///
    /// Long chunks save steps while both ranks are busy, so a call wants what it moves in each direction. What goes
    /// only one way takes shorter ones, so that the reader can start early.
    #[inline(always)]
    pub fn lane_chunk(self, wanted: usize) -> usize {
        let lane = self.member.lanes.bytes;
        if PAIR { wanted.next_multiple_of(SLOT_BYTES).max(SLOT_BYTES).min(lane) } else { lane }
    }

    /// As `lane_chunk`, for data that all peers read.
    #[inline(always)]
    pub fn slot_chunk(self, wanted: usize) -> usize {
        if PAIR { self.lane_chunk(wanted) } else { SLOT_BYTES }
    }

    /// The peer in a pair. In a larger group it is just some rank.
    #[inline(always)]
    pub fn other(self) -> usize {
        usize::from(self.own == 0)
    }

    /// The other ranks, starting with the next one so that not all turn to the same peer at once.
    #[inline(always)]
    pub fn peers(self) -> impl Iterator<Item = usize> {
        (1..self.size()).map(move |distance| {
            if PAIR {
                return self.own ^ 1;
            }
            let peer = self.own + distance;
            if peer < self.size() { peer } else { peer - self.size() }
        })
    }

    #[inline(always)]
    pub fn block(self, rank: usize) -> &'a Block {
        if PAIR { &self.blocks[..2][rank & 1] } else { &self.blocks[rank] }
    }

    #[inline(always)]
    pub fn slot(self, rank: usize, step: u64) -> &'a Slot {
        &self.block(rank).slots[step as usize % 2]
    }
}
