//! The transport and its connection, as the library sees them.

use super::member::Member;
use super::state::State;
use super::wait::Waiter;
use super::{collectives, handover, messages};
use opdock_sdk::abi::*;
use opdock_sdk::{Collective, Connection, Error, Message, Registrar, Result, Setup, StreamHandle, Timeout, Transport};
use std::cell::UnsafeCell;
use std::ffi::CStr;
use std::sync::Arc;
use std::time::Duration;

pub fn register(registrar: &mut Registrar) -> Result {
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
        let member = handover::join(setup)?;
        let timeout = Arc::new(Timeout::new(setup.timeout()));
        // SAFETY: the waiter is part of the connection.
        let waiter = Waiter::new(timeout.clone(), unsafe { setup.poll() });
        Ok(Endpoint { member, timeout, state: UnsafeCell::new(State::new(setup.size(), waiter)) })
    }
}

struct Endpoint {
    member: Member,
    /// Shared with the waiter in `state`.
    timeout: Arc<Timeout>,
    state: UnsafeCell<State>,
}

// SAFETY: the pointers in `State` are used only during the call that stored them.
unsafe impl Send for Endpoint {}
// SAFETY: one call at a time uses `state`; the other methods use only the other fields, which are `Sync`.
unsafe impl Sync for Endpoint {}

impl Connection for Endpoint {
    #[inline(always)]
    fn collective(&self, call: Collective, _: StreamHandle) -> Result {
        // SAFETY: a `Collective` goes only to a connection that has no other call in progress.
        collectives::run(&self.member, unsafe { &mut *self.state.get() }, call)
    }

    fn send_receive(&self, batch: &[&Message], _: StreamHandle) -> Result {
        if batch.is_empty() {
            return self.member.check();
        }
        // SAFETY: a `Message` goes only to a connection that has no other call in progress.
        messages::run(&self.member, unsafe { &mut *self.state.get() }, batch)
    }

    fn abort(&self, reason: Error) {
        self.member.abort(reason);
    }

    fn check(&self) -> Result {
        self.member.check_peers()
    }

    fn set_timeout(&self, timeout: Duration) -> Result {
        self.timeout.set(timeout);
        Ok(())
    }
}
