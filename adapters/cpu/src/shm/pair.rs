//! The collectives that move data between exactly two ranks, where each lane has one reader and one writer.

use super::buffers::Buffers;
use super::copy::Stores::{self, Cached};
use super::copy::Transfer;
use super::relay;
use super::step::Audience::OnePeer;
use super::step::{Span, Steps};
use crate::simd::finish_streaming;
use opdock_sdk::{Part, Result};

/// Each step of a broadcast costs a wait, but with fewer than this its reader starts too late.
const BROADCAST_STEPS: usize = 6;

/// The root writes one chunk while its peer reads and claims the one before. It needs lanes that `are_claimed`.
#[inline(always)]
pub fn broadcast<const PAIR: bool>(mut steps: Steps<PAIR>, buffers: Buffers, bytes: usize, root: usize) -> Result {
    let is_root = steps.ranks.own == root;
    let chunk = steps.ranks.lane_chunk(bytes / BROADCAST_STEPS);
    // With no input beside it, an output of twice the size stays in the caches.
    let stores = Stores::for_output(bytes / 2);
    let mut offset = 0;
    while offset < bytes {
        let length = chunk.min(bytes - offset);
        if is_root {
            // SAFETY: the chunk lies within the buffer, and fits a lane.
            unsafe { Cached.copy(buffers.input(offset), steps.outgoing(0), length) };
        }
        if offset == 0 { steps.begin() } else { steps.exchange() }?;
        if !is_root {
            // SAFETY: the root has published the chunk, and the lane is this rank's until the next step.
            unsafe { relay::copy_and_claim(stores, steps.outgoing(0), buffers.output(offset), length) };
            if stores == Stores::Streaming {
                finish_streaming();
            }
        }
        offset += chunk;
    }
    Ok(())
}

/// What one of two ranks moves in an all-gather or an all-to-all.
pub struct Parts {
    pub sent: Part,
    pub own_input: Part,
    pub own_output: Part,
    pub received: Part,
}

impl Parts {
    /// Relays the start of the chunk `span`, until one of the parts ends, and gives how many bytes that was.
    ///
    /// # Safety
    /// The parts lie within `buffers`, and the peer has published `span`. The rank's own two parts are the same memory,
    /// or the input is apart from the output.
    pub unsafe fn relay<const PAIR: bool>(
        &self,
        steps: &Steps<PAIR>,
        span: Span,
        buffers: Buffers,
        stores: Stores,
    ) -> usize {
        let next = span.after(span.length);
        let relay = steps.relay(buffers.input(self.sent.start + next.offset), stores);
        let lane = steps.incoming(OnePeer, self.received.rank, 0);
        let received = Transfer { from: lane, to: buffers.output(self.received.start + span.offset) };
        let own = Transfer { from: buffers.input(self.own_input.start), to: buffers.output(self.own_output.start) };
        let own_bytes = span.within(self.own_input.bytes);
        let bytes = span.within(self.received.bytes).min(next.within(self.sent.bytes));
        // SAFETY: each range holds the bytes, and `Steps::run` finishes the streaming.
        unsafe {
            if own_bytes == 0 || own.from == own.to {
                relay.copy(received, None, bytes)
            } else {
                relay.copy(received, Some(own.at(span.offset)), bytes.min(own_bytes))
            }
        }
    }
}
