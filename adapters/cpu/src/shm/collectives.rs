//! Each collective as a sequence of steps. Every rank takes the same number of them, and at least one.

use super::buffers::Buffers;
use super::copy::Stores::{self, Cached};
use super::member::Member;
use super::ranks::Ranks;
use super::reduce::Reducer;
use super::segment::{INLINE_BYTES, SLOT_BYTES};
use super::signature::Signature;
use super::state::State;
use super::step::Audience::{AllPeers, OnePeer};
use super::step::{ReduceOptions, Span, Steps};
use super::uneven::compare_counts;
use super::{chunks, pair};
use crate::simd::{CACHE_LINE, finish_streaming};
use opdock_sdk::{Collective, CollectiveKind, Counts, Error, Operation, Part, Reduction, Result};

/// Up to this many bytes from all ranks together, a rank reads them all rather than take a second step.
const DIRECT_REDUCE_BYTES: usize = 32 << 10;

#[inline(always)]
pub fn run(member: &Member, state: &mut State, call: Collective) -> Result {
    if member.size == 2 { select::<true>(member, state, call) } else { select::<false>(member, state, call) }
}

#[inline(always)]
fn select<const PAIR: bool>(member: &Member, state: &mut State, call: Collective) -> Result {
    match call.operation() {
        Operation::AllReduce { count, reduction } | Operation::Reduce { count, reduction, .. } => {
            reduce::<PAIR>(member, state, call, count, reduction)
        }
        Operation::Broadcast { count, root } => broadcast::<PAIR>(member, state, call, count, root),
        Operation::AllGather { counts } => all_gather::<PAIR>(member, state, call, counts),
        Operation::ReduceScatter { count, reduction } => reduce_scatter::<PAIR>(member, state, call, count, reduction),
        Operation::AllToAll { sent: Counts::Even(count), .. } => even_all_to_all::<PAIR>(member, state, call, count),
        Operation::AllToAll { sent, received } => uneven_all_to_all::<PAIR>(member, state, call, sent, received),
        Operation::Barrier => barrier::<PAIR>(member, state, call, 0),
    }
}

/// The steps of a call in which every rank gives each peer at most `count` elements.
#[inline(always)]
fn even_steps<'a, const PAIR: bool>(
    ranks: Ranks<'a, PAIR>,
    state: &'a mut State,
    call: Collective,
    count: usize,
) -> Steps<'a, PAIR> {
    Steps::new(ranks, state, Signature::even(call, count), count * call.element_size())
}

/// One step that moves no data.
#[inline(never)]
fn barrier<const PAIR: bool>(member: &Member, state: &mut State, call: Collective, count: usize) -> Result {
    even_steps(Ranks::<PAIR>::new(member), state, call, count).begin()
}

/// Takes a step all the same, in case the other ranks made a call that can be run.
#[cold]
fn refuse_reduction(
    member: &Member,
    state: &mut State,
    call: Collective,
    count: usize,
    reduction: Reduction,
) -> Result {
    barrier::<false>(member, state, call, count)?;
    Err(Error::unsupported(format!("shared memory cannot reduce {} by {reduction}", call.dtype())))
}

#[inline(never)]
fn broadcast<const PAIR: bool>(
    member: &Member,
    state: &mut State,
    call: Collective,
    count: usize,
    root: usize,
) -> Result {
    let ranks = Ranks::<PAIR>::new(member);
    let buffers = Buffers::of(call);
    let bytes = count * call.element_size();
    let first_chunk = bytes.min(SLOT_BYTES);
    let mut steps = even_steps(ranks, state, call, count);
    if PAIR && bytes > INLINE_BYTES && member.lanes.are_claimed {
        return pair::broadcast(steps, buffers, bytes, root);
    }
    if ranks.own == root {
        // SAFETY: the chunk lies within the buffer, and fits a slot.
        unsafe { Cached.copy(buffers.send, steps.outgoing(0), first_chunk) };
    }
    steps.begin()?;
    if ranks.own != root {
        // SAFETY: as above, and the root has published it.
        unsafe { Cached.copy(steps.incoming(AllPeers, root, 0), buffers.receive, first_chunk) };
    }
    if bytes > first_chunk { broadcast_rest(steps, buffers, bytes, root) } else { Ok(()) }
}

/// The chunks after the first. The root writes one while the others read the one before.
#[inline(never)]
fn broadcast_rest<const PAIR: bool>(mut steps: Steps<PAIR>, buffers: Buffers, bytes: usize, root: usize) -> Result {
    let is_root = steps.ranks.own == root;
    let stores = Stores::for_output(bytes);
    for offset in (SLOT_BYTES..bytes).step_by(SLOT_BYTES) {
        let length = SLOT_BYTES.min(bytes - offset);
        let slot = steps.outgoing(0);
        let refills_slot = offset > SLOT_BYTES && length == SLOT_BYTES;
        if is_root && refills_slot {
            // SAFETY: the chunk lies within the buffer, and has the size of a slot.
            unsafe { steps.state.store_tuner.fill(buffers.input(offset), slot) };
        } else if is_root {
            // SAFETY: the chunk lies within the buffer, and fits a slot.
            unsafe { Cached.copy(buffers.input(offset), slot, length) };
        }
        steps.exchange()?;
        steps.state.store_tuner.end_step();
        if !is_root {
            // SAFETY: the chunk lies within the buffer, and the root has published it.
            unsafe { chunks::copy(stores, steps.incoming(AllPeers, root, 0), buffers.output(offset), length) };
            finish_streaming();
        }
    }
    Ok(())
}

/// Reduces to the root, or to every rank.
#[inline(never)]
fn reduce<const PAIR: bool>(
    member: &Member,
    state: &mut State,
    call: Collective,
    count: usize,
    reduction: Reduction,
) -> Result {
    let Some(reducer) = Reducer::new(call.dtype(), reduction) else {
        return refuse_reduction(member, state, call, count, reduction);
    };
    let ranks = Ranks::<PAIR>::new(member);
    let buffers = Buffers::of(call);
    let bytes = count * call.element_size();
    let to_all = call.kind() == CollectiveKind::AllReduce;
    let is_root = ranks.own == call.raw().root as usize;
    let sends = to_all || !is_root;
    let receives = to_all || is_root;
    if !PAIR && bytes > CACHE_LINE && bytes.saturating_mul(ranks.size()) > DIRECT_REDUCE_BYTES {
        return reduce_in_parts(even_steps(Ranks::new(member), state, call, count), buffers, bytes, reducer, receives);
    }
    let options = ReduceOptions { audience: AllPeers, reducer, stores: buffers.stores_for_result(0, bytes) };
    even_steps(ranks, state, call, count).run(
        ranks.slot_chunk(if to_all { bytes } else { 0 }),
        |_| Ok(bytes),
        #[inline(always)]
        |steps, span| {
            if sends {
                // SAFETY: the span lies within the input, and fits a slot.
                unsafe { span.send(buffers.input(span.offset), steps.outgoing(span.position), span.within(bytes)) };
            } else {
                steps.claim_unwritten(span, 0, bytes);
            }
        },
        #[inline(always)]
        |steps, span| {
            if receives {
                let (output, own) = (buffers.output(span.offset), buffers.input(span.offset));
                // SAFETY: every peer has published this span, and our buffers are the same or disjoint.
                unsafe { steps.reduce(&options, output, own, span.position, span.within(bytes)) };
            }
        },
        |steps, span| {
            if !to_all {
                return 0;
            }
            let (output, own) = (buffers.output(span.offset), buffers.input(span.offset));
            let next = span.after(span.length);
            // SAFETY: as above, and the next span lies within the input, past what is written now.
            unsafe { steps.reduce_and_refill(&options, output, own, buffers.input(next.offset), next.within(bytes)) }
        },
    )
}

/// A reduce-scatter, with an all-gather one step behind it. Each rank reduces one part of the message, and so moves
/// twice its size however many ranks there are.
#[inline(never)]
fn reduce_in_parts(steps: Steps<false>, buffers: Buffers, bytes: usize, reducer: Reducer, receives: bool) -> Result {
    let ranks = steps.ranks;
    let part_bytes = bytes.div_ceil(ranks.size()).next_multiple_of(CACHE_LINE);
    let chunk = ranks.lane_chunk(part_bytes).min(part_bytes);
    // Where a span of one rank's part lies in the whole message. The last parts may be short or empty.
    let locate = |rank: usize, span: Span| {
        let part_start = rank * part_bytes;
        let own_bytes = bytes.saturating_sub(part_start).min(part_bytes);
        Part { rank, start: part_start + span.offset, bytes: span.within(own_bytes) }
    };
    let options = ReduceOptions { audience: OnePeer, reducer, stores: Cached };
    let stores = buffers.stores_for_result(0, bytes);
    steps.run(
        chunk,
        |_| Ok(part_bytes + chunk),
        |steps, span| {
            for peer in ranks.peers() {
                let part = locate(peer, span);
                // SAFETY: the span lies within the input, and fits a lane.
                unsafe { span.send(buffers.input(part.start), steps.outgoing_for(peer, span.position), part.bytes) };
            }
        },
        |steps, span| {
            let own = locate(ranks.own, span);
            let slot = steps.outgoing(span.position);
            // SAFETY: every peer has published this span, and the output is our slot, which no rank reads yet.
            unsafe { steps.reduce(&options, slot, buffers.input(own.start), span.position, own.bytes) };
            if receives && span.offset >= chunk {
                for owner in ranks.peers().chain([ranks.own]) {
                    let part = locate(owner, Span { offset: span.offset - chunk, ..span });
                    let reduced = steps.incoming(AllPeers, owner, span.position);
                    // SAFETY: the owner has published this span. In place, it replaces input that has been used.
                    unsafe { stores.copy(reduced, buffers.output(part.start), part.bytes) };
                }
            }
        },
        |_, _| 0,
    )
}

#[inline(never)]
fn reduce_scatter<const PAIR: bool>(
    member: &Member,
    state: &mut State,
    call: Collective,
    count: usize,
    reduction: Reduction,
) -> Result {
    let Some(reducer) = Reducer::new(call.dtype(), reduction) else {
        return refuse_reduction(member, state, call, count, reduction);
    };
    let ranks = Ranks::<PAIR>::new(member);
    let buffers = Buffers::of(call);
    let bytes = count * call.element_size();
    let own_start = ranks.own * bytes;
    let options = ReduceOptions { audience: OnePeer, reducer, stores: buffers.stores_for_result(own_start, bytes) };
    even_steps(ranks, state, call, count).run(
        ranks.lane_chunk(bytes),
        |_| Ok(bytes),
        #[inline(always)]
        |steps, span| {
            for peer in ranks.peers() {
                let from = buffers.input(peer * bytes + span.offset);
                // SAFETY: the span lies within that rank's part of the input, and fits a lane.
                unsafe { span.send(from, steps.outgoing_for(peer, span.position), span.within(bytes)) };
            }
        },
        #[inline(always)]
        |steps, span| {
            let (output, own) = (buffers.output(span.offset), buffers.input(own_start + span.offset));
            // SAFETY: every peer has published this span, and the output is our part of the input or apart from it.
            unsafe { steps.reduce(&options, output, own, span.position, span.within(bytes)) };
        },
        |steps, span| {
            let (output, own) = (buffers.output(span.offset), buffers.input(own_start + span.offset));
            let next = span.after(span.length);
            let from = buffers.input(ranks.other() * bytes + next.offset);
            // SAFETY: as above, and the next span lies within the peer's part of the input.
            unsafe { steps.reduce_and_refill(&options, output, own, from, next.within(bytes)) }
        },
    )
}

#[inline(never)]
fn all_gather<const PAIR: bool>(member: &Member, state: &mut State, call: Collective, counts: Counts) -> Result {
    let ranks = Ranks::<PAIR>::new(member);
    let own_count = counts.of(ranks.own);
    if counts.differ() {
        return uneven_all_gather(ranks, state, call, counts);
    }
    gather(even_steps(ranks, state, call, own_count), call, Counts::Even(own_count), |_| Ok(()))
}

#[inline(never)]
fn uneven_all_gather<const PAIR: bool>(
    ranks: Ranks<PAIR>,
    state: &mut State,
    call: Collective,
    counts: Counts,
) -> Result {
    let sent = Counts::Even(counts.of(ranks.own));
    let steps = Steps::new(ranks, state, Signature::uneven(call, sent, counts), SLOT_BYTES);
    gather(steps, call, counts, |steps| compare_counts(steps, sent, counts))
}

/// Moves the data of an all-gather. `check` runs after the first step, before any output is written.
#[inline(always)]
fn gather<const PAIR: bool>(
    steps: Steps<PAIR>,
    call: Collective,
    counts: Counts,
    check: impl FnOnce(&mut Steps<PAIR>) -> Result,
) -> Result {
    let ranks = steps.ranks;
    let buffers = Buffers::of(call);
    let element = call.element_size();
    let own_bytes = counts.of(ranks.own) * element;
    let other_bytes = counts.of(ranks.other()) * element;
    let longest_bytes = counts.longest() * element;
    let stores = Stores::for_parts(longest_bytes, ranks.size());
    let own_input = Part { rank: ranks.own, start: 0, bytes: own_bytes };
    let own_output = part_of(counts, ranks.own, element);
    steps.run(
        ranks.slot_chunk(own_bytes.min(other_bytes)),
        #[inline(always)]
        |steps| check(steps).map(|()| longest_bytes),
        #[inline(always)]
        |steps, span| {
            // SAFETY: the span lies within the input, and fits a slot.
            unsafe { span.send(buffers.input(span.offset), steps.outgoing(span.position), span.within(own_bytes)) };
            steps.claim_unwritten(span, own_bytes, other_bytes);
        },
        #[inline(always)]
        |steps, span| {
            for part in counts.parts(ranks.size(), element) {
                if part.rank != ranks.own {
                    let from = steps.incoming(AllPeers, part.rank, span.position);
                    // SAFETY: the rank has published this span of its part.
                    unsafe { stores.copy(from, buffers.output(part.start + span.offset), span.within(part.bytes)) };
                }
            }
            let (from, to) = (buffers.input(span.offset), buffers.output(own_output.start + span.offset));
            if from != to {
                // SAFETY: the input is this rank's part of the output, or apart from it.
                unsafe { stores.copy(from, to, span.within(own_bytes)) };
            }
        },
        |steps, span| {
            let received = part_of(counts, ranks.other(), element);
            let parts = pair::Parts { sent: own_input, own_input, own_output, received };
            // SAFETY: as above.
            unsafe { parts.relay(steps, span, buffers, stores) }
        },
    )
}

#[inline(never)]
fn even_all_to_all<const PAIR: bool>(member: &Member, state: &mut State, call: Collective, count: usize) -> Result {
    let steps = even_steps(Ranks::<PAIR>::new(member), state, call, count);
    all_to_all(steps, call, Counts::Even(count), Counts::Even(count), |_| Ok(count))
}

#[inline(never)]
fn uneven_all_to_all<const PAIR: bool>(
    member: &Member,
    state: &mut State,
    call: Collective,
    sent: Counts,
    expected: Counts,
) -> Result {
    let ranks = Ranks::<PAIR>::new(member);
    let steps = Steps::new(ranks, state, Signature::uneven(call, sent, expected), SLOT_BYTES);
    all_to_all(steps, call, sent, expected, |steps| {
        compare_counts(steps, sent, expected)?;
        Ok((0..ranks.size()).map(|rank| steps.signature(rank).count as usize).fold(0, usize::max))
    })
}

/// Moves the data of an all-to-all. After the first step, `longest` gives the most elements between any two ranks.
#[inline(always)]
fn all_to_all<const PAIR: bool>(
    steps: Steps<PAIR>,
    call: Collective,
    sent: Counts,
    expected: Counts,
    longest: impl FnOnce(&mut Steps<PAIR>) -> Result<usize>,
) -> Result {
    let ranks = steps.ranks;
    let buffers = Buffers::of(call);
    let element = call.element_size();
    let own_input = part_of(sent, ranks.own, element);
    let own_output = part_of(expected, ranks.own, element);
    let sent_to_other = sent.of(ranks.other()) * element;
    let expected_from_other = expected.of(ranks.other()) * element;
    let stores = Stores::for_parts(expected.longest() * element, ranks.size());
    steps.run(
        ranks.lane_chunk(sent_to_other.min(expected_from_other)),
        #[inline(always)]
        |steps| Ok(longest(steps)? * element),
        #[inline(always)]
        |steps, span| {
            for part in sent.parts(ranks.size(), element) {
                if part.rank != ranks.own {
                    let lane = steps.outgoing_for(part.rank, span.position);
                    // SAFETY: the span lies within that rank's part of the input, and fits a lane.
                    unsafe { span.send(buffers.input(part.start + span.offset), lane, span.within(part.bytes)) };
                }
            }
            steps.claim_unwritten(span, sent_to_other, expected_from_other);
        },
        #[inline(always)]
        |steps, span| {
            for part in expected.parts(ranks.size(), element) {
                if part.rank != ranks.own {
                    let from = steps.incoming(OnePeer, part.rank, span.position);
                    // SAFETY: the rank has published this span of its part, and all ranks agree on the sizes.
                    unsafe { stores.copy(from, buffers.output(part.start + span.offset), span.within(part.bytes)) };
                }
            }
            let from = buffers.input(own_input.start + span.offset);
            // SAFETY: the rank expects from itself what it sends, and the input is apart from the output.
            unsafe { stores.copy(from, buffers.output(own_output.start + span.offset), span.within(own_output.bytes)) };
        },
        |steps, span| {
            let parts = pair::Parts {
                sent: part_of(sent, ranks.other(), element),
                own_input,
                own_output,
                received: part_of(expected, ranks.other(), element),
            };
            // SAFETY: as above.
            unsafe { parts.relay(steps, span, buffers, stores) }
        },
    )
}

#[inline(always)]
fn part_of(counts: Counts, rank: usize, element: usize) -> Part {
    let start = counts.parts(rank, element).map(|part| part.bytes).sum();
    Part { rank, start, bytes: counts.of(rank) * element }
}
