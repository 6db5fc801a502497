//! The step that every collective is made of: each rank fills its slot, publishes it, and waits for all the others.
//!
//! A rank publishes a step only after it has finished reading the one before. So once a step is complete, the slot
//! of the step before is free to be filled again, and no rank has to acknowledge anything.

use super::State;
use super::copy::{Stores, finish_streaming, prefetch_for_writing};
use super::link::Link;
use super::messages::Mailbox;
use super::reduce::Reducer;
use super::segment::{Apart, INLINE_BYTES, Slot};
use super::signature::Signature;
use super::wait::{Events, Goal};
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
    #[inline]
    pub fn first(length: usize) -> Self {
        Self { offset: 0, position: 0, length }
    }

    /// How much of it lies within a message of `bytes`.
    #[inline]
    pub fn within(self, bytes: usize) -> usize {
        bytes.saturating_sub(self.offset).min(self.length)
    }
}

/// Whom data is for.
#[derive(Clone, Copy)]
pub enum Route {
    /// All peers, through the writer's slot.
    Shared,
    /// One peer, through the lanes of the two ranks.
    Private,
}

/// The steps of one call.
pub struct Steps<'a> {
    pub link: &'a Link,
    state: &'a mut State,
    signature: Signature,
    inline: bool,
}

impl<'a> Steps<'a> {
    /// No rank gives another more than `most_bytes` in a step. Ranks whose signatures match pass the same number.
    #[inline]
    pub fn new(link: &'a Link, state: &'a mut State, signature: Signature, most_bytes: usize) -> Self {
        Self { link, state, signature, inline: most_bytes <= INLINE_BYTES }
    }

    /// Where `writer` puts its data for `reader` in `step`.
    ///
    /// The two lanes of a pair of ranks change direction with each step, so a rank writes where it has just read. A
    /// cache line then crosses between processors once for each use, and not twice.
    #[inline(always)]
    fn data(&self, route: Route, writer: usize, reader: usize, step: u64) -> *mut u8 {
        let link = self.link;
        let (lane, reader) = match route {
            _ if link.size == 2 => (!self.inline, 1 - writer),
            Route::Shared => (false, reader),
            Route::Private => (true, reader),
        };
        if lane {
            let (owner, index) = if step.is_multiple_of(2) { (writer, reader) } else { (reader, writer) };
            return link.block(owner).lanes.get().cast::<u8>().wrapping_add(index * link.lane_bytes);
        }
        let slot = slot(link, writer, step);
        if self.inline { slot.inline.get().cast() } else { slot.data.0.get().cast() }
    }

    /// Where this rank writes what the next step shows to all. It may overwrite `incoming` at the same position.
    #[inline(always)]
    pub fn outgoing(&self, position: usize) -> *mut u8 {
        self.data(Route::Shared, self.link.rank, 0, self.state.step + 1).wrapping_add(position)
    }

    /// As `outgoing`, for `peer` alone.
    #[inline(always)]
    pub fn outgoing_for(&self, peer: usize, position: usize) -> *mut u8 {
        self.data(Route::Private, self.link.rank, peer, self.state.step + 1).wrapping_add(position)
    }

    /// What `rank` published in the last step.
    #[inline(always)]
    pub fn incoming(&self, route: Route, rank: usize, position: usize) -> *const u8 {
        self.data(route, rank, self.link.rank, self.state.step).wrapping_add(position)
    }

    /// The signature that `rank` published in the last step.
    #[inline]
    pub fn signature(&self, rank: usize) -> Signature {
        // SAFETY: the step is complete, and its slots stay as they are until we publish the next.
        unsafe { *slot(self.link, rank, self.state.step).signature.get() }
    }

    /// Takes the first step of the call, which fails unless all ranks made the same one.
    #[inline(always)]
    pub fn begin(&mut self) -> Result {
        self.exchange()?;
        match self.link.peers().find(|&peer| !self.signature.matches(&self.signature(peer))) {
            Some(peer) => Err(self.mismatch(peer)),
            None => Ok(()),
        }
    }

    /// Publishes what is outgoing, and waits for every rank to do so.
    pub fn exchange(&mut self) -> Result {
        let (link, State { step, waiter, mailbox, .. }) = (self.link, &mut *self.state);
        link.check()?;
        *step += 1;
        let mine = slot(link, link.rank, *step);
        // SAFETY: every rank has published the step before, so none still reads this slot.
        unsafe { *mine.signature.get() = self.signature };
        mine.step.store(*step, Release);
        waiter.wait(link, &mut Arrival { link, mailbox, signature: &self.signature, step: *step, next: 0 })?;
        // Sleepers have nothing to do before the step is complete, so whoever sees that wakes them.
        link.bell().ring(Events::STEP);
        prefetch_for_writing(slot(link, link.rank, *step + 1));
        Ok(())
    }

    /// Takes the rest of a call whose first step carried the first `chunk` of a message of `bytes`.
    #[inline(always)]
    pub fn finish(
        &mut self,
        bytes: usize,
        chunk: usize,
        write: impl Fn(&Self, Span),
        read: impl Fn(&mut Self, Span),
    ) -> Result {
        let mut start = 0;
        while start + chunk < bytes {
            for position in (0..chunk).step_by(STRIP_BYTES) {
                let span = Span { offset: start + position, position, length: STRIP_BYTES.min(chunk - position) };
                read(self, span);
                write(self, Span { offset: span.offset + chunk, ..span });
            }
            finish_streaming();
            self.exchange()?;
            start += chunk;
        }
        read(self, Span { offset: start, position: 0, length: chunk });
        if start > 0 {
            finish_streaming();
        }
        Ok(())
    }

    #[cold]
    fn mismatch(&self, peer: usize) -> Error {
        let link = self.link;
        let [first, second] = [link.rank.min(peer), link.rank.max(peer)]
            .map(|rank| format!("rank {} called {}", link.name(rank), self.signature(rank).describe(link)));
        link.fail(Error::new(OPDOCK_MISMATCH, format!("ranks made different calls: {first}, but {second}")))
    }

    /// Reduces `bytes` from every rank, in rank order: `own` for this one, and `position` of what the others sent.
    ///
    /// # Safety
    /// All of these hold that many bytes, as does `output`, which is `own` or overlaps none of them.
    #[inline(always)]
    pub unsafe fn reduce(&mut self, how: &Reduction, output: *mut u8, own: *const u8, position: usize, bytes: usize) {
        for rank in 0..self.link.size {
            self.state.sources[rank] =
                if rank == self.link.rank { own } else { self.incoming(how.route, rank, position) };
        }
        // SAFETY: the caller vouches for the buffers, and a strip fits the array.
        unsafe {
            if how.stores == Stores::Streaming && bytes <= STRIP_BYTES {
                let mut strip = MaybeUninit::<Apart<[u8; STRIP_BYTES]>>::uninit();
                how.reducer.run(strip.as_mut_ptr().cast(), &self.state.sources, bytes);
                how.stores.copy(strip.as_ptr().cast(), output, bytes);
            } else {
                how.reducer.run(output, &self.state.sources, bytes);
            }
        }
    }
}

/// How the inputs of a reduction arrive, are combined, and are stored.
pub struct Reduction {
    pub route: Route,
    pub reducer: Reducer,
    pub stores: Stores,
}

#[inline]
fn slot(link: &Link, rank: usize, step: u64) -> &Slot {
    &link.block(rank).slots[step as usize % 2]
}

/// The collective in which `rank` waits for this one, whose last step was `step`.
pub fn pending_call(link: &Link, rank: usize, step: u64) -> Option<Signature> {
    let slot = slot(link, rank, step + 1);
    // SAFETY: `rank` has published the slot, and cannot fill it again before this rank joins that step.
    (slot.step.load(Acquire) == step + 1).then(|| unsafe { *slot.signature.get() })
}

/// The wait for every rank to publish `step`.
struct Arrival<'a> {
    link: &'a Link,
    mailbox: &'a mut Mailbox,
    signature: &'a Signature,
    step: u64,
    /// The ranks below this have arrived.
    next: usize,
}

impl Arrival<'_> {
    #[inline]
    fn has_arrived(&self, rank: usize) -> bool {
        rank == self.link.rank || slot(self.link, rank, self.step).step.load(Acquire) == self.step
    }
}

impl Goal for Arrival<'_> {
    #[inline]
    fn poll(&mut self) -> Result<bool> {
        while self.next < self.link.size {
            if !self.has_arrived(self.next) {
                // The rank may be late because it is sending to us.
                self.mailbox.make_room(self.link)?;
                return Ok(false);
            }
            self.next += 1;
        }
        Ok(true)
    }

    fn events(&self) -> Events {
        Events::STEP.or(Events::inbox(self.link.rank))
    }

    fn late_ranks(&self) -> Vec<usize> {
        (self.next..self.link.size).filter(|&rank| !self.has_arrived(rank)).collect()
    }

    /// No rank can have finished a call of which a step is incomplete, so any that is gone went too early.
    fn obstacle(&self) -> Option<Error> {
        self.link.peers().find(|&peer| self.link.is_gone(peer)).map(|peer| self.link.departure(peer))
    }

    fn describe(&self) -> String {
        self.signature.describe(self.link)
    }
}
