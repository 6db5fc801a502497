//! The adapter's own worker threads. They spin briefly after a loop, since another usually follows, and then sleep.
//!
//! The caller takes tasks too, and never waits for a worker that has not started one. So a worker that is slow to wake
//! costs nothing, which matters when ranks outnumber cores.

use opdock_sdk::fork::Generation;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicPtr, AtomicUsize};
use std::sync::{Mutex, OnceLock};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

const SPIN: Duration = Duration::from_micros(100);

struct Job<'a> {
    work: &'a (dyn Fn(usize) + Sync),
    /// Workers with a lower number may take part.
    helpers: usize,
}

/// Locked by the caller whose job is running.
static WORKERS: Mutex<Vec<Thread>> = Mutex::new(Vec::new());
static JOB: AtomicPtr<Job<'static>> = AtomicPtr::new(null_mut());
static JOBS_POSTED: AtomicUsize = AtomicUsize::new(0);
/// Workers that may be looking at `JOB`.
static VISITORS: AtomicUsize = AtomicUsize::new(0);
static PROCESS: OnceLock<Generation> = OnceLock::new();

/// A forked child inherits the pool's state but none of its threads, so it must keep away from it.
pub fn watch_for_fork() {
    PROCESS.get_or_init(Generation::current);
}

pub fn is_forked_child() -> bool {
    PROCESS.get().is_some_and(|process| !process.is_current())
}

/// Calls `work(0)`, while each worker that arrives in time calls `work` with a number of its own below `threads`.
///
/// `work` must not unwind, and may be called again with the same number. A caller that finds the pool busy works alone.
pub fn run(threads: usize, work: &(dyn Fn(usize) + Sync)) {
    let job = Job { work, helpers: threads.saturating_sub(1) };
    let Ok(mut workers) = WORKERS.try_lock() else { return work(0) };
    for number in workers.len()..job.helpers {
        // Fewer threads give the same result.
        let Ok(worker) = thread::Builder::new().name("opdock-worker".into()).spawn(move || serve(number)) else {
            break;
        };
        workers.push(worker.thread().clone());
    }
    JOB.store(std::ptr::from_ref(&job).cast_mut().cast(), SeqCst);
    JOBS_POSTED.fetch_add(1, SeqCst);
    workers.iter().take(job.helpers).for_each(Thread::unpark);
    work(0);
    JOB.store(null_mut(), SeqCst);
    let all_left = || VISITORS.load(SeqCst) == 0;
    if !spin_until(Instant::now() + 10 * SPIN, all_left) {
        while !all_left() {
            thread::sleep(SPIN / 2);
        }
    }
}

fn serve(number: usize) {
    let mut spin_deadline = Instant::now();
    loop {
        let seen = JOBS_POSTED.load(SeqCst);
        VISITORS.fetch_add(1, SeqCst);
        // SAFETY: a caller withdraws its job, and then waits until there is no visitor, before dropping it.
        if let Some(job) = unsafe { JOB.load(SeqCst).as_ref() }.filter(|job| number < job.helpers) {
            (job.work)(number + 1);
            spin_deadline = Instant::now() + SPIN;
        }
        VISITORS.fetch_sub(1, SeqCst);
        if !spin_until(spin_deadline, || JOBS_POSTED.load(SeqCst) != seen) {
            thread::park();
        }
    }
}

/// Whether `condition` came true in time. Yields now and then, in case the thread it waits for needs this core.
fn spin_until(deadline: Instant, condition: impl Fn() -> bool) -> bool {
    while Instant::now() < deadline {
        for _ in 0..64 {
            if condition() {
                return true;
            }
            std::hint::spin_loop();
        }
        thread::yield_now();
    }
    false
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::threads::shares::Shares;
    use std::sync::atomic::Ordering::Relaxed;

    #[test]
    fn concurrent_callers_each_run_every_task_once() {
        thread::scope(|scope| {
            for threads in 2..6 {
                scope.spawn(move || {
                    for tasks in (0..2000).map(|round| round % 23) {
                        let runs: Vec<AtomicUsize> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
                        let shares = Shares::new(tasks, threads, false);
                        run(shares.count(), &|own| shares.work(own, &|index| _ = runs[index].fetch_add(1, Relaxed)));
                        assert!(runs.iter().all(|count| count.load(Relaxed) == 1));
                    }
                });
            }
        });
    }
}
