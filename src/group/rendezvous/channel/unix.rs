//! Abstract Unix sockets between processes of one user. They leave no file behind, and no call on them blocks.

use crate::group::packing::{self, LENGTH_BYTES};
use crate::group::rendezvous::wait::{Deadline, TICK};
use crate::group::rendezvous::wire;
use crate::runtime::process::{Process, SocketOwner, current_user};
use opdock_sdk::abi::OPDOCK_OUT_OF_MEMORY;
use opdock_sdk::fork::CloseOnFork;
use opdock_sdk::{Error, Result};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SendFlags, Shutdown, SocketAddrUnix, SocketFlags, SocketType};
use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};

const FLAGS: SocketFlags = SocketFlags::NONBLOCK.union(SocketFlags::CLOEXEC);

fn socket_name(key: &str) -> String {
    format!("opdock/meeting/{}/{}", current_user(), wire::digest(key))
}

pub fn socket_address(key: &str) -> SocketAddr {
    SocketAddr::from_abstract_name(socket_name(key)).expect("the name is short")
}

/// Sleeps until one of `sockets` is ready, or for a tick.
pub fn sleep_on<'a>(sockets: impl IntoIterator<Item = BorrowedFd<'a>>, events: PollFlags) {
    let mut polled: Vec<_> = sockets.into_iter().map(|socket| PollFd::from_borrowed_fd(socket, events)).collect();
    let tick = Timespec::try_from(TICK).expect("a tick is short");
    // Whatever ends the sleep, the caller looks at its sockets again.
    _ = rustix::event::poll(&mut polled, Some(&tick));
}

pub struct Listener(CloseOnFork<UnixListener>);

impl Listener {
    pub fn bind(key: &str) -> io::Result<Self> {
        let listener = CloseOnFork::open(|| UnixListener::bind_addr(&socket_address(key)))?;
        listener.set_nonblocking(true)?;
        Ok(Self(listener))
    }

    /// The next connection, if one is waiting.
    pub fn accept(&self) -> io::Result<Option<Endpoint>> {
        match CloseOnFork::open(|| rustix::net::accept_with(&self.0, FLAGS).map(UnixStream::from)) {
            Ok(socket) => Ok(Some(Endpoint::new(socket))),
            Err(Errno::AGAIN | Errno::CONNABORTED) => Ok(None),
            Err(cause) => Err(cause.into()),
        }
    }

    pub fn socket(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for Listener {
    /// Until a child of `posix_spawn` has called `exec`, it holds a copy that would take the next group's connections.
    fn drop(&mut self) {
        _ = rustix::net::shutdown(&self.0, Shutdown::Both);
    }
}

/// One end of a connection, with the bytes that have come on it.
pub struct Endpoint {
    socket: CloseOnFork<UnixStream>,
    other_end: Option<SocketOwner>,
    received: Vec<u8>,
    is_closed: bool,
}

impl Endpoint {
    fn new(socket: CloseOnFork<UnixStream>) -> Self {
        Self { other_end: SocketOwner::of_other_end(socket.as_fd()), socket, received: Vec::new(), is_closed: false }
    }

    /// Gives `None` if nothing listens at the key's address, or the listener's queue is full.
    pub fn connect(key: &str) -> io::Result<Option<Self>> {
        let open = || rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None);
        let socket = CloseOnFork::open(|| open().map(UnixStream::from))?;
        match rustix::net::connect(&socket, &SocketAddrUnix::new_abstract_name(socket_name(key).as_bytes())?) {
            Ok(()) => Ok(Some(Self::new(socket))),
            Err(Errno::CONNREFUSED | Errno::AGAIN) => Ok(None),
            Err(cause) => Err(cause.into()),
        }
    }

    pub fn is_same_user(&self) -> bool {
        self.other_end.as_ref().is_some_and(|owner| owner.user == current_user())
    }

    pub fn socket(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed
    }

    /// A child of the other process may be keeping the socket open.
    pub fn has_dead_owner(&self) -> bool {
        self.other_end.as_ref().and_then(|owner| owner.process).is_some_and(Process::is_dead)
    }

    pub fn received(&self) -> &[u8] {
        &self.received
    }

    pub fn discard(&mut self, bytes: usize) {
        self.received.drain(..bytes);
    }

    /// Reads what has come, until `received` holds `limit` bytes.
    pub fn read(&mut self, limit: usize) -> Result {
        let room = limit.saturating_sub(self.received.len());
        match (&*self.socket).take(room as u64).read_to_end(&mut self.received) {
            Ok(count) => self.is_closed |= count < room,
            Err(cause) if cause.kind() == ErrorKind::WouldBlock => {}
            Err(cause) if cause.kind() == ErrorKind::OutOfMemory => {
                return Err(Error::new(OPDOCK_OUT_OF_MEMORY, "cannot hold a message of the rendezvous"));
            }
            Err(_) => self.is_closed = true,
        }
        Ok(())
    }

    /// Reads towards a message of at most `max_bytes`, and says whether what has come can be one.
    pub fn read_message(&mut self, max_bytes: usize) -> Result<bool> {
        self.read(LENGTH_BYTES + max_bytes + 1)?;
        let stated_bytes = packing::first_length(&self.received).unwrap_or(0);
        Ok(stated_bytes <= max_bytes && self.received.len() <= LENGTH_BYTES + max_bytes)
    }

    /// The first message, once all of it has come.
    pub fn message(&self) -> Option<&[u8]> {
        packing::first_part(&self.received).map(|(message, _)| message)
    }

    pub fn discard_message(&mut self) {
        if let Some(message) = self.message() {
            self.discard(LENGTH_BYTES + message.len());
        }
    }

    /// Sends all that it can before `deadline`. A failure shows when the endpoint is next read.
    pub fn send(&self, mut bytes: &[u8], deadline: &Deadline) {
        while !bytes.is_empty() {
            match rustix::net::send(&self.socket, bytes, SendFlags::NOSIGNAL) {
                Ok(sent) => bytes = &bytes[sent..],
                Err(Errno::AGAIN | Errno::INTR) if !deadline.has_passed() && !self.has_dead_owner() => {
                    sleep_on([self.socket()], PollFlags::OUT);
                }
                Err(_) => return,
            }
        }
    }
}
