//! A thread for each communicator, which times its calls and ends it.
//!
//! An NCCL kernel spins for as long as a peer is missing. Aborting the communicator makes it return with its output
//! unfinished, so the failure is first posted for whoever waits on the GPU next.
//!
//! Behind such a kernel, any call to the driver may block. So until it aborts, the watchdog makes none, and the adapter
//! makes none while it holds a lock that the watchdog needs.

use super::library::{Code, Comm, IN_PROGRESS, Nccl, SUCCESS};
use crate::driver::{CUstreamCaptureStatus, Handle, RelaxedCapture, cu};
use crate::gpu::Gpu;
use crate::marks::Mark;
use crate::sync::lock;
use opdock_sdk::abi::*;
use opdock_sdk::{Error, Result, StreamHandle, Timeout, catch_panic, log};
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

/// What a call's mark holds once its stream has reached it, and once it is complete.
const RUNNING: u32 = 1;
const COMPLETE: u32 = 2;

struct Queued {
    name: &'static str,
    mark: &'static Mark,
    /// When it was first seen to be running. The time behind the stream's earlier work is no peer's fault.
    running_since: Option<Instant>,
}

#[derive(Default)]
struct Calls {
    /// NCCL runs a communicator's calls in order, whatever their streams.
    queued: VecDeque<Queued>,
    /// A graph holds a call, and may be running it at any time.
    captured: bool,
}

/// What a connection and its watchdog share.
pub struct Shared {
    pub gpu: &'static Gpu,
    pub nccl: &'static Nccl,
    pub timeout: Timeout,
    /// NCCL lets one thread at a time use a communicator. Once it is `None` again, `failure` is set.
    pub comm: Mutex<Option<Handle<Comm>>>,
    pub failure: OnceLock<Error>,
    /// Held around `poll`, so that one thread's look does not make another skip its own.
    polling: Mutex<()>,
    calls: Mutex<Calls>,
    closing: AtomicBool,
}

impl Shared {
    pub fn new(gpu: &'static Gpu, nccl: &'static Nccl, timeout: Duration) -> Self {
        Self {
            gpu,
            nccl,
            timeout: Timeout::new(timeout),
            comm: Mutex::new(None),
            failure: OnceLock::new(),
            polling: Mutex::new(()),
            calls: Mutex::default(),
            closing: AtomicBool::new(false),
        }
    }

    /// The failure that is known already, if any.
    pub fn check(&self) -> Result {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// As `check`, after asking NCCL whether anything has failed in the background.
    pub fn poll(&self) -> Result {
        self.check()?;
        let _polling = lock(&self.polling);
        // A call that holds the communicator is asking too.
        if let Ok(held) = self.comm.try_lock()
            && let Some(Handle(comm)) = *held
            // SAFETY: the communicator is live and locked.
            && let Err(error) = unsafe { self.state(comm) }
        {
            self.failure.get_or_init(|| error);
        }
        self.check()
    }

    /// Times the work that `launch` queues on `stream`. The GPU's context is current.
    pub fn watch(&self, name: &'static str, stream: StreamHandle, launch: impl FnOnce(Comm) -> Result) -> Result {
        let mut capture = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        // SAFETY: the output is writable, and the stream is live.
        unsafe { cu!(cuStreamIsCapturing(stream.raw().cast(), &mut capture)) }?;
        if capture != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE {
            // Nothing says when a graph is launched, so its calls are not timed.
            return self.with_comm(|comm| launch(comm).map(|()| lock(&self.calls).captured = true));
        }
        let mark = self.gpu.marks.take()?;
        mark.write(stream, RUNNING)?;
        // The lock is held until the watchdog knows of the call, so that an abort cannot drop it unnoticed.
        let call = Queued { name, mark, running_since: None };
        self.with_comm(|comm| launch(comm).map(|()| lock(&self.calls).queued.push_back(call)))?;
        mark.write(stream, COMPLETE)
    }

    fn with_comm(&self, body: impl FnOnce(Comm) -> Result) -> Result {
        let held = lock(&self.comm);
        match *held {
            Some(Handle(comm)) => body(comm),
            None => self.check(),
        }
    }

    /// Waits until NCCL has finished the host's part of the last call.
    ///
    /// # Safety
    /// `comm` is live and locked.
    pub unsafe fn settle(&self, comm: Comm, name: &str, timeout: Duration) -> Result {
        let start = Instant::now();
        // SAFETY: the communicator stays locked while this runs.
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
        // SAFETY: no other thread is using the communicator, and the output is writable.
        self.nccl.check(unsafe { (self.nccl.async_error)(comm, &mut state) })?;
        self.nccl.check(state).map(|()| state)
    }

    /// Forgets the calls that are complete, and says whether that is all of them.
    fn retire(&self) -> Result<bool> {
        let calls = &mut *lock(&self.calls);
        while let Some(oldest) = calls.queued.front_mut() {
            match oldest.mark.read() {
                COMPLETE => {}
                RUNNING if oldest.running_since.get_or_insert_with(Instant::now).elapsed() > self.timeout.get() => {
                    return Err(timed_out(oldest.name, self.timeout.get()));
                }
                _ => return Ok(false),
            }
            self.gpu.marks.give_back(oldest.mark);
            calls.queued.pop_front();
        }
        Ok(true)
    }

    /// Returns once the connection has failed, or has been closed and has finished its work.
    fn watch_until_closed(&self) -> Result {
        loop {
            self.poll()?;
            let closing = self.closing.load(Ordering::Acquire);
            if self.retire()? && closing {
                return Ok(());
            }
            thread::park_timeout(if closing { SPIN } else { PERIOD });
        }
    }

    /// The watchdog's thread: it watches, and then ends the communicator.
    fn run(&self) {
        // Relaxed, or ending the communicator would break a capture on any other thread.
        let guards = self.gpu.enter().and_then(|current| Ok((current, RelaxedCapture::enter()?)));
        let outcome = match &guards {
            Ok(_) => catch_panic(|| self.watch_until_closed()),
            Err(error) => Err(error.clone()),
        };
        let failure = outcome.err().map(|error| self.failure.get_or_init(|| error));
        let Some(Handle(comm)) = lock(&self.comm).take() else { return };
        if let Some(failure) = failure
            && (!self.retire().unwrap_or(false) || lock(&self.calls).captured)
        {
            // A framework that waits with the driver itself never sees what is posted.
            log(OPDOCK_LOG_ERROR, &format!("abandoning queued NCCL calls: {failure}"));
            self.gpu.faults.post(failure.clone());
        }
        // SAFETY: this thread has taken the communicator, and ends it once.
        unsafe {
            if failure.is_none() && self.finalize(comm).is_ok() {
                (self.nccl.destroy)(comm)
            } else {
                (self.nccl.abort)(comm)
            }
        };
    }

    /// Waits for the last bytes, which may still be on their way when their kernel has completed.
    ///
    /// # Safety
    /// `comm` is live, and this thread's alone.
    unsafe fn finalize(&self, comm: Comm) -> Result {
        // SAFETY: no other thread can use the communicator.
        unsafe {
            self.nccl.check((self.nccl.finalize)(comm))?;
            self.settle(comm, "closing", self.timeout.get())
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
        let (ending, ended) = mpsc::channel();
        let watched = shared.clone();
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
