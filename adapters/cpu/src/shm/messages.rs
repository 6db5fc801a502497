//! Tagged sends and receives. A message travels in fragments through the inbox of its receiver.
//!
//! A rank that waits, in any call, empties its inbox: what no receive asks for yet goes to its own heap. So a send
//! never depends on the order in which its peer receives.

use super::State;
use super::copy::Stores::Cached;
use super::link::Link;
use super::segment::{CELL_BYTES, CELLS, Fragment, Inbox};
use super::step::published;
use super::wait::{Events, Goal};
use opdock_sdk::abi::*;
use opdock_sdk::{DType, Error, Result};
use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// # Safety
/// The buffers are as `messages` describe them.
pub unsafe fn run(link: &Link, state: &mut State, messages: &[&opdock_message]) -> Result {
    link.check()?;
    let State { step, waiter, mailbox, .. } = state;
    let mut batch = Batch { link, mailbox, step: *step, sends: BTreeMap::new() };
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

/// One of the caller's buffers; valid until `run` returns.
#[derive(Clone, Copy)]
struct Buffer {
    tag: i64,
    dtype: DType,
    data: *mut u8,
    bytes: usize,
}

/// A message that came before its receive. Only the newest from a source can be incomplete.
struct Early {
    dtype: DType,
    bytes: usize,
    data: Vec<u8>,
}

/// Queues by tag, of which none is empty.
struct ByTag<T>(BTreeMap<i64, VecDeque<T>>);

impl<T> ByTag<T> {
    fn push(&mut self, tag: i64, item: T) {
        self.0.entry(tag).or_default().push_back(item);
    }

    fn pop(&mut self, tag: i64) -> Option<T> {
        let queue = self.0.get_mut(&tag)?;
        let item = queue.pop_front();
        if queue.is_empty() {
            self.0.remove(&tag);
        }
        item
    }
}

/// What this rank has and wants from one rank, which sends it one message at a time.
struct Source {
    posted: ByTag<Buffer>,
    early: ByTag<Early>,
    /// The receive that the message now arriving goes to, if it has one.
    filling: Option<Buffer>,
}

impl Source {
    fn awaited(&self) -> Option<&Buffer> {
        self.filling.as_ref().or_else(|| self.posted.0.values().next()?.front())
    }
}

/// The receiving side, which outlives a batch.
pub struct Mailbox {
    sources: Vec<Source>,
    open_receives: usize,
    fragments_sent: u64,
}

impl Mailbox {
    pub fn new(ranks: usize) -> Self {
        let source = |_| Source { posted: ByTag(BTreeMap::new()), early: ByTag(BTreeMap::new()), filling: None };
        Self { sources: (0..ranks).map(source).collect(), open_receives: 0, fragments_sent: 0 }
    }

    /// Empties the inbox if it is full, since a sender may be stuck.
    #[inline]
    pub fn make_room(&mut self, link: &Link) -> Result {
        if link.block(link.rank).inbox.claimed.0.load(Relaxed) == u64::MAX {
            self.empty_inbox(link)?;
        }
        Ok(())
    }

    /// Tells whether any of it was for a receive.
    #[inline(never)]
    fn empty_inbox(&mut self, link: &Link) -> Result<bool> {
        let inbox = &link.block(link.rank).inbox;
        if inbox.filled.0.load(Relaxed) == 0 {
            return Ok(false);
        }
        let filled = inbox.filled.0.swap(0, Acquire);
        // SAFETY: a filled cell is ours until we clear its claim.
        let fragment = |cell: u8| unsafe { *inbox.fragments[usize::from(cell)].get() };
        let mut cells = [0; CELLS];
        let cells = &mut cells[..filled.count_ones() as usize];
        cells.iter_mut().zip((0..CELLS as u8).filter(|cell| filled >> cell & 1 != 0)).for_each(|(to, cell)| *to = cell);
        cells.sort_unstable_by_key(|&cell| fragment(cell).sequence);
        let mut awaited = false;
        for &mut cell in cells {
            let fragment = fragment(cell);
            // SAFETY: as above.
            let data = unsafe { &*inbox.cells[usize::from(cell)].get() };
            awaited |= self.deliver(link, &fragment, &data[..CELL_BYTES.min(fragment.bytes - fragment.offset)])?;
            inbox.claimed.0.fetch_and(!(1 << cell), Release);
        }
        link.bell().ring(Events::inbox(link.rank));
        Ok(awaited)
    }

    /// Tells whether the fragment went to a receive.
    fn deliver(&mut self, link: &Link, fragment: &Fragment, data: &[u8]) -> Result<bool> {
        let &Fragment { source: from, tag, dtype, bytes, offset, .. } = fragment;
        let source = &mut self.sources[from];
        if offset == 0 {
            source.filling = source.posted.pop(tag);
            match &source.filling {
                Some(receive) => compare(link, from, dtype, bytes, receive)?,
                None => source.early.push(tag, Early { dtype, bytes, data: Vec::new() }),
            }
        }
        if let Some(receive) = source.filling {
            // SAFETY: the buffer has the size of the message, and the fragment lies within that.
            unsafe { Cached.copy(data.as_ptr(), receive.data.wrapping_add(offset), data.len()) };
            if offset + data.len() == bytes {
                source.filling = None;
                self.open_receives -= 1;
            }
            return Ok(true);
        }
        let early = source.early.0.get_mut(&tag).and_then(VecDeque::back_mut).expect("its first fragment made it");
        early.data.try_reserve_exact(bytes - offset).map_err(|cause| {
            let context = format!("cannot keep {bytes} bytes from rank {} until they are received", link.name(from));
            link.abort(Error::from(cause).context(context))
        })?;
        early.data.extend_from_slice(data);
        Ok(false)
    }

    fn post(&mut self, link: &Link, from: usize, receive: Buffer) -> Result {
        let source = &mut self.sources[from];
        let Some(early) = source.early.pop(receive.tag) else {
            source.posted.push(receive.tag, receive);
            self.open_receives += 1;
            return Ok(());
        };
        compare(link, from, early.dtype, early.bytes, &receive)?;
        // SAFETY: the buffer has the size of the whole message.
        unsafe { Cached.copy(early.data.as_ptr(), receive.data, early.data.len()) };
        if early.data.len() < early.bytes {
            source.filling = Some(receive);
            self.open_receives += 1;
        }
        Ok(())
    }
}

fn compare(link: &Link, from: usize, dtype: DType, bytes: usize, receive: &Buffer) -> Result {
    if (dtype, bytes) == (receive.dtype, receive.bytes) {
        return Ok(());
    }
    let send = describe(link, "send", &Buffer { dtype, bytes, ..*receive }, "to", link.rank);
    let receive = describe(link, "receive", receive, "from", from);
    Err(link.fail(mismatch(link, from, &send, &receive)))
}

fn mismatch(link: &Link, peer: usize, theirs: &str, ours: &str) -> Error {
    let (peer, rank) = (link.name(peer), link.name(link.rank));
    let message = format!("ranks made different calls: rank {peer} called {theirs}, but rank {rank} called {ours}");
    Error::new(OPDOCK_MISMATCH, message)
}

/// Such as `send(4 x f32, to rank 1, tag 0)`.
fn describe(link: &Link, verb: &str, buffer: &Buffer, direction: &str, peer: usize) -> String {
    let Buffer { tag, dtype, bytes, .. } = *buffer;
    format!("{verb}({} x {dtype}, {direction} rank {}, tag {tag})", bytes / dtype.size().max(1), link.name(peer))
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
                OPDOCK_MESSAGE_SEND => self.sends.entry(peer).or_default().queue.push_back(buffer),
                _ => self.mailbox.post(self.link, peer, buffer)?,
            }
        }
        Ok(())
    }

    fn is_complete(&self) -> bool {
        self.sends.is_empty() && self.mailbox.open_receives == 0
    }

    fn needs(&self, rank: usize) -> bool {
        self.sends.contains_key(&rank) || self.mailbox.sources[rank].awaited().is_some()
    }

    /// Fills some of the free cells of each peer, and tells whether there were any.
    fn send(&mut self) -> bool {
        /// Few, so that a rank which also receives turns to that while its peer has something to do.
        const CELLS_PER_TURN: usize = 4;
        let (link, sequence) = (self.link, &mut self.mailbox.fragments_sent);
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
        let receive = self.mailbox.sources[peer].awaited().map(|it| describe(self.link, "receive", it, "from", peer));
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
        self.mailbox.sources[peer].awaited()?;
        let theirs = published(link, peer, self.step + 1)?.describe(link);
        Some(mismatch(link, peer, &theirs, &self.describe_with(peer)?))
    }

    fn describe(&self) -> String {
        (0..self.link.size).find_map(|peer| self.describe_with(peer)).unwrap_or_default()
    }
}
