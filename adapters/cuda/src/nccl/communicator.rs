//! A connection: queues calls on an NCCL communicator, and hands each to the watchdog.

use super::calls::{Batch, Plan};
use super::library::{Config, Nccl, UniqueId};
use super::watchdog::{Shared, Watchdog};
use crate::driver::{CUstream, Handle};
use crate::gpu::Gpu;
use crate::lock;
use opdock_sdk::abi::*;
use opdock_sdk::{Connection, Error, Native, Result, Setup, ensure};
use std::ffi::c_int;
use std::sync::Arc;

/// `CU_STREAM_PER_THREAD`.
const PER_THREAD_STREAM: usize = 2;

pub struct Communicator {
    shared: Arc<Shared>,
    watchdog: Watchdog,
    rank: usize,
    size: usize,
}

impl Communicator {
    /// The GPU's context is current.
    pub fn connect(gpu: &'static Gpu, nccl: &'static Nccl, id: UniqueId, setup: &Setup) -> Result<Self> {
        let (rank, size) = (setup.rank(), setup.size());
        let shared = Arc::new(Shared::new(gpu, nccl, setup.timeout()));
        let connection = Self { watchdog: Watchdog::start(shared.clone())?, shared, rank, size };
        connection.failing_for_good(|| {
            let mut held = lock(&connection.shared.comm);
            let (mut comm, mut config) = (std::ptr::null_mut(), Config::NON_BLOCKING);
            // SAFETY: both pointers are valid, and NCCL takes its GPU from the current context.
            let code = unsafe { (nccl.init_rank)(&mut comm, size as c_int, id, rank as c_int, &mut config) };
            // One that failed to start must be aborted all the same.
            *held = (!comm.is_null()).then_some(Handle(comm));
            nccl.check(code)?;
            // SAFETY: the communicator is live and locked.
            unsafe { connection.shared.settle(comm, "setting up", setup.timeout()) }
        })?;
        Ok(connection)
    }

    fn failing_for_good(&self, body: impl FnOnce() -> Result) -> Result {
        self.check()?;
        body().inspect_err(|error| self.abort(error.clone()))
    }

    /// Queues the calls that `add` makes as one NCCL group.
    fn enqueue(&self, name: &'static str, stream: CUstream, add: impl FnOnce(&Batch) -> Result) -> Result {
        let Shared { gpu, nccl, timeout, .. } = *self.shared;
        self.failing_for_good(|| {
            ensure!(
                stream.addr() != PER_THREAD_STREAM,
                "NCCL launches from a thread of its own, so it cannot use cudaStreamPerThread; pass another stream"
            );
            let _current = gpu.enter()?;
            // SAFETY: the communicator is live and locked, and a group that was started is always ended.
            let launch = |comm| unsafe {
                nccl.check((nccl.group_start)())?;
                let added = add(&Batch { nccl, comm, stream, rank: self.rank, size: self.size });
                added.and(nccl.check((nccl.group_end)()))?;
                // NCCL launches from another thread, and later work must come after it on the stream.
                self.shared.settle(comm, name, timeout)
            };
            self.shared.watch(name, stream, launch)
        })
    }
}

impl Connection for Communicator {
    unsafe fn collective(&self, collective: &opdock_collective, stream: Native) -> Result {
        self.check()?;
        let plan = Plan::of(collective)?;
        // SAFETY: the caller's promise.
        self.enqueue(plan.name(), stream.cast(), |batch| unsafe { batch.collective(plan, collective) })
    }

    unsafe fn send_receive(&self, messages: &[&opdock_message], stream: Native) -> Result {
        // SAFETY: the caller's promise.
        let add = |batch: &Batch| messages.iter().try_for_each(|message| unsafe { batch.message(message) });
        self.enqueue("send_receive", stream.cast(), add)
    }

    fn abort(&self, reason: Error) {
        self.shared.failure.get_or_init(|| reason);
        self.watchdog.wake();
    }

    fn check(&self) -> Result {
        self.shared.check()
    }
}
