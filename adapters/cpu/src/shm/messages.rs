//! A batch of tagged sends and receives. A message travels in fragments through the inbox of its receiver.

use super::State;
use super::copy::Stores::Cached;
use super::link::Link;
use super::mailbox::{Buffer, Mailbox, describe, mismatch};
use super::segment::{CELL_BYTES, Fragment, Inbox};
use super::step::published;
use super::wait::{Events, Goal};
use opdock_sdk::abi::*;
use opdock_sdk::{Error, Result};
use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// # Safety
/// The buffers are as `messages` describe them.
pub unsafe fn run(link: &Link, state: &mut State, messages: &[&opdock_message]) -> Result {
    link.check()?;
    let State { step, waiter, mailbox, fragments_sent, .. } = state;
    let mut batch = Batch { link, mailbox, fragments_sent, step: *step, sends: BTreeMap::new() };
    let result = batch.post(messages).and_then(|()| {
        // Each advance starts a new wait, so the timeout bounds a silence and not a long transfer.
        while !batch.is_complete() {
            link.check()?;
            waiter.wait(link, &mut batch)?;
        }
        Ok(())
    });
    if result.is_err() {
        // The caller's buffers are about to go. The group has ended, so nothing else is needed either.
        *mailbox = Mailbox::new(link.size);
    }
    result
}

/// The sends to one rank, in order.
#[derive(Default)]
struct Outgoing {
    queue: VecDeque<Buffer>,
    /// How much of the first has gone.
    offset: usize,
}

struct Batch<'a> {
    link: &'a Link,
    mailbox: &'a mut Mailbox,
    fragments_sent: &'a mut u64,
    step: u64,
    /// By peer; none is empty.
    sends: BTreeMap<usize, Outgoing>,
}

impl Batch<'_> {
    fn post(&mut self, messages: &[&opdock_message]) -> Result {
        for message in messages {
            let (peer, tag, dtype) = (message.peer as usize, message.tag, message.dtype);
            let data = message.data.cast::<u8>().wrapping_add(message.offset as usize);
            let buffer = Buffer { tag, dtype, data, bytes: message.count as usize * dtype.size() };
            match message.direction {
                OPDOCK_MESSAGE_SEND if self.link.has_left(peer) => {
                    return Err(self.link.fail(self.link.departure(peer)));
                }
                OPDOCK_MESSAGE_SEND => {
                    let queue = &mut self.sends.entry(peer).or_default().queue;
                    queue.try_reserve(1)?;
                    queue.push_back(buffer);
                }
                _ => self.mailbox.post(self.link, peer, buffer)?,
            }
        }
        Ok(())
    }

    fn is_complete(&self) -> bool {
        self.sends.is_empty() && !self.mailbox.has_open_receives()
    }

    fn needs(&self, rank: usize) -> bool {
        self.sends.contains_key(&rank) || self.mailbox.awaited(rank).is_some()
    }

    /// Fills some of the free cells of each peer, and tells whether there were any.
    fn send(&mut self) -> bool {
        /// Few, so that a rank which also receives turns to that while its peer has something to do.
        const CELLS_PER_TURN: usize = 4;
        let (link, sequence) = (self.link, &mut *self.fragments_sent);
        let before = *sequence;
        self.sends.retain(|&peer, Outgoing { queue, offset }| {
            let inbox = &link.block(peer).inbox;
            for _ in 0..CELLS_PER_TURN {
                let Some(&Buffer { tag, dtype, data, bytes }) = queue.front() else { break };
                let Some(cell) = claim(inbox) else { break };
                let length = CELL_BYTES.min(bytes - *offset);
                *sequence += 1;
                let fragment = Fragment { sequence: *sequence, source: link.rank, tag, dtype, bytes, offset: *offset };
                // SAFETY: the claim makes the cell ours, and the fragment lies within the buffer.
                unsafe {
                    *inbox.fragments[cell].get() = fragment;
                    Cached.copy(data.wrapping_add(*offset), inbox.cells[cell].get().cast(), length);
                }
                inbox.filled.0.fetch_or(1 << cell, Release);
                link.bell().ring(Events::inbox(peer));
                *offset += length;
                if *offset == bytes {
                    *offset = 0;
                    queue.pop_front();
                }
            }
            !queue.is_empty()
        });
        *sequence != before
    }

    /// An unfinished part of the batch that involves `peer`.
    fn describe_with(&self, peer: usize) -> Option<String> {
        let receive = self.mailbox.awaited(peer).map(|it| describe(self.link, "receive", it, "from", peer));
        receive.or_else(|| Some(describe(self.link, "send", self.sends.get(&peer)?.queue.front()?, "to", peer)))
    }
}

fn claim(inbox: &Inbox) -> Option<usize> {
    let claimed = inbox.claimed.0.fetch_update(Acquire, Relaxed, |claimed| Some(claimed | claimed.checked_add(1)?));
    claimed.ok().map(|before| before.trailing_ones() as usize)
}

impl Goal for Batch<'_> {
    /// The wait is over at any advance.
    fn poll(&mut self) -> Result<bool> {
        let sent = self.send();
        Ok(!self.is_complete() && self.mailbox.empty_inbox(self.link)? || sent)
    }

    fn events(&self) -> Events {
        self.sends.keys().fold(Events::inbox(self.link.rank), |events, &peer| events.or(Events::inbox(peer)))
    }

    fn late_ranks(&self) -> Vec<usize> {
        (0..self.link.size).filter(|&rank| self.needs(rank)).collect()
    }

    fn obstacle(&self, peer: usize) -> Option<Error> {
        let link = self.link;
        if self.needs(peer) && link.is_gone(peer) {
            return Some(link.departure(peer));
        }
        // A rank in a collective that we have not joined sends nothing until we do.
        self.mailbox.awaited(peer)?;
        let theirs = published(link, peer, self.step + 1)?.describe(link);
        Some(mismatch(link, peer, &theirs, &self.describe_with(peer)?))
    }

    fn describe(&self) -> String {
        (0..self.link.size).find_map(|peer| self.describe_with(peer)).unwrap_or_default()
    }
}
