//! What a rank sends to itself, which needs no transport.

use crate::runtime::Context;
use opdock_sdk::abi::OPDOCK_MISMATCH;
use opdock_sdk::{Address, Collective, Connection, Direction, Error, Message, MessageDirection, Result};
use opdock_sdk::{StreamHandle, Transfer, try_collect};

/// # Safety
/// Both ranges are memory of the context's device, and are the same or do not overlap.
unsafe fn copy(context: &Context, to: Address, from: Address, bytes: usize) -> Result {
    let in_place = if context.device.has_flat_addresses() { to.flat::<u8>() == from.flat() } else { to == from };
    if in_place {
        return Ok(());
    }
    // SAFETY: the ranges are the device's, and are apart.
    unsafe { context.copy(Transfer { to, from, bytes: bytes as u64, direction: Direction::OnDevice }) }
}

/// Runs a collective of one rank, which is a copy, on the memory of the context's device.
pub fn collective(context: &Context, call: Collective) -> Result {
    // SAFETY: one rank writes as much as it reads, or nothing, and its buffers are the same or apart.
    unsafe { copy(context, call.receive(), call.send(), call.bytes_written()) }
}

/// Copies the messages that `rank` sends to itself, in the memory of the context's device, and gives the others.
pub fn deliver_own<'a>(context: &Context, rank: usize, messages: &'a [Message]) -> Result<Vec<&'a Message<'a>>> {
    let sends = own_by_tag(rank, MessageDirection::Send, messages)?;
    let receives = own_by_tag(rank, MessageDirection::Receive, messages)?;
    check_pairs(rank, &sends, &receives)?;
    let others = try_collect(messages.iter().filter(|message| message.peer() != rank))?;
    for (send, receive) in sends.into_iter().zip(receives) {
        // SAFETY: the two have one size, and a receive overlaps no other message.
        unsafe { copy(context, receive.data(), send.data(), send.bytes()) }?;
    }
    Ok(others)
}

/// Those with the same tag keep their order.
fn own_by_tag<'a>(rank: usize, direction: MessageDirection, all: &'a [Message]) -> Result<Vec<&'a Message<'a>>> {
    let mut own = try_collect(all.iter().filter(|message| message.peer() == rank && message.direction() == direction))?;
    // A stable sort would allocate.
    own.sort_unstable_by_key(|&message| (message.tag(), std::ptr::from_ref(message)));
    Ok(own)
}

/// Requires each send to have a receive like it at the same index.
fn check_pairs(rank: usize, sends: &[&Message], receives: &[&Message]) -> Result {
    let unpaired = |tag| {
        let rule = "a message from this rank to itself needs both halves in one batch";
        Err(Error::invalid(format!("{rule}; tag {tag} has one")))
    };
    for (send, receive) in sends.iter().zip(receives) {
        if send.tag() != receive.tag() {
            return unpaired(send.tag().min(receive.tag()));
        }
        if send.dtype() != receive.dtype() || send.count() != receive.count() {
            let sent = format!("{} elements of {} with tag {}", send.count(), send.dtype(), send.tag());
            let received = format!("{} of {}", receive.count(), receive.dtype());
            return Err(Error::new(
                OPDOCK_MISMATCH,
                format!("rank {rank} sends itself {sent}, but receives {received}"),
            ));
        }
    }
    match sends.get(receives.len()).or(receives.get(sends.len())) {
        Some(extra) => unpaired(extra.tag()),
        None => Ok(()),
    }
}

/// The host connection of one rank.
pub struct Loopback;

impl Connection for Loopback {
    fn collective(&self, call: Collective, _: StreamHandle) -> Result {
        let to: *mut u8 = call.receive().flat();
        let from: *mut u8 = call.send().flat();
        let bytes = call.bytes_written();
        if bytes > 0 && to != from {
            // SAFETY: this is host memory, and one rank writes as much as it reads.
            unsafe { to.copy_from(from, bytes) };
        }
        Ok(())
    }

    fn send_receive(&self, _: &[&Message], _: StreamHandle) -> Result {
        unreachable!("the group delivers a rank's own messages, and there is no other rank")
    }

    fn abort(&self, _: Error) {}

    fn check(&self) -> Result {
        Ok(())
    }

    fn set_timeout(&self, _: std::time::Duration) -> Result {
        Ok(())
    }
}
