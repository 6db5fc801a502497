//! Waiting for other ranks: spin or yield briefly, then sleep, and wake now and then to see whether it is in vain.

use super::link::Link;
use super::segment::Bell;
use opdock_sdk::abi::OPDOCK_TIMEOUT;
use opdock_sdk::{Error, Result};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;
use std::time::{Duration, Instant};

/// Longer than a sleeper takes to wake, or two ranks would go on sleeping in turn.
const STAY_AWAKE: Duration = Duration::from_micros(200);
/// Polls in a glance, and between looks at the clock.
const SPINS: usize = 64;
/// A yield this long gave the processor to a long computation. A sleeper would have got it back when woken.
const SLOW_YIELD: Duration = Duration::from_millis(1);
/// Yielding stops for this many times what a slow yield took.
const YIELD_PENALTY: u32 = 8;
/// How often a sleeper looks for dead ranks and at its timeout.
const WATCH_INTERVAL: Duration = Duration::from_millis(50);

/// How many ranks it looks at each time, besides one that is late. Each costs a system call, and all ranks may be
/// asleep. Each starts after itself, so that between them they see everything at once.
const WATCHED_AT_ONCE: usize = 8;

/// What a sleeper can be woken for, as a futex bit set.
#[derive(Clone, Copy)]
pub struct Events(u32);

impl Events {
    pub const ALL: Self = Self(u32::MAX);
    /// All ranks have published a step.
    pub const STEP: Self = Self(1 << 31);

    /// A cell of this rank's inbox was filled or emptied. Ranks that share a bit only wake in vain.
    pub fn inbox(rank: usize) -> Self {
        Self(1 << (rank % 31))
    }

    pub fn or(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl Bell {
    /// Wakes the ranks that sleep for `events`. With none, it writes nothing and makes no system call.
    #[inline]
    pub fn ring(&self, events: Events) {
        // Pairs with the fence in `listen`: either we see the sleeper, or it sees what we wrote.
        fence(SeqCst);
        if self.wanted.load(Relaxed) & events.0 != 0 {
            self.wanted.fetch_and(!events.0, SeqCst);
            self.rings.fetch_add(1, SeqCst);
            self.futex(libc::FUTEX_WAKE_BITSET, i32::MAX as u32, std::ptr::null(), events);
        }
    }

    /// Asks to be woken for `events`. The caller then looks once more at what it waits for, and may `sleep`.
    fn listen(&self, events: Events) -> u32 {
        let rings = self.rings.load(SeqCst);
        self.wanted.fetch_or(events.0, SeqCst);
        fence(SeqCst);
        rings
    }

    /// Sleeps for at most `limit`, unless the bell has rung since `listen` gave `rings`.
    fn sleep(&self, events: Events, rings: u32, limit: Duration) {
        let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: `now` is writable.
        unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut now) };
        let end = Duration::new(now.tv_sec as u64, now.tv_nsec as u32) + limit;
        let end = libc::timespec { tv_sec: end.as_secs() as _, tv_nsec: end.subsec_nanos() as _ };
        self.futex(libc::FUTEX_WAIT_BITSET, rings, &end, events);
    }

    /// The result is of no use: after any, the caller looks again at what it waits for.
    #[cold]
    fn futex(&self, operation: i32, value: u32, end: *const libc::timespec, events: Events) {
        // SAFETY: the word is mapped, and `end` is null or valid.
        unsafe { libc::syscall(libc::SYS_futex, self.rings.as_ptr(), operation, value, end, 0usize, events.0) };
    }
}

/// Something that a call waits for.
pub trait Goal {
    /// Does what can be done now, and tells whether the wait is over.
    fn poll(&mut self) -> Result<bool>;

    /// The events after which `poll` may give another answer.
    fn events(&self) -> Events;

    /// The ranks that hold it up.
    fn late_ranks(&self) -> Vec<usize>;

    /// Why the wait cannot end because of `peer`, unless the next `poll` ends it.
    fn obstacle(&self, peer: usize) -> Option<Error>;

    /// The call, for an error message.
    fn describe(&self) -> String;
}

pub struct Waiter {
    timeout: Duration,
    /// As last stored in this rank's `Status`.
    processor: i32,
    /// Whether another rank shared the processor at the last look.
    crowded: bool,
    yield_again_at: Instant,
}

impl Waiter {
    pub fn new(timeout: Duration) -> Self {
        Self { timeout, processor: 0, crowded: false, yield_again_at: Instant::now() }
    }

    /// Spins for a moment, which is enough when the ranks keep pace. Tells whether it is `over`.
    #[inline(always)]
    pub fn glance(&mut self, link: &Link, mut over: impl FnMut() -> bool) -> bool {
        self.show_processor(link);
        for _ in 0..if self.crowded { 0 } else { SPINS } {
            if over() {
                return true;
            }
            std::hint::spin_loop();
        }
        false
    }

    #[inline]
    fn show_processor(&mut self, link: &Link) {
        // SAFETY: it takes no argument.
        let processor = unsafe { libc::sched_getcpu() } + 1;
        if processor != self.processor {
            self.processor = processor;
            link.block(link.rank).status.0.processor.store(processor, Relaxed);
        }
    }

    /// Polls `goal` until it is reached. Any error has ended the group.
    pub fn wait(&mut self, link: &Link, goal: &mut dyn Goal) -> Result {
        self.show_processor(link);
        self.crowded = link.peers().any(|peer| link.block(peer).status.0.processor.load(Relaxed) == self.processor);
        if goal.poll()? || if self.crowded { self.yield_briefly(goal)? } else { spin_briefly(goal)? } {
            return Ok(());
        }
        let result = self.sleep(link, goal);
        self.show_processor(link);
        result
    }

    /// Spinning would keep the processor from a rank that we wait for.
    fn yield_briefly(&mut self, goal: &mut dyn Goal) -> Result<bool> {
        let start = Instant::now();
        let mut before = start;
        while before >= self.yield_again_at && before - start < STAY_AWAKE {
            std::thread::yield_now();
            let now = Instant::now();
            if now - before > SLOW_YIELD {
                self.yield_again_at = now + (now - before).min(WATCH_INTERVAL) * YIELD_PENALTY;
            }
            if goal.poll()? {
                return Ok(true);
            }
            before = now;
        }
        Ok(false)
    }

    fn sleep(&self, link: &Link, goal: &mut dyn Goal) -> Result {
        let waits_for = &link.block(link.rank).status.0.waits_for;
        let interval = WATCH_INTERVAL.min(self.timeout);
        let mut in_turn = (1..link.size).map(|distance| (link.rank + distance) % link.size).cycle();
        let (mut watched_at, mut waited) = (Instant::now(), Duration::ZERO);
        loop {
            let rings = link.bell().listen(goal.events());
            let mut trouble = link.check().err();
            let elapsed = watched_at.elapsed();
            if elapsed >= interval && trouble.is_none() {
                // Time in which this rank was itself stopped does not count against the others.
                waited += elapsed.min(2 * WATCH_INTERVAL);
                watched_at += elapsed;
                let late = goal.late_ranks();
                waits_for.store(late.first().map_or(0, |&rank| rank as u32 + 1), Relaxed);
                let others = in_turn.by_ref().take(WATCHED_AT_ONCE.min(link.size - 1));
                trouble = late.iter().copied().take(1).chain(others).find_map(|peer| goal.obstacle(peer));
                if trouble.is_none() && waited >= self.timeout {
                    trouble = Some(self.timed_out(link, goal, &late));
                }
            }
            // Polled after the search for trouble, since a rank may do its part and only then fail or leave.
            if goal.poll()? {
                break;
            }
            if let Some(trouble) = trouble {
                return Err(link.fail(trouble));
            }
            link.bell().sleep(goal.events(), rings, interval.saturating_sub(watched_at.elapsed()));
            if goal.poll()? {
                break;
            }
        }
        if !waited.is_zero() {
            waits_for.store(0, Relaxed);
        }
        Ok(())
    }

    fn timed_out(&self, link: &Link, goal: &dyn Goal, late: &[usize]) -> Error {
        const NAMED: usize = 8;
        let mut names: Vec<_> = late.iter().take(NAMED).map(|&rank| name_with_cause(link, rank)).collect();
        if late.len() > NAMED {
            names.push(format!("{} more", late.len() - NAMED));
        }
        let (name, seconds) = (link.name(link.rank), self.timeout.as_secs_f64());
        let (names, call) = (names.join(" and "), goal.describe());
        Error::new(OPDOCK_TIMEOUT, format!("timed out after {seconds} s waiting for {names}; rank {name} is in {call}"))
    }
}

/// Names a late rank and, if it is only waiting too, the rank at the end of that chain.
fn name_with_cause(link: &Link, late: usize) -> String {
    let next = |&rank: &usize| (link.block(rank).status.0.waits_for.load(Relaxed) as usize).checked_sub(1);
    let chain = std::iter::successors(next(&late), |rank| next(rank).filter(|_| *rank != link.rank));
    match chain.take(link.size).last() {
        Some(cause) if cause != late => format!("rank {} (which waits for rank {})", link.name(late), link.name(cause)),
        _ => format!("rank {}", link.name(late)),
    }
}

fn spin_briefly(goal: &mut dyn Goal) -> Result<bool> {
    let start = Instant::now();
    while start.elapsed() < STAY_AWAKE {
        for _ in 0..SPINS {
            if goal.poll()? {
                return Ok(true);
            }
            std::hint::spin_loop();
        }
    }
    Ok(false)
}
