//! Each collective as a sequence of steps. Every rank takes the same number of them, and at least one.

use super::State;
use super::copy::Stores::{self, Cached, Streaming};
use super::copy::finish_streaming;
use super::link::Link;
use super::reduce::Reducer;
use super::segment::{CACHE_LINE, MAX_RANKS, SLOT_BYTES};
use super::signature::{Signature, reduction_name};
use super::step::Route::{Private, Shared};
use super::step::{Reduction, Span, Steps};
use opdock_sdk::abi::*;
use opdock_sdk::{Error, Result};

/// Up to this many bytes from all ranks together, a rank reads them all rather than take a second step.
const DIRECT_REDUCE_BYTES: usize = 32 << 10;

/// # Safety
/// The buffers are as `call` describes them.
pub unsafe fn run(link: &Link, state: &mut State, call: &opdock_collective) -> Result {
    let collective = Collective {
        link,
        call,
        send: call.send.cast::<u8>().wrapping_add(call.send_offset as usize),
        receive: call.receive.cast::<u8>().wrapping_add(call.receive_offset as usize),
        bytes: call.count as usize * call.dtype.size(),
    };
    match call.kind {
        OPDOCK_COLLECTIVE_ALL_REDUCE => collective.reduce(state, None),
        OPDOCK_COLLECTIVE_REDUCE => collective.reduce(state, Some(call.root as usize)),
        OPDOCK_COLLECTIVE_BROADCAST => collective.broadcast(state),
        OPDOCK_COLLECTIVE_ALL_GATHER => collective.all_gather(state),
        OPDOCK_COLLECTIVE_REDUCE_SCATTER => collective.reduce_scatter(state),
        OPDOCK_COLLECTIVE_ALL_TO_ALL => collective.all_to_all(state),
        OPDOCK_COLLECTIVE_BARRIER => collective.steps(state, 0).begin(),
        kind => Err(Error::unsupported(format!("shared memory has no collective of kind {kind}"))),
    }
}

/// Only `run` makes one, so its buffers are valid.
struct Collective<'a> {
    link: &'a Link,
    call: &'a opdock_collective,
    send: *const u8,
    receive: *mut u8,
    /// The size of the call's `count` elements.
    bytes: usize,
}

impl<'a> Collective<'a> {
    #[inline]
    fn steps(&self, state: &'a mut State, most_bytes: usize) -> Steps<'a> {
        Steps::new(self.link, state, Signature::even(self.call, self.call.count as usize), most_bytes)
    }

    #[inline]
    fn input(&self, offset: usize) -> *const u8 {
        self.send.wrapping_add(offset)
    }

    #[inline]
    fn output(&self, offset: usize) -> *mut u8 {
        self.receive.wrapping_add(offset)
    }

    /// For an output that may be `input`, whose lines are then in the cache already.
    #[inline]
    fn stores_over(&self, input: *const u8, bytes: usize) -> Stores {
        if input == self.receive { Cached } else { Stores::for_output(bytes) }
    }

    /// For an output that has a part for each rank. `Steps::finish` fences only a call of several steps.
    #[inline]
    fn stores_for_parts(&self, longest: usize) -> Stores {
        if longest > SLOT_BYTES { Stores::for_output(longest * self.link.size) } else { Cached }
    }

    /// The elements that `counts`, one of the call's lists, gives for `rank`.
    #[inline]
    fn count(&self, counts: *const i64, rank: usize) -> usize {
        // SAFETY: a list has an entry for each rank.
        (if counts.is_null() { self.call.count } else { unsafe { *counts.add(rank) } }) as usize
    }

    /// Each rank with the start and the size, in bytes, of its part of a buffer that `counts` divides.
    #[inline]
    fn parts(&self, counts: *const i64) -> impl Iterator<Item = (usize, usize, usize)> {
        (0..self.link.size).scan(0, move |end, rank| {
            let bytes = self.count(counts, rank) * self.call.dtype.size();
            *end += bytes;
            Some((rank, *end - bytes, bytes))
        })
    }

    #[inline]
    fn reducer(&self, state: &mut State) -> Result<Reducer> {
        Reducer::new(self.call.dtype, self.call.reduction).ok_or_else(|| self.refuse_reduction(state))
    }

    /// Takes a step all the same, in case the other ranks made a call that can be run.
    #[cold]
    fn refuse_reduction(&self, state: &mut State) -> Error {
        let (dtype, reduction) = (self.call.dtype, reduction_name(self.call.reduction));
        let refusal = Error::unsupported(format!("shared memory cannot reduce {dtype} by {reduction}"));
        self.steps(state, 0).begin().err().unwrap_or(refusal)
    }

    fn broadcast(&self, state: &'a mut State) -> Result {
        let (root, bytes) = (self.call.root as usize, self.bytes);
        let is_root = self.link.rank == root;
        // A root that sends chunk after chunk would have to fetch each line back from a reader before writing it.
        let (to_slot, to_output) = (if bytes > 2 * SLOT_BYTES { Streaming } else { Cached }, Stores::for_output(bytes));
        let write = |steps: &Steps, span: Span| {
            if is_root {
                // SAFETY: the span lies within the buffer, and fits a slot.
                unsafe { to_slot.copy(self.input(span.offset), steps.outgoing(span.position), span.within(bytes)) };
            }
        };
        let mut steps = self.steps(state, bytes);
        write(&steps, Span::first(SLOT_BYTES));
        if to_slot == Streaming {
            finish_streaming();
        }
        steps.begin()?;
        steps.finish(bytes, SLOT_BYTES, write, |steps, span| {
            if !is_root {
                let from = steps.incoming(Shared, root, span.position);
                // SAFETY: as above.
                unsafe { to_output.copy(from, self.output(span.offset), span.within(bytes)) };
            }
        })
    }

    /// Reduces to `root`, or to every rank.
    fn reduce(&self, state: &'a mut State, root: Option<usize>) -> Result {
        let (reducer, bytes, &Link { rank, size, .. }) = (self.reducer(state)?, self.bytes, self.link);
        let receives = root.is_none_or(|root| root == rank);
        if size > 2 && bytes > CACHE_LINE.max(DIRECT_REDUCE_BYTES / size) {
            return self.reduce_in_parts(state, reducer, receives);
        }
        let how = Reduction { route: Shared, reducer, stores: self.stores_over(self.send, bytes) };
        let write = |steps: &Steps, span: Span| {
            if root != Some(rank) {
                // SAFETY: the span lies within the input, and fits a slot.
                unsafe { Cached.copy(self.input(span.offset), steps.outgoing(span.position), span.within(bytes)) };
            }
        };
        let mut steps = self.steps(state, bytes);
        write(&steps, Span::first(SLOT_BYTES));
        steps.begin()?;
        steps.finish(bytes, SLOT_BYTES, write, |steps, span| {
            if receives {
                let (output, own) = (self.output(span.offset), self.input(span.offset));
                // SAFETY: every peer has published this span, and our buffers are the same or disjoint.
                unsafe { steps.reduce(&how, output, own, span.position, span.within(bytes)) };
            }
        })
    }

    /// A reduce-scatter, with an all-gather one step behind it. Each rank reduces one part of the message, and so
    /// moves twice its size however many ranks there are.
    #[inline(never)]
    fn reduce_in_parts(&self, state: &'a mut State, reducer: Reducer, receives: bool) -> Result {
        let link = self.link;
        let part = self.bytes.div_ceil(link.size).next_multiple_of(CACHE_LINE);
        let chunk = link.lane_bytes.min(part);
        // The start and the length of a span in the part of a rank.
        let locate = |rank: usize, span: Span| {
            (rank * part + span.offset, span.within(self.bytes.saturating_sub(rank * part).min(part)))
        };
        let (how, stores) = (Reduction { route: Private, reducer, stores: Cached }, Stores::for_output(self.bytes));
        let write = |steps: &Steps, span: Span| {
            for peer in link.peers() {
                let (start, length) = locate(peer, span);
                // SAFETY: the span lies within the input, and fits a lane.
                unsafe { Cached.copy(self.input(start), steps.outgoing_for(peer, span.position), length) };
            }
        };
        let mut steps = self.steps(state, chunk);
        write(&steps, Span::first(chunk));
        steps.begin()?;
        steps.finish(part + chunk, chunk, write, |steps, span| {
            let (start, length) = locate(link.rank, span);
            // SAFETY: every peer has published this span, and the output is our slot, which no rank reads yet.
            unsafe { steps.reduce(&how, steps.outgoing(span.position), self.input(start), span.position, length) };
            if receives && span.offset >= chunk {
                for owner in link.peers().chain([link.rank]) {
                    let (start, length) = locate(owner, Span { offset: span.offset - chunk, ..span });
                    // SAFETY: the owner has published this span. In place, it replaces input that has been used.
                    unsafe { stores.copy(steps.incoming(Shared, owner, span.position), self.output(start), length) };
                }
            }
        })
    }

    fn reduce_scatter(&self, state: &'a mut State) -> Result {
        let (reducer, link, bytes) = (self.reducer(state)?, self.link, self.bytes);
        let how = Reduction { route: Private, reducer, stores: self.stores_over(self.input(link.rank * bytes), bytes) };
        let write = |steps: &Steps, span: Span| {
            for peer in link.peers() {
                let (from, to) = (self.input(peer * bytes + span.offset), steps.outgoing_for(peer, span.position));
                // SAFETY: the span lies within that rank's part of the input, and fits a lane.
                unsafe { Cached.copy(from, to, span.within(bytes)) };
            }
        };
        let mut steps = self.steps(state, bytes);
        write(&steps, Span::first(link.lane_bytes));
        steps.begin()?;
        steps.finish(bytes, link.lane_bytes, write, |steps, span| {
            let (output, own) = (self.output(span.offset), self.input(link.rank * bytes + span.offset));
            // SAFETY: every peer has published this span, and the output is our part of the input or apart from it.
            unsafe { steps.reduce(&how, output, own, span.position, span.within(bytes)) };
        })
    }

    fn all_gather(&self, state: &'a mut State) -> Result {
        let (link, counts, element) = (self.link, self.call.receive_counts, self.call.dtype.size());
        let expected = |rank| self.count(counts, rank);
        let own = expected(link.rank);
        let uneven = !counts.is_null() && link.peers().any(|peer| expected(peer) != own);
        let (signature, longest) = match uneven {
            true => (
                Signature::uneven(link, self.call, |_| own, expected),
                link.peers().map(expected).fold(own, usize::max),
            ),
            false => (Signature::even(self.call, own), own),
        };
        let write = |steps: &Steps, span: Span| {
            // SAFETY: the span lies within the input, and fits a slot.
            unsafe { Cached.copy(self.input(span.offset), steps.outgoing(span.position), span.within(own * element)) };
        };
        let mut steps = Steps::new(link, state, signature, if uneven { SLOT_BYTES } else { own * element });
        write(&steps, Span::first(SLOT_BYTES));
        steps.begin()?;
        if uneven {
            compare_counts(&mut steps, &|_| own, &expected)?;
        }
        let stores = self.stores_for_parts(longest * element);
        steps.finish(longest * element, SLOT_BYTES, write, |steps, span| {
            for (rank, start, bytes) in self.parts(counts) {
                let from = if rank == link.rank {
                    self.input(span.offset)
                } else {
                    steps.incoming(Shared, rank, span.position)
                };
                let to = self.output(start + span.offset);
                if from != to {
                    // SAFETY: the rank has published this span of its part. Our input is that part or apart from it.
                    unsafe { stores.copy(from, to, span.within(bytes)) };
                }
            }
        })
    }

    fn all_to_all(&self, state: &'a mut State) -> Result {
        let (link, element) = (self.link, self.call.dtype.size());
        let (send_counts, receive_counts) = (self.call.send_counts, self.call.receive_counts);
        let (sent, expected) = (|rank| self.count(send_counts, rank), |rank| self.count(receive_counts, rank));
        let uneven = !send_counts.is_null();
        let write = |steps: &Steps, span: Span| {
            for (rank, start, bytes) in self.parts(send_counts) {
                if rank != link.rank {
                    let (from, to) = (self.input(start + span.offset), steps.outgoing_for(rank, span.position));
                    // SAFETY: the span lies within that rank's part of the input, and fits a lane.
                    unsafe { Cached.copy(from, to, span.within(bytes)) };
                }
            }
        };
        let mut steps = match uneven {
            true => Steps::new(link, state, Signature::uneven(link, self.call, sent, expected), SLOT_BYTES),
            false => self.steps(state, self.bytes),
        };
        write(&steps, Span::first(link.lane_bytes));
        steps.begin()?;
        let (mut longest, mut own_start) = (self.bytes, link.rank * self.bytes);
        if uneven {
            compare_counts(&mut steps, &sent, &expected)?;
            longest = (0..link.size).map(|rank| steps.signature(rank).count as usize * element).fold(0, usize::max);
            own_start = (0..link.rank).map(sent).sum::<usize>() * element;
        }
        let stores = self.stores_for_parts(longest);
        steps.finish(longest, link.lane_bytes, write, |steps, span| {
            for (rank, start, bytes) in self.parts(receive_counts) {
                let from = match rank == link.rank {
                    true => self.input(own_start + span.offset),
                    false => steps.incoming(Private, rank, span.position),
                };
                // SAFETY: the rank has published this span of its part, and all ranks agree on the sizes.
                unsafe { stores.copy(from, self.output(start + span.offset), span.within(bytes)) };
            }
        })
    }
}

/// Fails on every rank if any two disagree on a count. Only then do the lists travel, in a step of their own.
fn compare_counts(steps: &mut Steps, sent: &dyn Fn(usize) -> usize, expected: &dyn Fn(usize) -> usize) -> Result {
    type Entry = [usize; 2];
    const _: () = assert!(MAX_RANKS * size_of::<Entry>() <= SLOT_BYTES);
    let link = steps.link;
    if Signature::digests_agree((0..link.size).map(|rank| steps.signature(rank))) {
        return Ok(());
    }
    for rank in 0..link.size {
        // SAFETY: a slot holds an entry for each rank.
        unsafe { *steps.outgoing(0).cast::<Entry>().add(rank) = [sent(rank), expected(rank)] };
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
