//! Groups of ranks: how a call reaches a transport, and how a failure ends the group.

use super::membership::Membership;
use super::settings::Settings;
use super::transport::gather::gather_uneven;
use super::transport::hosts::Hosts;
use super::transport::link::Link;
use super::transport::staging::Stager;
use super::transport::{checking, loopback};
use crate::ffi::Tag;
use crate::registry::Op;
use crate::registry::PinnedKernels;
use crate::runtime::Context;
use crate::runtime::Device;
use opdock_sdk::abi::*;
use opdock_sdk::fork::Generation;
use opdock_sdk::{Address, Collective, Connection, Counts, DType, Error, MemoryKind, Message, Operation, Result};
use opdock_sdk::{StreamHandle, Timeout, ensure};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

#[repr(C)]
pub struct Group {
    tag: Tag,
    pub rank: usize,
    pub size: usize,
    pub kernels: PinnedKernels,
    pub hosts: Hosts,
    pub parent_ranks: Vec<i64>,
    pub host_link: Link,
    attached: OnceLock<Attached>,
    stager: Stager,
    /// It starts as that of `settings`.
    timeout: Timeout,
    busy: AtomicBool,
    failure: OnceLock<Error>,
    /// How many threads are telling the links of a failure.
    failing: AtomicUsize,
    generation: Generation,
    /// `None` if the ranks did not meet, with `OPDOCK_GROUP_ENGINE_ONLY`.
    pub(super) membership: Option<Membership>,
    /// Last, since the links use the engine until they are dropped.
    pub settings: Settings,
}

crate::ffi::handle_type!(Group: opdock_group);

pub(super) struct Attached {
    pub(super) device: &'static Device,
    /// `None` if the device is staged through the host.
    pub(super) link: Option<Link>,
}

/// What the rendezvous makes a group from.
pub(super) struct GroupParts {
    pub rank: usize,
    pub parent_ranks: Vec<usize>,
    pub hosts: Hosts,
    pub host_link: Link,
    pub attached: Option<Attached>,
    pub membership: Option<Membership>,
    pub settings: Settings,
}

/// Shows that a call is in progress on a group, and keeps any other out until it is dropped.
pub(super) struct CallGuard<'a>(&'a Group);

impl CallGuard<'_> {
    /// Every rank's bytes, which may differ in length, through the host connection.
    pub fn gather(&self, own: &[u8]) -> Result<Vec<Vec<u8>>> {
        let group = self.0;
        gather_uneven(own, group.size, |send, receive| {
            assert_eq!(receive.len(), send.len() * group.size);
            let gather = Operation::AllGather { counts: Counts::Even(send.len()) };
            let raw = gather.to_raw(DType::U8.raw(), Address::of(send), Address::of(receive.as_mut_ptr()));
            // SAFETY: `receive` has room for every rank's bytes, and this guard keeps other calls out.
            group.run_on_host(unsafe { Collective::new(&raw, group.rank, group.size) })
        })
    }
}

impl Drop for CallGuard<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.busy.store(false, Ordering::Release);
    }
}

impl Group {
    pub(super) fn new(parts: GroupParts) -> Self {
        let GroupParts { rank, parent_ranks, hosts, host_link, attached, membership, settings } = parts;
        let size = parent_ranks.len();
        Self {
            tag: Tag::Group,
            rank,
            size,
            kernels: PinnedKernels::current(),
            hosts,
            parent_ranks: parent_ranks.into_iter().map(|rank| rank as i64).collect(),
            host_link,
            attached: attached.map_or_else(OnceLock::new, OnceLock::from),
            stager: Stager::new(MemoryKind::Pinned),
            timeout: Timeout::new(settings.timeout),
            busy: false.into(),
            failure: OnceLock::new(),
            failing: 0.into(),
            generation: Generation::current(),
            membership,
            settings,
        }
    }

    pub(super) fn membership(&self) -> Result<&Membership> {
        let refusal =
            || Error::unsupported("a group made with OPDOCK_GROUP_ENGINE_ONLY cannot split, shrink or attach");
        self.membership.as_ref().ok_or_else(refusal)
    }

    /// Attaches a device, unless one is attached already.
    pub(super) fn set_attached(&self, attached: Attached) -> Result {
        self.attached.get_or_init(|| attached);
        // An abort from another thread may have come too early to reach the new link.
        let Some(failure) = self.failure.get() else { return Ok(()) };
        self.links().for_each(|link| link.connection.abort(failure.clone()));
        Err(failure.clone())
    }

    #[inline]
    pub(super) fn check_process(&self) -> Result {
        if self.generation.is_current() {
            return Ok(());
        }
        Err(Error::invalid("the group belongs to the parent of this forked process; make a new one"))
    }

    pub fn device(&self) -> Option<&'static Device> {
        self.attached.get().map(|attached| attached.device)
    }

    pub fn device_link(&self) -> Option<&Link> {
        self.attached.get()?.link.as_ref()
    }

    pub(super) fn links(&self) -> impl Iterator<Item = &Link> {
        std::iter::once(&self.host_link).chain(self.device_link())
    }

    pub fn timeout(&self) -> Duration {
        self.timeout.get()
    }

    /// Changes the timeout of every connection. If a transport refuses, all keep the old one.
    pub fn set_timeout(&self, timeout: Duration) -> Result {
        self.check_process()?;
        if let Err(refusal) = self.links().try_for_each(|link| link.connection.set_timeout(timeout)) {
            // This stops at the same transport, so it reaches all that were changed.
            _ = self.links().try_for_each(|link| link.connection.set_timeout(self.timeout()));
            return Err(refusal);
        }
        self.timeout.set(timeout);
        Ok(())
    }

    /// The settings for a new connection, or for a group that is made from this one.
    pub(super) fn current_settings(&self) -> Settings {
        Settings { timeout: self.timeout(), ..self.settings.clone() }
    }

    /// The `OPDOCK_TRANSPORT_*` flags that hold for calls on `link`.
    pub fn guarantees(&self, link: &Link) -> u64 {
        link.flags | if self.settings.checking { OPDOCK_TRANSPORT_DETECTS_MISMATCH } else { 0 }
    }

    /// Runs a collective other than a barrier. `op` is the operator whose fallback counters take a staged call.
    ///
    /// # Safety
    /// `raw` came from `Operation::to_raw`, with buffers on the context's device that suit this rank of this group.
    #[inline(always)]
    pub unsafe fn collective(&self, op: Option<&Op>, context: &Context, raw: &opdock_collective) -> Result {
        let guard = self.begin_call()?;
        // SAFETY: the guard keeps other calls out, and the call goes only to what moves the context's memory.
        let call = unsafe { Collective::new(raw, self.rank, self.size) };
        if context.device.is_cpu() && !self.settings.checking {
            return self.run_on_host(call);
        }
        self.route_collective(guard, op, context, call)
    }

    #[inline(always)]
    fn run_on_host(&self, call: Collective) -> Result {
        self.host_link.connection.collective(call, StreamHandle::DEFAULT)
    }

    #[inline(never)]
    fn route_collective(&self, guard: CallGuard, op: Option<&Op>, context: &Context, call: Collective) -> Result {
        let link = self.link_of(context.device)?;
        if self.settings.checking {
            checking::compare_calls(call, link, |own| guard.gather(own))?;
        }
        if context.device.is_cpu() {
            return self.run_on_host(call);
        }
        if let Some(link) = link {
            match link.connection.collective(call, context.stream_handle()) {
                Err(declined) if declined.status() == OPDOCK_UNSUPPORTED => {}
                outcome => return outcome,
            }
        }
        if self.size == 1 {
            return loopback::collective(context, call);
        }
        self.stage(op, context, |host| self.stager.collective(context, host, call))
    }

    /// Waits for the context's stream, and then for every rank. They meet on the host, which must wait in any case.
    pub fn barrier(&self, context: &Context) -> Result {
        let guard = self.begin_call()?;
        context.synchronize()?;
        if let Some(link) = self.device_link() {
            link.connection.check()?;
        }
        let raw = Operation::Barrier.to_raw(DType::U8.raw(), Address::NULL, Address::NULL);
        // SAFETY: a barrier has no buffers, and the guard keeps other calls out.
        let call = unsafe { Collective::new(&raw, self.rank, self.size) };
        if self.settings.checking {
            checking::compare_calls(call, None, |own| guard.gather(own))?;
        }
        self.run_on_host(call)
    }

    /// Moves a batch of messages. They are in the memory of the context's device, and their peers are in this group.
    pub fn send_receive(&self, op: Option<&Op>, context: &Context, messages: &[Message]) -> Result {
        let _guard = self.begin_call()?;
        let link = self.link_of(context.device)?;
        let others = loopback::deliver_own(context, self.rank, messages)?;
        if others.is_empty() {
            return Ok(());
        }
        match link {
            Some(link) if link.has_messages => link.connection.send_receive(&others, context.stream_handle()),
            _ if context.device.is_cpu() => self.host_link.connection.send_receive(&others, StreamHandle::DEFAULT),
            _ => self.stage(op, context, |host| self.stager.send_receive(context, host, &others)),
        }
    }

    /// Gives `run` the host connection for a device's call, and counts its time as a fallback of `op`.
    fn stage(&self, op: Option<&Op>, context: &Context, run: impl FnOnce(&dyn Connection) -> Result) -> Result {
        // The device's earlier work is not this call's cost.
        context.synchronize()?;
        let start = Instant::now();
        let outcome = run(&*self.host_link.connection);
        if let Some(op) = op {
            op.counters(context.device.kind).count_fallback(start);
        }
        outcome
    }

    /// The transport that moves the memory of `device` directly, if it has one.
    fn link_of(&self, device: &Device) -> Result<Option<&Link>> {
        match self.attached.get() {
            Some(Attached { device: attached, link: Some(link) }) if attached.kind == device.kind => {
                // Staging here would leave the other ranks waiting on the device's transport.
                ensure!(
                    std::ptr::eq(*attached, device),
                    "the group is attached to {}, but context.device is {}",
                    attached.name,
                    device.name
                );
                Ok(Some(link))
            }
            _ => Ok(None),
        }
    }

    #[inline]
    pub(super) fn begin_call(&self) -> Result<CallGuard<'_>> {
        self.check_process()?;
        if let Some(failure) = self.failure.get() {
            return Err(failed_earlier(failure));
        }
        self.begin_call_even_if_failed()
    }

    #[inline]
    pub(super) fn begin_call_even_if_failed(&self) -> Result<CallGuard<'_>> {
        if self.busy.swap(true, Ordering::Acquire) {
            return Err(Error::invalid("another call is using the group, which serves one call at a time"));
        }
        Ok(CallGuard(self))
    }

    /// Ends the group because one of this rank's calls failed, so that its peers get an error instead of waiting.
    pub fn fail(&self, error: &Error) {
        // A forked child shares the parent's connections, and must leave them alone.
        if !self.generation.is_current() {
            return;
        }
        self.failing.fetch_add(1, Ordering::AcqRel);
        if self.failure.set(error.clone()).is_ok() {
            self.links().for_each(|link| link.connection.abort(error.clone()));
        }
        self.failing.fetch_sub(1, Ordering::Release);
    }

    pub fn abort(&self, reason: &str) -> Result {
        self.check_process()?;
        self.fail(&Error::new(OPDOCK_ABORTED, format!("rank {} aborted the group: {reason}", self.rank)));
        Ok(())
    }

    pub fn check(&self) -> Result {
        self.check_process()?;
        if let Some(failure) = self.failure.get() {
            return Err(failure.clone());
        }
        // Only reported: a peer that has left may have finished its part of a call still in progress here.
        self.links().try_for_each(|link| link.connection.check())
    }

    /// Refuses a group that is in a call, and waits for any abort to finish. It comes before `destroy`, since a thread
    /// whose call was aborted gets here while the aborting one is still at work.
    pub fn wait_until_unused(&self) -> Result {
        if self.generation.is_current() {
            drop(self.begin_call_even_if_failed()?);
            while self.failing.load(Ordering::Acquire) != 0 {
                std::thread::sleep(Duration::from_micros(100));
            }
        }
        Ok(())
    }

    pub fn destroy(self) {
        if !self.generation.is_current() {
            // Disconnecting would tell the peers that the parent has left.
            std::mem::forget(self);
        }
    }
}

#[cold]
fn failed_earlier(failure: &Error) -> Error {
    failure.clone().context("the group failed earlier")
}
