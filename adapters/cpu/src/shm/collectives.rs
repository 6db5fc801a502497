//! Each collective as a sequence of steps. Every rank takes the same number of them, and at least one.

use super::State;
use super::link::Link;
use super::reduce::Reducer;
use super::segment::{CACHE_LINE, SLOT_BYTES};
use super::signature::{Signature, reduction_name};
use super::step::Steps;
use opdock_sdk::abi::*;
use opdock_sdk::{Error, Result};
use std::ptr::copy_nonoverlapping;

/// What a rank moves to a peer in one step: enough to hide the wait, and little enough to stay in its cache.
const CHUNK_BYTES: usize = 64 << 10;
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
        OPDOCK_COLLECTIVE_BARRIER => collective.steps(state, 0).exchange(),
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

    /// The bytes for each rank in a slot that holds something for all of them.
    #[inline]
    fn piece_bytes(&self) -> usize {
        if self.link.size <= SLOT_BYTES / CHUNK_BYTES {
            return CHUNK_BYTES;
        }
        SLOT_BYTES / self.link.size / CACHE_LINE * CACHE_LINE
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
        self.steps(state, 0).exchange().err().unwrap_or(refusal)
    }

    fn broadcast(&self, state: &'a mut State) -> Result {
        let root = self.call.root as usize;
        let mut steps = self.steps(state, self.bytes);
        for (offset, length) in chunks(self.bytes, CHUNK_BYTES) {
            if self.link.rank == root {
                // SAFETY: the chunk lies within the buffer, and fits a slot.
                unsafe { copy(self.send, offset, steps.outgoing(), 0, length) };
            }
            steps.exchange()?;
            if self.link.rank != root {
                // SAFETY: as above.
                unsafe { copy(steps.incoming(root), 0, self.receive, offset, length) };
            }
        }
        Ok(())
    }

    /// Reduces to `root`, or to every rank.
    fn reduce(&self, state: &'a mut State, root: Option<usize>) -> Result {
        let (reducer, rank, size) = (self.reducer(state)?, self.link.rank, self.link.size);
        let mut steps = self.steps(state, self.bytes);
        let receives = root.is_none_or(|root| root == rank);
        if size > 2 && self.bytes > DIRECT_REDUCE_BYTES / size && self.bytes > CACHE_LINE {
            return self.reduce_in_pieces(steps, &reducer, receives);
        }
        for (offset, length) in chunks(self.bytes, CHUNK_BYTES) {
            if root != Some(rank) {
                // SAFETY: the chunk lies within the buffer, and fits a slot.
                unsafe { copy(self.send, offset, steps.outgoing(), 0, length) };
            }
            steps.exchange()?;
            if receives {
                let (output, own) = (self.receive.wrapping_add(offset), self.send.wrapping_add(offset));
                // SAFETY: every peer has published this chunk, and our buffers are the same or disjoint.
                unsafe { steps.reduce(&reducer, output, own, |_| 0, length) };
            }
        }
        Ok(())
    }

    /// Each rank reduces one piece of each chunk, so that it moves twice the message however many ranks there are.
    /// A slot holds a piece for each peer and, in the rank's own place, its result for the chunk before.
    fn reduce_in_pieces(&self, mut steps: Steps, reducer: &Reducer, receives: bool) -> Result {
        let (link, rank) = (self.link, self.link.rank);
        let piece = self.piece_bytes().min(self.bytes.div_ceil(link.size).next_multiple_of(CACHE_LINE));
        let chunk = piece * link.size;
        let piece_of =
            |start: usize, rank: usize| (start + rank * piece, rest(self.bytes, start + rank * piece, piece));
        for start in (0..self.bytes + chunk).step_by(chunk) {
            for peer in link.peers() {
                let (offset, length) = piece_of(start, peer);
                // SAFETY: the piece lies within the buffer, and a slot holds one for each rank.
                unsafe { copy(self.send, offset, steps.outgoing(), peer * piece, length) };
            }
            steps.exchange()?;
            if receives && start > 0 {
                for owner in link.peers().chain([rank]) {
                    let (offset, length) = piece_of(start - chunk, owner);
                    // SAFETY: as above. In place, this overwrites only input that has been sent or reduced.
                    unsafe { copy(steps.incoming(owner), owner * piece, self.receive, offset, length) };
                }
            }
            let (offset, length) = piece_of(start, rank);
            let (output, own) = (steps.outgoing().wrapping_add(rank * piece), self.send.wrapping_add(offset));
            // SAFETY: every peer has published this piece, and the output is in our other slot.
            unsafe { steps.reduce(reducer, output, own, |_| rank * piece, length) };
        }
        Ok(())
    }

    fn reduce_scatter(&self, state: &'a mut State) -> Result {
        let (reducer, link) = (self.reducer(state)?, self.link);
        let piece = self.piece_bytes().min(self.bytes);
        let mut steps = self.steps(state, piece * (link.size - 1));
        for (offset, length) in chunks(self.bytes, piece) {
            for peer in link.peers() {
                let place = place(link.rank, peer) * piece;
                // SAFETY: the input has a part for each rank, and a slot holds a piece of each.
                unsafe { copy(self.send, peer * self.bytes + offset, steps.outgoing(), place, length) };
            }
            steps.exchange()?;
            let output = self.receive.wrapping_add(offset);
            let own = self.send.wrapping_add(link.rank * self.bytes + offset);
            // SAFETY: every peer has published this piece, and the output is our part of the input or apart from it.
            unsafe { steps.reduce(&reducer, output, own, |peer| place(peer, link.rank) * piece, length) };
        }
        Ok(())
    }

    fn all_gather(&self, state: &'a mut State) -> Result {
        let (link, counts, element) = (self.link, self.call.receive_counts, self.call.dtype.size());
        let expected = |rank| self.count(counts, rank);
        let own = expected(link.rank);
        let uneven = !counts.is_null() && link.peers().any(|peer| expected(peer) != own);
        let (signature, longest) = match uneven {
            true => (
                Signature::uneven(link, self.call, |_| own, expected),
                (0..link.size).map(expected).fold(0, usize::max),
            ),
            false => (Signature::even(self.call, own), own),
        };
        let mut steps = Steps::new(link, state, signature, if uneven { SLOT_BYTES } else { own * element });
        for (offset, _) in chunks(longest * element, CHUNK_BYTES) {
            // SAFETY: the chunk lies within the input, and fits a slot.
            unsafe { copy(self.send, offset, steps.outgoing(), 0, rest(own * element, offset, CHUNK_BYTES)) };
            steps.exchange()?;
            if uneven && offset == 0 {
                compare_counts(&mut steps, |_| own, expected)?;
            }
            for (rank, start, bytes) in self.parts(counts) {
                let length = rest(bytes, offset, CHUNK_BYTES);
                if rank != link.rank {
                    // SAFETY: the chunk lies within that rank's part, and the rank has published it.
                    unsafe { copy(steps.incoming(rank), 0, self.receive, start + offset, length) };
                } else if self.send != self.receive.wrapping_add(start) {
                    // SAFETY: an input that is not our part of the output lies apart from it.
                    unsafe { copy(self.send, offset, self.receive, start + offset, length) };
                }
            }
        }
        Ok(())
    }

    fn all_to_all(&self, state: &'a mut State) -> Result {
        let (link, element) = (self.link, self.call.dtype.size());
        let (send_counts, receive_counts) = (self.call.send_counts, self.call.receive_counts);
        let (sent, expected) = (|rank| self.count(send_counts, rank), |rank| self.count(receive_counts, rank));
        let (uneven, piece) = (!send_counts.is_null(), self.piece_bytes());
        let signature = match uneven {
            true => Signature::uneven(link, self.call, sent, expected),
            false => Signature::even(self.call, self.call.count as usize),
        };
        // A rank packs its pieces as closely as its longest allows.
        let stride = |signature: Signature| piece.min(signature.count as usize * element);
        let most_bytes = if uneven { SLOT_BYTES } else { stride(signature) * (link.size - 1) };
        let mut steps = Steps::new(link, state, signature, most_bytes);
        let (mut offset, mut longest, mut own_start) = (0, self.bytes, 0);
        loop {
            for (rank, start, bytes) in self.parts(send_counts) {
                if rank == link.rank {
                    own_start = start;
                    continue;
                }
                let place = place(link.rank, rank) * stride(signature);
                // SAFETY: the piece lies within that rank's part, and a slot holds one for each rank.
                unsafe { copy(self.send, start + offset, steps.outgoing(), place, rest(bytes, offset, piece)) };
            }
            steps.exchange()?;
            if uneven && offset == 0 {
                compare_counts(&mut steps, sent, expected)?;
                longest = (0..link.size).map(|rank| steps.signature(rank).count as usize * element).fold(0, usize::max);
            }
            let last = offset + piece >= longest;
            for (rank, start, bytes) in self.parts(receive_counts) {
                if rank == link.rank {
                    // Our own part may be longer than any that travels.
                    let length = rest(bytes.min(sent(rank) * element), offset, if last { usize::MAX } else { piece });
                    // SAFETY: the bytes lie within our part of both buffers.
                    unsafe { copy(self.send, own_start + offset, self.receive, start + offset, length) };
                } else {
                    let place = place(rank, link.rank) * stride(steps.signature(rank));
                    // SAFETY: the piece lies within that rank's part, and the rank has published it.
                    unsafe {
                        copy(steps.incoming(rank), place, self.receive, start + offset, rest(bytes, offset, piece))
                    };
                }
            }
            if last {
                return Ok(());
            }
            offset += piece;
        }
    }
}

/// Fails on every rank if any two disagree on a count. Only then do the lists travel, in a step of their own.
fn compare_counts(steps: &mut Steps, sent: impl Fn(usize) -> usize, expected: impl Fn(usize) -> usize) -> Result {
    let link = steps.link;
    if Signature::digests_agree((0..link.size).map(|rank| steps.signature(rank))) {
        return Ok(());
    }
    for rank in 0..link.size {
        // SAFETY: a slot holds a cache line for each rank.
        unsafe { *steps.outgoing().cast::<[usize; 2]>().add(rank) = [sent(rank), expected(rank)] };
    }
    steps.exchange()?;
    // SAFETY: every rank has published such a table.
    let entry = |rank: usize, peer: usize| unsafe { *steps.incoming(rank).cast::<[usize; 2]>().add(peer) };
    let call = steps.signature(link.rank).describe(link);
    let mut message = format!("ranks made different calls to {call}");
    let mut pairs = (0..link.size).flat_map(|from| (0..link.size).map(move |to| (from, to)));
    if let Some((from, to)) = pairs.find(|&(from, to)| entry(from, to)[0] != entry(to, from)[1]) {
        let (sent, expected, from, to) = (entry(from, to)[0], entry(to, from)[1], link.name(from), link.name(to));
        message += &format!(": rank {from} sends {sent} elements to rank {to}, but rank {to} expects {expected}");
    }
    Err(link.fail(Error::new(OPDOCK_MISMATCH, message)))
}

/// The position of the piece for `reader` in the slot of `writer`, which holds none for itself.
#[inline]
fn place(writer: usize, reader: usize) -> usize {
    reader - usize::from(reader > writer)
}

/// What is left of `bytes` from `offset` on, up to `most`.
#[inline]
fn rest(bytes: usize, offset: usize, most: usize) -> usize {
    bytes.saturating_sub(offset).min(most)
}

/// The offset and length of each chunk. An empty message has one, for its signature.
#[inline]
fn chunks(bytes: usize, chunk: usize) -> impl Iterator<Item = (usize, usize)> {
    let offsets = std::iter::successors(Some(0), move |offset| Some(offset + chunk).filter(|&next| next < bytes));
    offsets.map(move |offset| (offset, rest(bytes, offset, chunk)))
}

/// # Safety
/// Unless `bytes` is 0, both ranges are valid and do not overlap.
#[inline]
pub unsafe fn copy(from: *const u8, from_offset: usize, to: *mut u8, to_offset: usize, bytes: usize) {
    if bytes > 0 {
        // SAFETY: the caller vouches for both ranges.
        unsafe { copy_nonoverlapping(from.add(from_offset), to.add(to_offset), bytes) }
    }
}
