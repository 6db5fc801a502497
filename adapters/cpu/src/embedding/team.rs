//! The threads that share one piece of work.

use crate::threads::Threads;
use opdock_sdk::{Call, Result};
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// Fewer look-ups than this do not repay waking another thread.
pub const LOOKUPS_PER_THREAD: usize = 2048;

#[derive(Clone, Copy)]
pub struct Team<'a>(Option<Threads<'a>>);

impl<'a> Team<'a> {
    /// Only the present thread, which may be another team's.
    pub const ALONE: Self = Self(None);

    /// As many of the call's threads as `lookups` repay.
    pub fn of(call: &'a Call, lookups: usize) -> Self {
        Self(Some(Threads::of(call).at_most(lookups / LOOKUPS_PER_THREAD)))
    }

    pub fn size(self) -> usize {
        self.0.map_or(1, Threads::count)
    }

    /// Calls `run(worker, task)` for each task. Tasks that run at one time have different workers, whose numbers are
    /// below both the team's size and `tasks`.
    pub fn run(self, tasks: usize, run: &(dyn Fn(usize, usize) + Sync)) -> Result {
        let next = AtomicUsize::new(0);
        let work = |worker| {
            let taken = std::iter::repeat_with(|| next.fetch_add(1, Relaxed));
            taken.take_while(|&task| task < tasks).for_each(|task| run(worker, task));
        };
        let Some(threads) = self.0 else {
            work(0);
            return Ok(());
        };
        threads.parallel_for(threads.count().min(tasks), &work)
    }
}

/// The `index`th of `parts` nearly equal ranges that cover `0..len`.
pub fn share(len: usize, parts: usize, index: usize) -> Range<usize> {
    len * index / parts..len * (index + 1) / parts
}
