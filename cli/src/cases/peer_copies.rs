//! Direct copies between two devices of one kind, which an adapter may leave out.

use crate::client::{Buffer, Context, Feature};
use crate::harness::{Backlog, Requirement, Session, Stop, Suite, same_bytes};
use opdock_sdk::abi::OPDOCK_UNSUPPORTED;

const SIZES: [usize; 4] = [1, 63, 4097, (1 << 20) + 5];
const MARGIN: usize = 1024;
const FROM_OFFSET: usize = 3;
const TO_OFFSET: usize = 266;

pub fn add(suite: &mut Suite) {
    suite.add("copy/from_peer", from_peer);
}

fn from_peer(session: &mut Session) -> Result<(), Stop> {
    let own = session.context.clone();
    let stream = if own.device().has(Feature::Streams) { own.with_new_stream()? } else { own.clone() };
    let mut has_copied = false;
    for other in session.other_devices()? {
        for size in SIZES {
            has_copied |= copy_or_decline(session, &stream, &other, size)?;
            has_copied |= copy_or_decline(session, &other, &own, size)?;
        }
    }
    if has_copied { Ok(()) } else { Err(Stop::Skipped("it has no direct copy from another device".into())) }
}

/// Copies between the middles of two blocks, after a queued write of the target that it must not overtake.
/// Gives false if the device declines.
fn copy_or_decline(session: &mut Session, stream: &Context, peer: &Context, size: usize) -> Result<bool, Stop> {
    let contents = session.noise(size + MARGIN);
    let mut expected = session.noise(size + MARGIN);
    let source = Buffer::holding(peer, &contents)?;
    let earlier = Buffer::holding(stream, &expected)?;
    let target = Buffer::new(stream, expected.len())?;
    let range = FROM_OFFSET..FROM_OFFSET + size;

    // One size is enough to show the order, and a backlog takes a while.
    let _backlog = if size == SIZES[0] { Some(Backlog::queue(stream)?) } else { None };
    target.queue_copy(stream, 0, &earlier, 0..expected.len())?;
    // SAFETY: the wait comes before the source is dropped, even after a failure.
    let queued = unsafe { target.queue_peer_copy(stream, TO_OFFSET, &source, range.clone()) };
    stream.synchronize()?;
    let is_declined = queued.as_ref().is_err_and(|error| error.status() == OPDOCK_UNSUPPORTED);
    if !is_declined {
        queued?;
        expected[TO_OFFSET..TO_OFFSET + size].copy_from_slice(&contents[range]);
    }

    let copy = format!("a copy of {size} bytes from {} to {}", peer.device().name, stream.device().name);
    same_bytes(Requirement::PeerCopies, &format!("the target of {copy}"), &target.read()?, &expected)?;
    same_bytes(Requirement::PeerCopies, &format!("the source of {copy}"), &source.read()?, &contents)?;
    Ok(!is_declined)
}
