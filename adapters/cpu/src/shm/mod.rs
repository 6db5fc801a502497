//! The shared-memory transport, for ranks on one host. `docs/shared-memory.md` describes the protocol.

mod chunks;
mod collectives;
mod copy;
mod handover;
mod link;
mod mailbox;
mod messages;
mod parts;
mod presence;
mod ranks;
mod reduce;
mod segment;
mod signature;
mod step;
mod wait;

use chunks::Refiller;
use link::Link;
use mailbox::Mailbox;
use opdock_sdk::abi::*;
use opdock_sdk::{Connection, Error, Native, Registrar, Result, Setup, Transport};
use std::cell::UnsafeCell;
use std::ffi::CStr;
use wait::Waiter;

pub fn register(registrar: &mut Registrar) -> Result {
    presence::protect_from_fork()?;
    registrar.transport(SharedMemory)
}

struct SharedMemory;

impl Transport for SharedMemory {
    const NAME: &'static CStr = c"shm";
    const DEVICE_KIND: &'static CStr = c"cpu";
    const FLAGS: u64 = OPDOCK_TRANSPORT_DETECTS_MISMATCH
        | OPDOCK_TRANSPORT_DETECTS_FAILURE
        | OPDOCK_TRANSPORT_TIMES_OUT
        | OPDOCK_TRANSPORT_DETERMINISTIC
        | OPDOCK_TRANSPORT_WIDE_ACCUMULATION
        | OPDOCK_TRANSPORT_MATCHES_TAGS;
    type Connection = Endpoint;

    fn connect(&self, setup: &Setup) -> Result<Endpoint> {
        let (segment, presence) = handover::share_segment(setup)?;
        let state = State {
            step: 0,
            waiter: Waiter::new(setup.timeout()),
            mailbox: Mailbox::new(setup.size()),
            fragments_sent: 0,
            refiller: Refiller::default(),
            sources: vec![std::ptr::null(); setup.size()],
        };
        Ok(Endpoint { link: Link::new(setup, segment, presence), state: UnsafeCell::new(state) })
    }
}

struct Endpoint {
    link: Link,
    state: UnsafeCell<State>,
}

/// What only the call in progress touches.
struct State {
    /// The last step of a collective that this rank published.
    step: u64,
    waiter: Waiter,
    mailbox: Mailbox,
    fragments_sent: u64,
    refiller: Refiller,
    /// Room for the inputs of a reduction, so that a collective allocates nothing.
    sources: Vec<*const u8>,
}

// SAFETY: the pointers in `State` are used only during the call that stored them.
unsafe impl Send for Endpoint {}
// SAFETY: one call at a time uses `state`; `abort` and `check` use only `link`, which is `Sync`.
unsafe impl Sync for Endpoint {}

impl Connection for Endpoint {
    unsafe fn collective(&self, collective: &opdock_collective, _: Native) -> Result {
        // SAFETY: the caller vouches for the buffers, and that no other call is in progress.
        unsafe { collectives::run(&self.link, &mut *self.state.get(), collective) }
    }

    unsafe fn send_receive(&self, messages: &[&opdock_message], _: Native) -> Result {
        // SAFETY: the caller vouches for the buffers, and that no other call is in progress.
        unsafe { messages::run(&self.link, &mut *self.state.get(), messages) }
    }

    fn abort(&self, reason: Error) {
        self.link.abort(reason);
    }

    fn check(&self) -> Result {
        self.link.check_peers()
    }
}
