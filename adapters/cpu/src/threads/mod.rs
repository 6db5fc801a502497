//! Parallel loops, on a framework's threads or on the adapter's own.

mod pool;
mod shares;

pub use pool::watch_for_fork;

use opdock_sdk::abi::*;
use opdock_sdk::{Call, Error, Result, catch_panic, log};
use shares::Shares;
use std::ffi::c_void;
use std::sync::{LazyLock, OnceLock};

const MAX_THREADS: usize = 1024;

/// What one call may run its loops on.
#[derive(Clone, Copy)]
pub struct Threads<'a> {
    context: &'a opdock_context,
    count: usize,
    last_first: bool,
}

impl<'a> Threads<'a> {
    pub fn of(call: &'a Call) -> Self {
        let context = call.context();
        let count = match context.threads {
            _ if context.parallel_for.is_none() && pool::is_forked_child() => 1,
            ..=0 => *DEFAULT_COUNT,
            asked => asked as usize,
        };
        Self { context, count: count.min(MAX_THREADS), last_first: false }
    }

    /// How many tasks are worth making to keep every thread busy.
    pub fn count(self) -> usize {
        self.count
    }

    /// No more than `limit` threads, for work too small to repay waking them all.
    pub fn at_most(self, limit: usize) -> Self {
        Self { count: self.count.min(limit.max(1)), ..self }
    }

    /// Each thread goes through its tasks backwards, to start with what the loop before left in its cache.
    pub fn last_first(self) -> Self {
        Self { last_first: true, ..self }
    }

    /// Runs `task` once for each index below `tasks`, in any order. Tasks must not wait for each other: they may all
    /// run on the calling thread. Unless a thread falls behind, it gets the same adjacent tasks in every such loop.
    pub fn parallel_for(self, tasks: usize, task: &(dyn Fn(usize) + Sync)) -> Result {
        if tasks <= 1 || self.count == 1 {
            (0..tasks).for_each(|step| task(if self.last_first { tasks - 1 - step } else { step }));
            return Ok(());
        }
        let shares = Shares::new(tasks, self.count, self.last_first);
        let threads = shares.count();
        let guarded = Guarded { shares, task, panic: OnceLock::new() };
        if let Some(parallel_for) = self.context.parallel_for {
            let data = std::ptr::from_ref(&guarded).cast_mut().cast();
            // SAFETY: the framework returns only when every task is done, so `guarded` outlives them.
            let status = unsafe { parallel_for(self.context.user, threads as i64, Some(run_guarded), data) };
            if status != OPDOCK_OK {
                // Some tasks may have written, so this must not read as the kernel declining.
                let reported = if status == OPDOCK_UNSUPPORTED { OPDOCK_INTERNAL } else { status };
                return Err(Error::new(reported, format!("the context's parallel_for failed with status {status}")));
            }
        } else {
            pool::run(threads, &|share| guarded.run(share));
        }
        guarded.panic.into_inner().map_or(Ok(()), Err)
    }
}

/// A loop that never unwinds.
struct Guarded<'a> {
    shares: Shares,
    task: &'a (dyn Fn(usize) + Sync),
    panic: OnceLock<Error>,
}

impl Guarded<'_> {
    fn run(&self, share: usize) {
        self.shares.work(share, &|index| {
            let outcome = catch_panic(|| {
                (self.task)(index);
                Ok(())
            });
            if let Err(error) = outcome {
                self.panic.get_or_init(|| error);
            }
        });
    }
}

unsafe extern "C" fn run_guarded(data: *mut c_void, index: i64) {
    // SAFETY: `parallel_for` passes this callback with a live `Guarded`.
    unsafe { &*data.cast::<Guarded>() }.run(index as usize);
}

/// `OMP_NUM_THREADS`, but no more than the affinity mask and the cgroup's quota allow.
static DEFAULT_COUNT: LazyLock<usize> = LazyLock::new(|| {
    let processors = std::thread::available_parallelism().map_or(1, usize::from);
    let setting = std::env::var("OMP_NUM_THREADS").unwrap_or_default();
    // A list gives one number for each level of nesting.
    match setting.split(',').next().unwrap_or_default().trim().parse() {
        Ok(count @ 1..) => processors.min(count),
        _ if setting.is_empty() => processors,
        _ => {
            log(OPDOCK_LOG_WARNING, &format!("ignoring OMP_NUM_THREADS: expected a positive number, got {setting:?}"));
            processors
        }
    }
});
