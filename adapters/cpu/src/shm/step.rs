//! The step that every collective is made of: each rank fills its slot, publishes it, and waits for all the others.
//!
//! A rank publishes a step only after it has finished reading the one before. So once a step is complete, the slot
//! of the step before is free to be filled again, and no rank has to acknowledge anything.

use super::copy::{Stores, Transfer, prefetch_for_writing};
use super::event_count::Events;
use super::mailbox::Mailbox;
use super::member::Member;
use super::ranks::Ranks;
use super::reduce::Reducer;
use super::relay::{self, Relay};
use super::segment::{CachePadded, INLINE_BYTES};
use super::signature::Signature;
use super::state::State;
use super::wait::Condition;
use crate::simd::{CACHE_LINE, finish_streaming, prefetch};
use opdock_sdk::abi::OPDOCK_MISMATCH;
use opdock_sdk::{Error, Result};
use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::{Acquire, Release};

/// Between steps, a rank reads this much of one chunk, then writes this much of the next, and so on. So the lines that
/// it writes are still in its nearest cache, and its waits for memory and for other processors overlap.
const STRIP_BYTES: usize = 1024;

/// A stretch of a message, or of each of its parts.
#[derive(Clone, Copy)]
pub struct Span {
    /// In the message.
    pub offset: usize,
    /// In the slot or lane.
    pub position: usize,
    pub length: usize,
}

impl Span {
    /// How much of it lies within a message of `bytes`.
    #[inline]
    pub fn within(self, bytes: usize) -> usize {
        bytes.saturating_sub(self.offset).min(self.length)
    }

    /// The same stretch of the next `chunk`.
    #[inline]
    pub fn after(self, chunk: usize) -> Self {
        Self { offset: self.offset + chunk, ..self }
    }

    /// Copies `bytes` of this span from an input, and asks for the next strip of it. The processor's own prefetching
    /// loses track of a stream that is read in turns with others.
    ///
    /// # Safety
    /// As for `Stores::copy`.
    #[inline(always)]
    pub unsafe fn send(self, from: *const u8, to: *mut u8, bytes: usize) {
        if self.offset > 0 && bytes == STRIP_BYTES {
            for line in 0..STRIP_BYTES / CACHE_LINE {
                prefetch(from.wrapping_add(STRIP_BYTES + line * CACHE_LINE));
            }
        }
        // SAFETY: both functions ask the same of the ranges.
        unsafe { Stores::Cached.copy(from, to, bytes) }
    }
}

/// Whom data is for.
#[derive(Clone, Copy, PartialEq)]
pub enum Audience {
    /// Through the writer's slot.
    AllPeers,
    /// Through the lanes of the two ranks.
    OnePeer,
}

/// The steps of one call.
pub struct Steps<'a, const PAIR: bool> {
    pub ranks: Ranks<'a, PAIR>,
    pub state: &'a mut State,
    /// A copy of the one in `state`, which can stay in a register.
    step: u64,
    signature: Signature,
    inline: bool,
}

impl<'a, const PAIR: bool> Steps<'a, PAIR> {
    /// No rank gives another more than `most_bytes` in a step. Ranks whose signatures match pass the same number.
    #[inline(always)]
    pub fn new(ranks: Ranks<'a, PAIR>, state: &'a mut State, signature: Signature, most_bytes: usize) -> Self {
        Self { ranks, step: state.step, state, signature, inline: most_bytes <= INLINE_BYTES }
    }

    /// Where `writer` puts its data for `reader` in `step`.
    ///
    /// The two lanes of a pair of ranks change direction with each step, so a rank writes where it has just read. A
    /// cache line then crosses between processors once for each use, and not twice.
    #[inline(always)]
    fn data(&self, audience: Audience, writer: usize, reader: usize, step: u64) -> *mut u8 {
        let ranks = self.ranks;
        // With one peer, all that does not fit inline takes the lanes.
        let reader = if PAIR { writer ^ 1 } else { reader };
        let takes_lane = if PAIR { !self.inline } else { audience == Audience::OnePeer };
        if takes_lane {
            let (owner, index) = if step.is_multiple_of(2) { (writer, reader) } else { (reader, writer) };
            return ranks.block(owner).lanes.get().cast::<u8>().wrapping_add(index * ranks.member.lanes.stride);
        }
        let slot = ranks.slot(writer, step);
        if self.inline { slot.inline.get().cast() } else { slot.data.0.get().cast() }
    }

    /// Where this rank writes what the next step shows to all. It may overwrite `incoming` at the same position.
    #[inline(always)]
    pub fn outgoing(&self, position: usize) -> *mut u8 {
        self.data(Audience::AllPeers, self.ranks.own, 0, self.step + 1).wrapping_add(position)
    }

    /// As `outgoing`, for `peer` alone.
    #[inline(always)]
    pub fn outgoing_for(&self, peer: usize, position: usize) -> *mut u8 {
        self.data(Audience::OnePeer, self.ranks.own, peer, self.step + 1).wrapping_add(position)
    }

    /// What `rank` published in the last step.
    #[inline(always)]
    pub fn incoming(&self, audience: Audience, rank: usize, position: usize) -> *const u8 {
        self.data(audience, rank, self.ranks.own, self.step).wrapping_add(position)
    }

    /// For two ranks: refills the lane from `input`, while the outputs are written with `stores`.
    #[inline(always)]
    pub fn relay(&self, input: *const u8, stores: Stores) -> Relay {
        Relay { refill: Transfer { from: input, to: self.outgoing(0) }, stores }
    }

    /// For two ranks, of which this one sends `sent` bytes and expects more: claims the lines of the outgoing `span`
    /// that it has not written and that its peer will.
    #[inline(always)]
    pub fn claim_unwritten(&self, span: Span, sent: usize, expected: usize) {
        if PAIR && sent < expected && !self.inline {
            let written = span.within(sent).next_multiple_of(CACHE_LINE);
            // SAFETY: the span lies within the lane, which is this rank's until it publishes.
            unsafe {
                relay::claim(self.outgoing(span.position + written), span.within(expected).saturating_sub(written))
            };
        }
    }

    /// The signature that `rank` published in the last step.
    #[inline(always)]
    pub fn signature(&self, rank: usize) -> Signature {
        // SAFETY: the step is complete, and its slots stay as they are until we publish the next.
        unsafe { *self.ranks.slot(rank, self.step).signature.get() }
    }

    /// Publishes what is outgoing, and waits for every rank to do so.
    #[inline(always)]
    pub fn exchange(&mut self) -> Result {
        let ranks = self.ranks;
        let member = ranks.member;
        let step = self.step + 1;
        member.check()?;
        let mine = ranks.slot(ranks.own, step);
        // SAFETY: every rank has published the step before, so none still reads this slot.
        unsafe { *mine.signature.get() = self.signature };
        mine.step.store(step, Release);
        self.step = step;
        self.state.step = step;
        let State { waiter, mailbox, .. } = &mut *self.state;
        let mut peers = ranks.peers().peekable();
        let all_arrived = || {
            while peers.next_if(|&peer| ranks.slot(peer, step).step.load(Acquire) == step).is_some() {}
            peers.peek().is_none()
        };
        if !waiter.spin(member, all_arrived) {
            waiter.wait(member, &mut Arrival { member, mailbox, step, next: 0 })?;
        }
        // Sleepers have nothing to do before the step is complete, so whoever sees that wakes them.
        member.wakeups().notify(Events::STEP);
        prefetch_for_writing(ranks.slot(ranks.own, step + 1));
        Ok(())
    }

    /// Takes the first step of the call, which fails unless all ranks made the same one.
    #[inline(always)]
    pub fn begin(&mut self) -> Result {
        self.exchange()?;
        for peer in self.ranks.peers() {
            if !self.signature.matches(&self.signature(peer)) {
                return Err(mismatch(self.ranks.member, peer, self.step));
            }
        }
        Ok(())
    }

    /// Runs a whole call, a `chunk` of bytes in each step.
    ///
    /// `write` copies a span of the input to what is outgoing, and `read` takes a span of what came in. `length` runs
    /// once, after the first step, and gives the bytes of the longest message. For two ranks, `relay` reads the start
    /// of a chunk and writes as much of the next in one loop, and gives how many bytes it has done.
    #[inline(always)]
    pub fn run(
        mut self,
        chunk: usize,
        length: impl FnOnce(&mut Self) -> Result<usize>,
        write: impl Fn(&Self, Span),
        read: impl Fn(&mut Self, Span),
        relay: impl Fn(&mut Self, Span) -> usize,
    ) -> Result {
        write(&self, Span { offset: 0, position: 0, length: chunk });
        self.begin()?;
        let bytes = length(&mut self)?;
        let mut start = 0;
        while start + chunk < bytes {
            let mut position =
                if PAIR { relay(&mut self, Span { offset: start, position: 0, length: chunk }) } else { 0 };
            while position < chunk {
                let span = Span { offset: start + position, position, length: STRIP_BYTES.min(chunk - position) };
                read(&mut self, span);
                write(&self, span.after(chunk));
                position += STRIP_BYTES;
            }
            finish_streaming();
            self.exchange()?;
            start += chunk;
        }
        read(&mut self, Span { offset: start, position: 0, length: chunk });
        if start > 0 {
            finish_streaming();
        }
        Ok(())
    }

    /// Reduces `bytes` from every rank, in rank order: `own` for this one, and `position` of what the others sent.
    ///
    /// # Safety
    /// All of these hold that many bytes, as does `output`, which is `own` or overlaps none of them.
    #[inline(always)]
    pub unsafe fn reduce(
        &mut self,
        options: &ReduceOptions,
        output: *mut u8,
        own: *const u8,
        position: usize,
        bytes: usize,
    ) {
        self.list_sources(options.audience, own, position);
        // SAFETY: the sources and the output hold `bytes`, as does the array where it is used.
        unsafe {
            if options.stores == Stores::Streaming && bytes <= STRIP_BYTES {
                let mut strip = MaybeUninit::<CachePadded<[u8; STRIP_BYTES]>>::uninit();
                options.reducer.run(strip.as_mut_ptr().cast(), &self.state.sources, bytes);
                options.stores.copy(strip.as_ptr().cast(), output, bytes);
            } else {
                options.reducer.run(output, &self.state.sources, bytes);
            }
        }
    }

    /// For two ranks: reduces the start of a chunk as `reduce` does, and puts as much of `next` in its place in the
    /// lane. Gives how much of `bytes` it has done.
    ///
    /// # Safety
    /// As for `reduce`, and `next` holds `bytes` apart from the output.
    #[inline(always)]
    pub unsafe fn reduce_and_refill(
        &mut self,
        options: &ReduceOptions,
        output: *mut u8,
        own: *const u8,
        next: *const u8,
        bytes: usize,
    ) -> usize {
        self.list_sources(options.audience, own, 0);
        // SAFETY: all ranges hold `bytes`, the lane is a source, and `run` finishes the streaming.
        unsafe { options.reducer.relay(output, &self.state.sources, bytes, self.relay(next, options.stores)) }
    }

    #[inline(always)]
    fn list_sources(&mut self, audience: Audience, own: *const u8, position: usize) {
        for peer in self.ranks.peers() {
            self.state.sources[peer] = self.incoming(audience, peer, position);
        }
        self.state.sources[self.ranks.own] = own;
    }
}

/// How the inputs of a reduction arrive, are combined, and are stored.
pub struct ReduceOptions {
    pub audience: Audience,
    pub reducer: Reducer,
    pub stores: Stores,
}

#[cold]
fn mismatch(member: &Member, peer: usize, step: u64) -> Error {
    let [first, second] = [member.rank.min(peer), member.rank.max(peer)].map(|rank| {
        let call = published(member, rank, step).expect("the step is complete");
        format!("rank {} called {}", member.name(rank), member.describe(call))
    });
    member.fail(Error::new(OPDOCK_MISMATCH, format!("ranks made different calls: {first}, but {second}")))
}

/// The call of `rank`, if it has published `step`, which is this rank's last step or its next.
#[inline]
pub fn published(member: &Member, rank: usize, step: u64) -> Option<Signature> {
    let slot = Ranks::<false>::new(member).slot(rank, step);
    // SAFETY: `rank` cannot fill the slot again before this rank publishes the step after.
    (slot.step.load(Acquire) == step).then(|| unsafe { *slot.signature.get() })
}

/// The wait for every rank to publish `step`.
struct Arrival<'a> {
    member: &'a Member,
    mailbox: &'a mut Mailbox,
    step: u64,
    /// The ranks below this have arrived.
    next: usize,
}

impl Arrival<'_> {
    #[inline]
    fn has_arrived(&self, rank: usize) -> bool {
        published(self.member, rank, self.step).is_some()
    }
}

impl Condition for Arrival<'_> {
    #[inline]
    fn poll(&mut self) -> Result<bool> {
        while self.next < self.member.size {
            if !self.has_arrived(self.next) {
                // The rank may be late because it is sending to us.
                self.mailbox.make_room(self.member)?;
                return Ok(false);
            }
            self.next += 1;
        }
        Ok(true)
    }

    fn events(&self) -> Events {
        Events::STEP.or(Events::inbox(self.member.rank))
    }

    fn late_ranks(&self) -> Vec<usize> {
        (self.next..self.member.size).filter(|&rank| !self.has_arrived(rank)).collect()
    }

    /// No rank can have finished a call of which a step is incomplete, so any that is gone went too early.
    fn blocked_by(&self, peer: usize) -> Option<Error> {
        self.member.is_gone(peer).then(|| self.member.departure(peer))
    }

    fn describe(&self) -> String {
        self.member.describe(published(self.member, self.member.rank, self.step).expect("it waits after publishing"))
    }
}
