//! Who is there to shrink a group. Its connections have failed, so its ranks read this from marks that each sets.
//!
//! A mark is a key in the store, or else a socket with that address. A socket goes with its process, or when the shrink
//! fails. A key stays for ever, so ranks with a store number their tries, and sign in again for each.

use super::channel::socket_address;
use crate::group::membership::{Membership, Revision, SocketMark};
use crate::group::store::Store;
use crate::runtime::process::Process;
use opdock_sdk::fork::CloseOnFork;
use opdock_sdk::{Error, Result};
use std::cell::{Cell, RefCell};
use std::io::ErrorKind;
use std::os::unix::net::UnixDatagram;
use std::sync::atomic::Ordering::Relaxed;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Status {
    /// It has signed in.
    Present,
    /// It may yet come.
    Awaited,
    /// It has died, or the others have given up on it. This is final.
    Gone,
}

/// The ranks that are not gone, in order.
#[derive(Default)]
pub struct Attendance {
    pub present: Vec<usize>,
    pub awaited: Vec<usize>,
}

pub struct Roster<'a> {
    membership: &'a Membership,
    store: Option<&'a Store>,
    rank: usize,
    known_gone: Vec<Cell<bool>>,
    sockets: RefCell<Vec<SocketMark>>,
}

impl<'a> Roster<'a> {
    pub fn sign_in(membership: &'a Membership, store: Option<&'a Store>, rank: usize) -> Result<Self> {
        let known_gone = vec![Cell::new(false); membership.processes.len()];
        let roster = Self { membership, store, rank, known_gone, sockets: RefCell::default() };
        if roster.numbers_tries() {
            roster.begin_next_try()?;
        } else {
            roster.set(&roster.presence(rank))?;
        }
        Ok(roster)
    }

    /// Looks for every rank once.
    pub fn attendance(&self) -> Result<Attendance> {
        let mut attendance = Attendance::default();
        for rank in 0..self.known_gone.len() {
            match self.status(rank)? {
                Status::Present => attendance.present.push(rank),
                Status::Awaited => attendance.awaited.push(rank),
                Status::Gone => {}
            }
        }
        Ok(attendance)
    }

    pub fn status(&self, rank: usize) -> Result<Status> {
        if self.is_gone(rank)? {
            Ok(Status::Gone)
        } else if self.is_set(&self.presence(rank))? {
            Ok(Status::Present)
        } else {
            Ok(Status::Awaited)
        }
    }

    /// Whether `rank` has died or was given up on. A death is seen on its own host, and passed on through the store.
    pub fn is_gone(&self, rank: usize) -> Result<bool> {
        if self.known_gone[rank].get() {
            return Ok(true);
        }
        if self.membership.processes[rank].is_some_and(Process::is_dead) {
            self.give_up_on(rank)?;
            self.known_gone[rank].set(true);
        } else if self.store.is_some() && self.is_set(&format!("dead/{rank}"))? {
            self.known_gone[rank].set(true);
        }
        Ok(self.known_gone[rank].get())
    }

    /// Keeps `rank` from making a group of its own in a later try. Without a store, a new group's sockets do that.
    pub fn give_up_on(&self, rank: usize) -> Result {
        if self.store.is_some() { self.set(&format!("dead/{rank}")) } else { Ok(()) }
    }

    /// Whether another rank has failed and started again.
    pub fn has_later_try(&self) -> Result<bool> {
        Ok(self.numbers_tries() && self.is_set(&format!("try/{}", self.current_try() + 1))?)
    }

    pub fn begin_next_try(&self) -> Result {
        let number = self.current_try() + 1;
        self.set(&format!("try/{number}"))?;
        self.membership.shrink_try.store(number, Relaxed);
        self.set(&self.presence(self.rank))
    }

    /// Says that this rank has its new group, whose session is `session`.
    pub fn finish(&self, session: &str) -> Result {
        // In this order, a rank that sees the second mark can also see which group it stands for.
        self.set(&format!("joined/{session}/{}", self.rank))?;
        self.set(&format!("finished/{}", self.rank))
    }

    pub fn has_joined(&self, rank: usize, session: &str) -> Result<bool> {
        self.is_set(&format!("joined/{session}/{rank}"))
    }

    pub fn has_finished(&self, rank: usize) -> Result<bool> {
        self.is_set(&format!("finished/{rank}"))
    }

    /// The marks that last only as long as something holds them.
    pub fn into_sockets(self) -> Vec<SocketMark> {
        self.sockets.into_inner()
    }

    fn numbers_tries(&self) -> bool {
        self.store.is_some() && self.membership.revision >= Revision::V1_1
    }

    fn current_try(&self) -> u32 {
        self.membership.shrink_try.load(Relaxed)
    }

    fn presence(&self, rank: usize) -> String {
        if self.numbers_tries() { format!("present/{}/{rank}", self.current_try()) } else { format!("present/{rank}") }
    }

    fn set(&self, mark: &str) -> Result {
        let key = format!("{}/{mark}", self.membership.session);
        if let Some(store) = self.store {
            return store.set(&key, b"1");
        }
        let bound = CloseOnFork::open(|| UnixDatagram::bind_addr(&socket_address(&key)));
        let socket = bound.map_err(|cause| match cause.kind() {
            ErrorKind::AddrInUse => Error::system("this rank still has the group from an earlier shrink", cause),
            _ => Error::system("showing this rank to the others", cause),
        })?;
        self.sockets.borrow_mut().push(socket);
        Ok(())
    }

    fn is_set(&self, mark: &str) -> Result<bool> {
        let key = format!("{}/{mark}", self.membership.session);
        if let Some(store) = self.store {
            return Ok(store.get(&key, 1)?.is_some());
        }
        let probe = CloseOnFork::open(UnixDatagram::unbound)
            .map_err(|cause| Error::system("looking for the other ranks", cause))?;
        Ok(probe.connect_addr(&socket_address(&key)).is_ok())
    }
}
