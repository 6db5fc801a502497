//! A meeting on one host, over an abstract Unix socket at which rank 0 listens. It leaves no file behind.

use super::{Deadline, Venue, absent, wire};
use crate::group::process::{Process, peer_of, user};
use opdock_sdk::abi::*;
use opdock_sdk::{Error, Result};
use std::io::{ErrorKind, Read};
use std::os::fd::{AsRawFd, RawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Duration;

/// A rank's first bytes are this, its rank and the size.
const GREETING: &[u8; 16] = b"opdock meeting 1";
const GREETING_BYTES: usize = GREETING.len() + 8;
/// How many silent connections may wait, beyond one for each rank.
const MAX_STRAYS: usize = 64;
const TICK_MILLISECONDS: i32 = 100;
/// How long rank 0 stays after a failure, to tell the ranks that have yet to arrive.
const LINGER: Duration = Duration::from_millis(500);

pub fn address(key: &str) -> SocketAddr {
    SocketAddr::from_abstract_name(format!("opdock/meeting/{}/{}", user(), wire::digest(key)))
        .expect("the name is short")
}

/// Sleeps until a socket is ready or a tick has passed, and says whether one is.
fn wait(sockets: impl IntoIterator<Item = RawFd>, events: i16) -> bool {
    let mut polled: Vec<_> = sockets.into_iter().map(|fd| libc::pollfd { fd, events, revents: 0 }).collect();
    // SAFETY: the array has the length given.
    unsafe { libc::poll(polled.as_mut_ptr(), polled.len() as libc::nfds_t, TICK_MILLISECONDS) > 0 }
}

fn gone(rank: usize) -> Error {
    Error::new(OPDOCK_PEER_FAILED, format!("rank {rank} died or left while the group was being made"))
}

struct Peer {
    stream: UnixStream,
    process: Option<Process>,
    received: Vec<u8>,
    closed: bool,
}

impl Peer {
    /// `None` for a process of another user.
    fn new(stream: UnixStream) -> Option<Self> {
        let peer = peer_of(stream.as_raw_fd()).filter(|peer| peer.uid == user())?;
        stream.set_nonblocking(true).ok()?;
        Some(Self { stream, process: Process::find(peer.pid as u32), received: Vec::new(), closed: false })
    }

    /// Reads what has come, until `received` holds `limit` bytes.
    fn read(&mut self, limit: usize) {
        let room = limit.saturating_sub(self.received.len());
        match (&self.stream).take(room as u64).read_to_end(&mut self.received) {
            Ok(count) => self.closed |= count < room,
            Err(cause) => self.closed |= cause.kind() != ErrorKind::WouldBlock,
        }
    }

    /// A dead process's forked child keeps its socket open.
    fn notice_death(&mut self) {
        self.closed |= self.process.is_some_and(Process::is_dead);
    }

    fn message(&self) -> Option<&[u8]> {
        wire::first_part(&self.received).map(|(message, _)| message)
    }

    fn send(&self, mut bytes: &[u8], deadline: &Deadline) -> bool {
        let socket = self.stream.as_raw_fd();
        while !bytes.is_empty() {
            // SAFETY: the buffer has the length given.
            let sent = unsafe { libc::send(socket, bytes.as_ptr().cast(), bytes.len(), libc::MSG_NOSIGNAL) };
            if sent >= 0 {
                bytes = &bytes[sent as usize..];
                continue;
            }
            let full = matches!(std::io::Error::last_os_error().kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted);
            if !full || deadline.has_passed() {
                return false;
            }
            wait([socket], libc::POLLOUT);
        }
        true
    }
}

pub struct SocketVenue(Role);

enum Role {
    Hub(Hub),
    Guest(Guest),
}

impl SocketVenue {
    pub fn open(key: &str, rank: usize, size: usize, timeout: Duration) -> Result<Self> {
        let (address, deadline) = (address(key), Deadline::after(timeout));
        loop {
            if rank == 0 {
                match UnixListener::bind_addr(&address).and_then(|it| it.set_nonblocking(true).map(|()| it)) {
                    Ok(listener) => return Ok(Self(Role::Hub(Hub::new(listener, size, timeout)))),
                    // Greeting the other rank 0 makes both jobs fail, instead of mixing their ranks.
                    Err(cause) if cause.kind() == ErrorKind::AddrInUse => {}
                    Err(cause) => return Err(Error::system("opening the meeting socket", cause)),
                }
            }
            match UnixStream::connect_addr(&address) {
                Ok(stream) => return Guest::new(stream, rank, size, timeout).map(|guest| Self(Role::Guest(guest))),
                Err(cause) if !matches!(cause.kind(), ErrorKind::ConnectionRefused | ErrorKind::Interrupted) => {
                    return Err(Error::system("connecting to the meeting socket", cause));
                }
                Err(_) if deadline.has_passed() => return Err(never_came([0], timeout)),
                Err(_) => deadline.pause(),
            }
        }
    }
}

impl Venue for SocketVenue {
    fn exchange(&mut self, mine: &[u8]) -> Result<Vec<Vec<u8>>> {
        match &mut self.0 {
            Role::Hub(hub) => hub.exchange(mine),
            Role::Guest(guest) => guest.exchange(mine),
        }
    }
}

fn never_came(ranks: impl IntoIterator<Item = usize>, timeout: Duration) -> Error {
    let advice = "ranks that no one process started need the same OPDOCK_JOB_ID, and ranks on other hosts need a store \
                  or an engine such as the mpi adapter";
    Error::new(OPDOCK_TIMEOUT, format!("{}; {advice}", absent(ranks, timeout)))
}

struct Guest {
    hub: Peer,
    timeout: Duration,
}

impl Guest {
    fn new(stream: UnixStream, rank: usize, size: usize, timeout: Duration) -> Result<Self> {
        let foreign = || Error::new(OPDOCK_SYSTEM_ERROR, "another user's process holds the meeting socket");
        let hub = Peer::new(stream).ok_or_else(foreign)?;
        let greeting = [&GREETING[..], &(rank as u32).to_le_bytes(), &(size as u32).to_le_bytes()].concat();
        hub.send(&greeting, &Deadline::after(timeout));
        Ok(Self { hub, timeout })
    }

    fn exchange(&mut self, mine: &[u8]) -> Result<Vec<Vec<u8>>> {
        let deadline = Deadline::after(self.timeout + Deadline::GRACE);
        // If this fails, rank 0 has left, and may have said why.
        self.hub.send(&wire::pack([mine]), &deadline);
        loop {
            let expired = deadline.has_passed();
            self.hub.read(wire::MAX_BYTES);
            if let Some(answer) = self.hub.message() {
                let (length, all) = (4 + answer.len(), wire::decode(answer).and_then(wire::unpack));
                self.hub.received.drain(..length);
                return all;
            } else if self.hub.closed {
                return Err(gone(0));
            } else if expired {
                return Err(absent([0], self.timeout));
            } else if !wait([self.hub.stream.as_raw_fd()], libc::POLLIN) {
                self.hub.notice_death();
            }
        }
    }
}

struct Hub {
    /// Closed once all have come, which frees the address for the job's next group.
    listener: Option<UnixListener>,
    /// Connections that have yet to greet.
    strangers: Vec<Peer>,
    /// By rank; the first is always `None`.
    guests: Vec<Option<Peer>>,
    /// Processes that greeted with a rank or size that does not fit, and are owed the error.
    misfits: Vec<Peer>,
    timeout: Duration,
}

impl Hub {
    fn new(listener: UnixListener, size: usize, timeout: Duration) -> Self {
        let guests = (0..size).map(|_| None).collect();
        Self { listener: Some(listener), strangers: Vec::new(), guests, misfits: Vec::new(), timeout }
    }

    fn exchange(&mut self, mine: &[u8]) -> Result<Vec<Vec<u8>>> {
        let all = self.collect(mine).inspect_err(|error| self.announce(error))?;
        let (answer, deadline) = (wire::pack([wire::encode(Ok(&wire::pack(&all)))]), Deadline::after(self.timeout));
        for guest in self.guests.iter_mut().flatten() {
            guest.received.clear();
            // A guest that has gone is found in the next round, or by the transport.
            guest.send(&answer, &deadline);
        }
        Ok(all)
    }

    fn collect(&mut self, mine: &[u8]) -> Result<Vec<Vec<u8>>> {
        let deadline = Deadline::after(self.timeout);
        loop {
            let expired = deadline.has_passed();
            self.admit()?;
            let mut silent = Vec::new();
            for (rank, guest) in self.guests.iter_mut().enumerate().skip(1) {
                if let Some(guest) = guest {
                    guest.read(wire::MAX_BYTES);
                    if guest.closed {
                        return Err(gone(rank));
                    }
                }
                silent.extend(guest.as_ref().and_then(Peer::message).is_none().then_some(rank));
            }
            if silent.is_empty() {
                let messages = self.guests.iter().flatten().filter_map(Peer::message);
                return Ok(std::iter::once(mine).chain(messages).map(<[u8]>::to_vec).collect());
            } else if expired && self.listener.is_some() {
                return Err(never_came(silent, self.timeout));
            } else if expired {
                return Err(absent(silent, self.timeout));
            } else if !self.wait() {
                self.guests.iter_mut().flatten().for_each(Peer::notice_death);
            }
        }
    }

    fn wait(&self) -> bool {
        let peers = self.guests.iter().flatten().chain(&self.strangers).filter(|peer| !peer.closed);
        let listener = self.listener.as_ref().map(AsRawFd::as_raw_fd);
        wait(peers.map(|peer| peer.stream.as_raw_fd()).chain(listener), libc::POLLIN)
    }

    /// Accepts connections, seats those that greet, and drops those that send anything else.
    fn admit(&mut self) -> Result {
        let Some(listener) = &self.listener else { return Ok(()) };
        for _ in 0..MAX_STRAYS {
            match listener.accept() {
                Ok((stream, _)) => self.strangers.extend(Peer::new(stream)),
                Err(cause) if matches!(cause.kind(), ErrorKind::WouldBlock | ErrorKind::ConnectionAborted) => break,
                Err(cause) => return Err(Error::system("accepting a rank at the meeting socket", cause)),
            }
        }
        let mut outcome = Ok(());
        for mut peer in std::mem::take(&mut self.strangers) {
            peer.read(GREETING_BYTES);
            if !peer.received.iter().zip(GREETING).all(|(got, wanted)| got == wanted) {
                continue;
            } else if peer.received.len() == GREETING_BYTES {
                outcome = outcome.and(self.seat(peer));
            } else if !peer.closed {
                self.strangers.push(peer);
            }
        }
        self.strangers.drain(..self.strangers.len().saturating_sub(self.guests.len() + MAX_STRAYS));
        if outcome.is_ok() && self.guests[1..].iter().all(Option::is_some) {
            (self.listener, self.strangers) = (None, Vec::new());
        }
        outcome
    }

    fn seat(&mut self, mut peer: Peer) -> Result {
        let greeting = std::mem::take(&mut peer.received);
        let numbers = greeting[GREETING.len()..].as_chunks().0;
        let (rank, size) = (u32::from_le_bytes(numbers[0]) as usize, u32::from_le_bytes(numbers[1]) as usize);
        let problem = if size != self.guests.len() || rank >= size {
            format!("rank 0 has a group of {} ranks, but rank {rank} of {size}", self.guests.len())
        } else if rank == 0 || self.guests[rank].is_some() {
            format!("two processes are both rank {rank}; if they belong to different jobs, give each its OPDOCK_JOB_ID")
        } else {
            self.guests[rank] = Some(peer);
            return Ok(());
        };
        self.misfits.push(peer);
        Err(Error::new(OPDOCK_MISMATCH, problem))
    }

    /// Gives `error` to all who have come, and to those who come soon.
    fn announce(&mut self, error: &Error) {
        let (answer, deadline) = (wire::pack([wire::encode(Err(error))]), Deadline::after(LINGER));
        loop {
            for peer in self.guests.iter_mut().flatten().chain(&mut self.misfits).filter(|peer| !peer.closed) {
                peer.send(&answer, &deadline);
                peer.closed = true;
            }
            if self.listener.is_none() || deadline.has_passed() {
                return;
            }
            deadline.pause();
            // The first error is the one to report.
            _ = self.admit();
        }
    }
}
