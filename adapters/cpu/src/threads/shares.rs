//! Hands out the tasks of a loop so that a thread gets the same ones in every loop, and finds their data in its cache.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// How many tasks of a share are taken. Processors fetch cache lines in pairs, so it has two to itself.
#[derive(Default)]
#[repr(align(128))]
struct Taken(AtomicUsize);

/// A loop's tasks, cut into one range of adjacent tasks for each thread.
pub struct Shares {
    tasks: usize,
    last_first: bool,
    taken: Vec<Taken>,
}

impl Shares {
    pub fn new(tasks: usize, threads: usize, last_first: bool) -> Self {
        Self { tasks, last_first, taken: (0..threads.min(tasks)).map(|_| Taken::default()).collect() }
    }

    pub fn count(&self) -> usize {
        self.taken.len()
    }

    /// Runs the share `own`, and then what is left of the others. So one thread alone finishes the loop.
    pub fn work(&self, own: usize, task: &dyn Fn(usize)) {
        for share in (own..self.count()).chain(0..own) {
            let [start, end] = [share, share + 1].map(|share| self.tasks * share / self.count());
            let Taken(taken) = &self.taken[share];
            // Looking first leaves the line of a finished share where it is.
            while taken.load(Relaxed) < end - start {
                let step = taken.fetch_add(1, Relaxed);
                if step < end - start {
                    task(if self.last_first { end - 1 - step } else { start + step });
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::cell::RefCell;

    fn order(shares: &Shares, own: usize) -> Vec<usize> {
        let order = RefCell::new(Vec::new());
        shares.work(own, &|task| order.borrow_mut().push(task));
        order.into_inner()
    }

    #[test]
    fn a_thread_starts_with_its_own_share_and_no_task_runs_twice() {
        let shares = Shares::new(7, 3, false);
        assert_eq!(order(&shares, 1), [2, 3, 4, 5, 6, 0, 1]);
        assert_eq!(order(&shares, 0), []);
        assert_eq!(order(&Shares::new(7, 3, true), 1), [3, 2, 6, 5, 4, 1, 0]);
    }
}
