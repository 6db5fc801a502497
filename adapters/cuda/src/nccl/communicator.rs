//! A connection: queues calls on an NCCL communicator, and hands each to the watchdog.

use super::calls::{Batch, check_supported};
use super::library::{Config, Nccl, UniqueId};
use super::watchdog::{Shared, Watchdog};
use crate::driver::Handle;
use crate::gpu::Gpu;
use crate::sync::lock;
use opdock_sdk::{Collective, Connection, Error, Message, Result, Setup, StreamHandle, ensure};
use std::ffi::c_int;
use std::sync::Arc;
use std::time::Duration;

/// `CU_STREAM_PER_THREAD`.
const PER_THREAD_STREAM: usize = 2;

pub struct Communicator {
    shared: Arc<Shared>,
    watchdog: Watchdog,
}

impl Communicator {
    /// The GPU's context is current.
    pub fn connect(gpu: &'static Gpu, nccl: &'static Nccl, id: UniqueId, setup: &Setup) -> Result<Self> {
        let rank = setup.rank() as c_int;
        let size = setup.size() as c_int;
        let shared = Arc::new(Shared::new(gpu, nccl, setup.timeout()));
        let connection = Self { watchdog: Watchdog::start(shared.clone())?, shared };
        connection.abort_on_failure(|| {
            let mut held = lock(&connection.shared.comm);
            let mut comm = std::ptr::null_mut();
            let mut config = Config::NON_BLOCKING;
            // SAFETY: both pointers are valid, and NCCL takes its GPU from the current context.
            let code = unsafe { (nccl.init_rank)(&mut comm, size, id, rank, &mut config) };
            // One that failed to start must be aborted all the same.
            *held = (!comm.is_null()).then_some(Handle(comm));
            nccl.check(code)?;
            // SAFETY: the communicator is live and locked.
            unsafe { connection.shared.settle(comm, "setting up", setup.timeout()) }
        })?;
        Ok(connection)
    }

    /// Runs `body` unless the connection has failed. Any failure of it ends the connection.
    fn abort_on_failure(&self, body: impl FnOnce() -> Result) -> Result {
        self.shared.check()?;
        body().inspect_err(|error| self.abort(error.clone()))
    }

    /// Queues the calls that `add` makes as one NCCL group.
    fn enqueue(&self, name: &'static str, stream: StreamHandle, add: impl FnOnce(&Batch) -> Result) -> Result {
        let Shared { gpu, nccl, .. } = *self.shared;
        self.abort_on_failure(|| {
            ensure!(
                stream.raw().addr() != PER_THREAD_STREAM,
                "NCCL launches from a thread of its own, so it cannot use cudaStreamPerThread; pass another stream"
            );
            let _current = gpu.enter()?;
            // SAFETY: `watch` gives a communicator that is live and locked.
            let launch = |comm| unsafe {
                Batch::run(nccl, comm, stream, add)?;
                // NCCL launches from another thread, and later work must come after it on the stream.
                self.shared.settle(comm, name, self.shared.timeout.get())
            };
            self.shared.watch(name, stream, launch)
        })
    }
}

impl Connection for Communicator {
    fn collective(&self, call: Collective, stream: StreamHandle) -> Result {
        self.shared.check()?;
        check_supported(call)?;
        self.enqueue(call.kind().name(), stream, |batch| batch.collective(call))
    }

    fn send_receive(&self, messages: &[&Message], stream: StreamHandle) -> Result {
        self.enqueue("send_receive", stream, |batch| messages.iter().try_for_each(|message| batch.message(message)))
    }

    fn abort(&self, reason: Error) {
        self.shared.failure.get_or_init(|| reason);
        self.watchdog.wake();
    }

    /// Asks NCCL itself. A send can leave its stream and fail later, and the watchdog may not have looked since.
    fn check(&self) -> Result {
        self.shared.poll().inspect_err(|_| self.watchdog.wake())
    }

    fn set_timeout(&self, timeout: Duration) -> Result {
        self.shared.timeout.set(timeout);
        Ok(())
    }
}
