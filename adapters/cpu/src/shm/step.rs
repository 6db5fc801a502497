//! The step that every collective is made of: each rank fills its slot, publishes it, and waits for all the others.
//!
//! A rank publishes a step only after it has finished reading the one before. So once a step is complete, the slot
//! of the step before is free to be filled again, and no rank has to acknowledge anything.

use super::State;
use super::link::Link;
use super::messages::Mailbox;
use super::reduce::Reducer;
use super::segment::{INLINE_BYTES, Slot};
use super::signature::Signature;
use super::wait::{Events, Goal};
use opdock_sdk::abi::OPDOCK_MISMATCH;
use opdock_sdk::{Error, Result};
use std::sync::atomic::Ordering::{Acquire, Release};

/// The steps of one call.
pub struct Steps<'a> {
    pub link: &'a Link,
    state: &'a mut State,
    signature: Signature,
    inline: bool,
    agreed: bool,
}

impl<'a> Steps<'a> {
    /// No rank puts more than `most_bytes` in a slot. Ranks whose signatures match give the same number.
    #[inline]
    pub fn new(link: &'a Link, state: &'a mut State, signature: Signature, most_bytes: usize) -> Self {
        Self { link, state, signature, inline: most_bytes <= INLINE_BYTES, agreed: false }
    }

    #[inline]
    fn data(&self, slot: &Slot) -> *mut u8 {
        if self.inline { slot.inline.get().cast() } else { slot.data.0.get().cast() }
    }

    /// Where this rank writes what the next `exchange` publishes.
    #[inline]
    pub fn outgoing(&self) -> *mut u8 {
        self.data(slot(self.link, self.link.rank, self.state.step + 1))
    }

    /// What `rank` published in the last `exchange`; valid until the next.
    #[inline]
    pub fn incoming(&self, rank: usize) -> *const u8 {
        self.data(slot(self.link, rank, self.state.step))
    }

    /// The signature that `rank` published in the last `exchange`.
    #[inline]
    pub fn signature(&self, rank: usize) -> Signature {
        // SAFETY: the step is complete, and its slots stay as they are until we publish the next.
        unsafe { *slot(self.link, rank, self.state.step).signature.get() }
    }

    /// Publishes `outgoing` and waits for every rank to do so. The first exchange of a call compares signatures.
    #[inline]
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
        if !self.agreed {
            if let Some(peer) = link.peers().find(|&peer| !self.signature.matches(&self.signature(peer))) {
                return Err(self.mismatch(peer));
            }
            self.agreed = true;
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

    /// Reduces `bytes` from every rank, in rank order: `own` for this one, and from `offset(peer)` of each peer's slot.
    ///
    /// # Safety
    /// All of these hold that many bytes, as does `output`, which is `own` or overlaps none of them.
    #[inline]
    pub unsafe fn reduce(
        &mut self,
        reducer: &Reducer,
        output: *mut u8,
        own: *const u8,
        offset: impl Fn(usize) -> usize,
        bytes: usize,
    ) {
        self.state.sources.clear();
        for rank in 0..self.link.size {
            let source = if rank == self.link.rank { own } else { self.incoming(rank).wrapping_add(offset(rank)) };
            self.state.sources.push(source);
        }
        // SAFETY: the caller vouches for the buffers.
        unsafe { reducer.run(output, &self.state.sources, bytes) }
    }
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
