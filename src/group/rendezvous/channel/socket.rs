//! The channel on one host. Rank 0 is a server that collects each round's messages, and answers with all of them.

use super::interface::{Attendee, Channel};
use super::unix::{Endpoint, Listener, sleep_on};
use crate::group::packing;
use crate::group::rendezvous::errors::{
    Failure, RoundResult, absent, damaged_from, died_or_left, different_sizes, taken_twice,
};
use crate::group::rendezvous::wait::{Deadline, Throttle};
use crate::group::rendezvous::wire::{self, Message};
use opdock_sdk::abi::*;
use opdock_sdk::{Error, Result};
use rustix::event::PollFlags;
use std::io::ErrorKind;
use std::time::Duration;

/// How many connections may wait without a greeting, beyond one for each rank.
const MAX_STRAYS: usize = 64;
/// How long rank 0 stays after a failure, to tell the ranks that have yet to arrive.
const LINGER: Duration = Duration::from_millis(500);

pub fn open<'a>(key: &str, attendee: Attendee<'a>) -> Result<Box<dyn Channel + 'a>> {
    let Attendee { rank, timeout, watch, .. } = attendee;
    let deadline = Deadline::after(timeout);
    loop {
        let expired = deadline.has_passed();
        if rank == 0 {
            match Listener::bind(key) {
                Ok(listener) => return Ok(Box::new(Server::new(listener, attendee))),
                // Greeting the other rank 0 makes both jobs fail, instead of mixing their ranks.
                Err(cause) if cause.kind() == ErrorKind::AddrInUse => {}
                Err(cause) => return Err(Error::system("opening the meeting socket", cause)),
            }
        }
        let endpoint =
            Endpoint::connect(key).map_err(|cause| Error::system("connecting to the meeting socket", cause))?;
        if let Some(endpoint) = endpoint {
            return Ok(Box::new(Client::greet(endpoint, attendee)?));
        }
        if expired && rank == 0 {
            return Err(Error::new(OPDOCK_TIMEOUT, format!("another process held the meeting socket for {timeout:?}")));
        }
        if expired {
            return Err(never_came(&[0], timeout));
        }
        watch()?;
        deadline.pause();
    }
}

fn never_came(ranks: &[usize], timeout: Duration) -> Error {
    let advice = "ranks that no one process started need the same OPDOCK_JOB_ID, and ranks on other hosts need a store \
                  or an engine such as the mpi adapter";
    Error::new(OPDOCK_TIMEOUT, format!("{}; {advice}", absent(ranks, timeout)))
}

/// A client's first bytes.
struct Greeting {
    rank: usize,
    size: usize,
}

impl Greeting {
    const MAGIC: &[u8] = b"opdock meeting";
    const BYTES: usize = Self::MAGIC.len() + 8;

    fn encode(&self) -> Vec<u8> {
        [Self::MAGIC, &(self.rank as u32).to_le_bytes(), &(self.size as u32).to_le_bytes()].concat()
    }

    /// `None` until all of it has come.
    fn decode(bytes: &[u8]) -> Option<Self> {
        let (&[rank, size], _) = bytes.strip_prefix(Self::MAGIC)?.as_chunks() else { return None };
        Some(Self { rank: u32::from_le_bytes(rank) as usize, size: u32::from_le_bytes(size) as usize })
    }

    fn could_start_with(bytes: &[u8]) -> bool {
        Self::MAGIC.starts_with(bytes) || bytes.starts_with(Self::MAGIC)
    }
}

struct Client<'a> {
    server: Endpoint,
    attendee: Attendee<'a>,
}

impl<'a> Client<'a> {
    fn greet(server: Endpoint, attendee: Attendee<'a>) -> Result<Self> {
        if !server.is_same_user() {
            return Err(Error::new(OPDOCK_SYSTEM_ERROR, "another user's process holds the meeting socket"));
        }
        let greeting = Greeting { rank: attendee.rank, size: attendee.size };
        server.send(&greeting.encode(), &Deadline::after(attendee.timeout));
        Ok(Self { server, attendee })
    }

    /// Gives `None` if the answer has yet to come.
    fn read_answer(&mut self) -> Result<Option<Vec<Vec<u8>>>> {
        if !self.server.read_message(packing::MAX_ROUND_BYTES)? {
            return Err(damaged_from(0));
        }
        let Some(answer) = self.server.message() else {
            return if self.server.is_closed() { Err(died_or_left(0)) } else { Ok(None) };
        };
        let messages = wire::decode_answer(answer)?;
        self.server.discard_message();
        Ok(Some(messages))
    }
}

impl Channel for Client<'_> {
    fn exchange(&mut self, own: &[u8]) -> Result<Vec<Vec<u8>>> {
        let deadline = Deadline::for_answer(self.attendee.timeout);
        let throttle = Throttle::new();
        // If this fails, rank 0 has left, and may have said why.
        self.server.send(&packing::pack([own])?, &deadline);
        loop {
            let expired = deadline.has_passed();
            let liveness = throttle.run(|| if self.server.has_dead_owner() { Err(died_or_left(0)) } else { Ok(()) });
            // Rank 0 may have answered before it ended.
            if let Some(messages) = self.read_answer()? {
                return Ok(messages);
            }
            liveness?;
            if expired {
                return Err(absent(&[0], self.attendee.timeout));
            }
            (self.attendee.watch)()?;
            sleep_on([self.server.socket()], PollFlags::IN);
        }
    }
}

struct Server<'a> {
    /// Closed once all ranks have come, which frees the address for the job's next group.
    listener: Option<Listener>,
    /// Connections that have yet to greet.
    pending: Vec<Endpoint>,
    /// By rank, so the first is always `None`.
    clients: Vec<Option<Endpoint>>,
    /// Connections whose greeting had a wrong rank or size, and which are owed the error.
    rejected: Vec<Endpoint>,
    /// Whether each rank has greeted. It outlasts `clients`, which are closed after a failure.
    has_come: Vec<bool>,
    attendee: Attendee<'a>,
}

impl Channel for Server<'_> {
    fn exchange(&mut self, own: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.serve_round(own).map_err(|failure| {
            self.announce(failure.for_others(0));
            failure.into_error()
        })
    }
}

impl<'a> Server<'a> {
    fn new(listener: Listener, attendee: Attendee<'a>) -> Self {
        let clients = (0..attendee.size).map(|_| None).collect();
        let has_come = (0..attendee.size).map(|rank| rank == 0).collect();
        Self { listener: Some(listener), pending: Vec::new(), clients, rejected: Vec::new(), has_come, attendee }
    }

    fn serve_round(&mut self, own: &[u8]) -> RoundResult<Vec<Vec<u8>>> {
        self.wait_for_messages()?;
        let mut messages = vec![packing::try_concat(&[own])?];
        for message in self.clients.iter().flatten().filter_map(Endpoint::message) {
            messages.push(packing::try_concat(&[message])?);
        }
        let answer = packing::pack([wire::encode_answer(&messages)?])?;
        let deadline = Deadline::after(self.attendee.timeout);
        for client in self.clients.iter_mut().flatten() {
            client.discard_message();
            // A client that has gone is found in the next round, or by the transport.
            client.send(&answer, &deadline);
        }
        Ok(messages)
    }

    fn wait_for_messages(&mut self) -> RoundResult {
        let timeout = self.attendee.timeout;
        let deadline = Deadline::after(timeout);
        let throttle = Throttle::new();
        loop {
            let expired = deadline.has_passed();
            self.admit()?;
            let silent = self.read_clients()?;
            if silent.is_empty() {
                return Ok(());
            }
            if expired {
                let error =
                    if self.listener.is_some() { never_came(&silent, timeout) } else { absent(&silent, timeout) };
                return Err(Failure::Shared(error));
            }
            throttle.run(|| self.require_living_clients())?;
            (self.attendee.watch)()?;
            let endpoints = self.clients.iter().flatten().chain(&self.pending).map(Endpoint::socket);
            sleep_on(endpoints.chain(self.listener.as_ref().map(Listener::socket)), PollFlags::IN);
        }
    }

    /// Reads what the clients have sent, and gives the ranks whose message is not yet whole.
    fn read_clients(&mut self) -> RoundResult<Vec<usize>> {
        let max_bytes = wire::max_message_bytes(self.attendee.size);
        let mut silent = Vec::new();
        for (rank, client) in self.clients.iter_mut().enumerate().skip(1) {
            let Some(client) = client else {
                silent.push(rank);
                continue;
            };
            if !client.read_message(max_bytes)? {
                return Err(Failure::Shared(damaged_from(rank)));
            }
            if client.is_closed() {
                return Err(Failure::Shared(died_or_left(rank)));
            }
            if client.message().is_none() {
                silent.push(rank);
            }
        }
        Ok(silent)
    }

    fn require_living_clients(&self) -> RoundResult {
        match self.clients.iter().position(|client| client.as_ref().is_some_and(Endpoint::has_dead_owner)) {
            Some(rank) => Err(Failure::Shared(died_or_left(rank))),
            None => Ok(()),
        }
    }

    /// Accepts connections, makes clients of those that greet, and drops those that send anything else.
    fn admit(&mut self) -> RoundResult {
        // A failure to accept one connection must not keep the others from being told of it.
        let accepted = self.accept();
        let mut outcome = Ok(());
        for mut endpoint in std::mem::take(&mut self.pending) {
            endpoint.read(Greeting::BYTES)?;
            if let Some(greeting) = Greeting::decode(endpoint.received()) {
                endpoint.discard(Greeting::BYTES);
                outcome = outcome.and(self.enrol(endpoint, &greeting));
            } else if Greeting::could_start_with(endpoint.received()) && !endpoint.is_closed() {
                self.pending.push(endpoint);
            }
        }
        let excess = self.pending.len().saturating_sub(self.attendee.size + MAX_STRAYS);
        self.pending.drain(..excess);
        outcome.map_err(Failure::Shared)?;
        if self.has_come.iter().all(|&has_come| has_come) {
            self.listener = None;
            self.pending.clear();
            return Ok(());
        }
        Ok(accepted?)
    }

    fn accept(&mut self) -> Result {
        let Some(listener) = &self.listener else { return Ok(()) };
        for _ in 0..MAX_STRAYS {
            match listener.accept().map_err(|cause| Error::system("accepting a rank at the meeting socket", cause))? {
                Some(endpoint) if endpoint.is_same_user() => self.pending.push(endpoint),
                Some(_) => {}
                None => break,
            }
        }
        Ok(())
    }

    fn enrol(&mut self, endpoint: Endpoint, greeting: &Greeting) -> Result {
        let &Greeting { rank, size } = greeting;
        let error = if size != self.attendee.size || rank >= size {
            different_sizes(self.attendee.size, rank, size)
        } else if self.has_come[rank] {
            taken_twice(rank)
        } else {
            self.has_come[rank] = true;
            self.clients[rank] = Some(endpoint);
            return Ok(());
        };
        self.rejected.push(endpoint);
        Err(error)
    }

    /// Gives `error` to all who have come, and to those who come soon.
    fn announce(&mut self, error: Error) {
        let Ok(answer) = Message::Failure(error).encode().and_then(|message| packing::pack([message])) else { return };
        let deadline = Deadline::after(LINGER);
        loop {
            // Closing each frees a descriptor for the next, which matters when running out of them is the failure.
            for endpoint in self.clients.iter_mut().filter_map(Option::take).chain(self.rejected.drain(..)) {
                endpoint.send(&answer, &deadline);
            }
            if self.listener.is_none() || deadline.has_passed() || (self.attendee.watch)().is_err() {
                return;
            }
            deadline.pause();
            // The first error is the one to report.
            _ = self.admit();
        }
    }
}
