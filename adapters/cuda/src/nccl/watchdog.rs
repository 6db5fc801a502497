//! A thread for each communicator, which times its calls and ends it.
//!
//! An NCCL kernel spins for as long as a peer is missing. Aborting the communicator makes it return with its output
//! unfinished, so the failure is first posted for whoever waits on the GPU next.

use super::library::{Code, Comm, IN_PROGRESS, Nccl, SUCCESS};
use crate::driver::{CUevent, CUevent_flags, CUstream, Handle, RelaxedCapture, cu, cuEventDestroy_v2, is_complete};
use crate::gpu::Gpu;
use crate::lock;
use opdock_sdk::abi::*;
use opdock_sdk::{Error, Result, catch_panic, log};
use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, mpsc};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

const PERIOD: Duration = Duration::from_millis(50);
/// A launch takes tens of microseconds. Only one that has to connect to a peer takes longer than this.
const SPIN: Duration = Duration::from_millis(1);
/// How long disconnecting waits. NCCL itself would wait for every peer, and for every graph that holds its calls.
const GRACE: Duration = Duration::from_secs(5);

struct Event(Handle<CUevent>);

impl Event {
    fn new() -> Result<Self> {
        let mut event = std::ptr::null_mut();
        // SAFETY: the output is writable.
        unsafe { cu!(cuEventCreate(&mut event, CUevent_flags::CU_EVENT_DISABLE_TIMING as u32)) }?;
        Ok(Self(Handle(event)))
    }

    fn record(&self, stream: CUstream) -> Result {
        // SAFETY: the event is live, and the stream is its device's.
        unsafe { cu!(cuEventRecord(self.0.0, stream)) }
    }

    fn has_passed(&self) -> Result<bool> {
        // SAFETY: the event is live.
        unsafe { is_complete(self.0.0) }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: this is the event's last use, and it may still be pending.
        unsafe { cuEventDestroy_v2(self.0.0) };
    }
}

struct Queued {
    name: &'static str,
    start: Event,
    end: Event,
    /// When it was first seen to be running. The time behind the stream's earlier work is no peer's fault.
    running_since: Option<Instant>,
}

#[derive(Default)]
struct Calls {
    /// NCCL runs a communicator's calls in order, whatever their streams.
    queued: VecDeque<Queued>,
    spare_events: Vec<Event>,
    /// A graph holds a call, and may be running it at any time.
    captured: bool,
}

pub struct Shared {
    pub gpu: &'static Gpu,
    pub nccl: &'static Nccl,
    pub timeout: Duration,
    /// NCCL lets one thread at a time use a communicator. Once it is `None` again, `failure` is set.
    pub comm: Mutex<Option<Handle<Comm>>>,
    pub failure: OnceLock<Error>,
    calls: Mutex<Calls>,
    closing: AtomicBool,
}

impl Shared {
    pub fn new(gpu: &'static Gpu, nccl: &'static Nccl, timeout: Duration) -> Self {
        let (comm, failure, calls, closing) = Default::default();
        Self { gpu, nccl, timeout, comm, failure, calls, closing }
    }

    pub fn check(&self) -> Result {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// Times the work that `launch` queues on `stream`.
    pub fn watch(&self, name: &'static str, stream: CUstream, launch: impl FnOnce() -> Result) -> Result {
        let event = || lock(&self.calls).spare_events.pop().map_or_else(Event::new, Ok);
        let (start, end) = (event()?, event()?);
        start.record(stream)?;
        launch()?;
        end.record(stream)?;
        lock(&self.calls).queued.push_back(Queued { name, start, end, running_since: None });
        Ok(())
    }

    /// An event inside a graph cannot be queried, so a captured call is not timed.
    pub fn capture(&self, launch: impl FnOnce() -> Result) -> Result {
        lock(&self.calls).captured = true;
        launch()
    }

    /// Waits until NCCL has finished the host's part of the last call.
    ///
    /// # Safety
    /// `comm` is live and locked.
    pub unsafe fn settle(&self, comm: Comm, name: &str, timeout: Duration) -> Result {
        let start = Instant::now();
        // SAFETY: the caller's promise.
        while unsafe { self.state(comm) }? == IN_PROGRESS {
            self.check()?;
            match start.elapsed() {
                waited if waited > timeout => return Err(timed_out(name, timeout)),
                waited if waited > SPIN => thread::sleep(SPIN),
                _ => thread::yield_now(),
            }
        }
        Ok(())
    }

    /// # Safety
    /// `comm` is live and locked.
    unsafe fn state(&self, comm: Comm) -> Result<Code> {
        let mut state = SUCCESS;
        // SAFETY: the caller's promise.
        self.nccl.check(unsafe { (self.nccl.async_error)(comm, &mut state) })?;
        self.nccl.check(state).map(|()| state)
    }

    /// Forgets the calls that are complete, and says whether that is all of them.
    fn retire(&self) -> Result<bool> {
        let calls = &mut *lock(&self.calls);
        while let Some(oldest) = calls.queued.front_mut() {
            if !oldest.end.has_passed()? {
                let running = oldest.start.has_passed()?;
                let late = running && oldest.running_since.get_or_insert_with(Instant::now).elapsed() > self.timeout;
                return if late { Err(timed_out(oldest.name, self.timeout)) } else { Ok(false) };
            }
            calls.spare_events.extend(calls.queued.pop_front().into_iter().flat_map(|call| [call.start, call.end]));
        }
        Ok(true)
    }

    /// Returns once the connection has failed, or has been closed and has finished its work.
    fn watch_until_closed(&self) -> Result {
        loop {
            self.check()?;
            // Whoever holds the lock is checking this too.
            if let Some(Handle(comm)) = self.comm.try_lock().as_deref().unwrap_or(&None) {
                // SAFETY: the communicator is live and locked.
                unsafe { self.state(*comm) }?;
            }
            let closing = self.closing.load(Ordering::Acquire);
            if self.retire()? && closing {
                return Ok(());
            }
            thread::park_timeout(if closing { SPIN } else { PERIOD });
        }
    }

    fn run(&self) {
        // Relaxed, or its queries would break a capture on any other thread.
        let guards = self.gpu.enter().and_then(|current| Ok((current, RelaxedCapture::enter()?)));
        let outcome = guards.as_ref().map_err(Error::clone).and_then(|_| catch_panic(|| self.watch_until_closed()));
        let failure = outcome.err().map(|error| self.failure.get_or_init(|| error));
        let Some(Handle(comm)) = lock(&self.comm).take() else { return };
        if let Some(failure) = failure
            && (!self.retire().unwrap_or(false) || lock(&self.calls).captured)
        {
            // A framework that waits with the driver itself never sees what is posted.
            log(OPDOCK_LOG_ERROR, &format!("abandoning queued NCCL calls: {failure}"));
            self.gpu.faults.post(failure.clone());
        }
        let nccl = self.nccl;
        // SAFETY: this thread has taken the communicator, and ends it once.
        unsafe {
            // A kernel may complete while its last bytes are still on their way, which finalizing waits for.
            let finalize =
                || nccl.check((nccl.finalize)(comm)).and_then(|()| self.settle(comm, "closing", self.timeout));
            if failure.is_none() && finalize().is_ok() {
                (nccl.destroy)(comm)
            } else {
                (nccl.abort)(comm)
            };
        }
    }
}

fn timed_out(name: &str, timeout: Duration) -> Error {
    let seconds = timeout.as_secs_f64();
    let cause = "another rank has died, is late, or made a different call";
    Error::new(OPDOCK_TIMEOUT, format!("{name} on NCCL did not finish within {seconds} s: {cause}"))
}

/// Dropping it closes the connection. Calls already queued still complete, or time out.
pub struct Watchdog {
    shared: Arc<Shared>,
    thread: Thread,
    ended: Mutex<mpsc::Receiver<()>>,
}

impl Watchdog {
    pub fn start(shared: Arc<Shared>) -> Result<Self> {
        let ((ending, ended), watched) = (mpsc::channel(), shared.clone());
        let thread = thread::Builder::new().name("opdock-nccl".into()).spawn(move || {
            watched.run();
            drop((watched, ending));
        });
        let thread = thread.map_err(|cause| Error::system("starting NCCL's watchdog", cause))?.thread().clone();
        Ok(Self { shared, thread, ended: Mutex::new(ended) })
    }

    pub fn wake(&self) {
        self.thread.unpark();
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        self.shared.closing.store(true, Ordering::Release);
        self.wake();
        if lock(&self.ended).recv_timeout(GRACE) == Err(mpsc::RecvTimeoutError::Timeout) {
            log(OPDOCK_LOG_INFO, "NCCL is still in use by queued work or a graph, and closes in the background");
        }
    }
}
