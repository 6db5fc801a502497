//! Waiting for other ranks: spin or yield briefly, then sleep, and wake now and then to see whether it is in vain.

use super::event_count::Events;
use super::member::Member;
use opdock_sdk::abi::OPDOCK_TIMEOUT;
use opdock_sdk::{Error, Poll, Result, Timeout};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// Longer than a sleeper takes to wake, or two ranks would go on sleeping in turn.
const STAY_AWAKE: Duration = Duration::from_micros(200);
/// Polls in `Waiter::spin`, and between looks at the clock.
const SPINS: usize = 64;
/// A yield this long gave the processor to a long computation. A sleeper would have got it back when woken.
const SLOW_YIELD: Duration = Duration::from_millis(1);
/// Yielding stops for this many times what a slow yield took.
const YIELD_PENALTY: u32 = 8;
/// How often a sleeper looks for dead ranks and at its timeout, and runs the framework's callback.
const WATCH_INTERVAL: Duration = Duration::from_millis(50);
/// How many ranks a sleeper looks at each time, besides one that is late. Each look is a system call. Every sleeper
/// starts with the rank after itself, so that together they cover the group.
const WATCHED_AT_ONCE: usize = 8;

/// Something that a call waits for.
pub trait Condition {
    /// Does what can be done now, and tells whether the wait is over.
    fn poll(&mut self) -> Result<bool>;

    /// The events after which `poll` may give another answer.
    fn events(&self) -> Events;

    /// The ranks that hold it up.
    fn late_ranks(&self) -> Vec<usize>;

    /// Why the wait cannot end because of `peer`, unless the next `poll` ends it.
    fn blocked_by(&self, peer: usize) -> Option<Error>;

    /// The call, for an error message.
    fn describe(&self) -> String;
}

pub struct Waiter {
    timeout: Arc<Timeout>,
    framework_poll: Option<Poll>,
    /// As last stored in this rank's `Status`.
    processor: i32,
    /// Whether another rank shared the processor at the last look.
    shares_processor: bool,
    yield_again_at: Instant,
}

impl Waiter {
    pub fn new(timeout: Arc<Timeout>, framework_poll: Option<Poll>) -> Self {
        Self { timeout, framework_poll, processor: 0, shares_processor: false, yield_again_at: Instant::now() }
    }

    /// Spins for a moment, which is enough when the ranks keep pace. Tells whether the wait is over.
    #[inline(always)]
    pub fn spin(&mut self, member: &Member, mut is_over: impl FnMut() -> bool) -> bool {
        self.publish_processor(member);
        if self.shares_processor {
            return false;
        }
        for _ in 0..SPINS {
            if is_over() {
                return true;
            }
            std::hint::spin_loop();
        }
        false
    }

    #[inline]
    fn publish_processor(&mut self, member: &Member) {
        // SAFETY: it takes no argument. Unlike rustix's, it can report a failure.
        let processor = unsafe { libc::sched_getcpu() } + 1;
        if processor != self.processor {
            self.processor = processor;
            member.block(member.rank).status.0.processor.store(processor, Relaxed);
        }
    }

    /// Polls `condition` until it holds. Any error has ended the group.
    pub fn wait(&mut self, member: &Member, condition: &mut dyn Condition) -> Result {
        self.publish_processor(member);
        self.shares_processor =
            member.peers().any(|peer| member.block(peer).status.0.processor.load(Relaxed) == self.processor);
        if condition.poll()? {
            return Ok(());
        }
        let is_over = if self.shares_processor { self.yield_briefly(condition)? } else { spin_briefly(condition)? };
        if is_over {
            return Ok(());
        }
        let result = self.sleep(member, condition);
        self.publish_processor(member);
        result
    }

    /// Spinning would keep the processor from a rank that we wait for.
    fn yield_briefly(&mut self, condition: &mut dyn Condition) -> Result<bool> {
        let start = Instant::now();
        let mut before = start;
        while before >= self.yield_again_at && before - start < STAY_AWAKE {
            std::thread::yield_now();
            let now = Instant::now();
            if now - before > SLOW_YIELD {
                self.yield_again_at = now + (now - before).min(WATCH_INTERVAL) * YIELD_PENALTY;
            }
            if condition.poll()? {
                return Ok(true);
            }
            before = now;
        }
        Ok(false)
    }

    fn sleep(&self, member: &Member, condition: &mut dyn Condition) -> Result {
        let interval = WATCH_INTERVAL.min(self.timeout.get());
        let mut peers_in_turn = (1..member.size).map(|distance| (member.rank + distance) % member.size).cycle();
        let mut watched_at = Instant::now();
        let mut waited = Duration::ZERO;
        loop {
            let epoch = member.wakeups().prepare_wait(condition.events());
            let mut failure = member.check().err();
            let elapsed = watched_at.elapsed();
            if elapsed >= interval && failure.is_none() {
                // Time in which this rank was itself stopped does not count against the others.
                waited += elapsed.min(2 * WATCH_INTERVAL);
                watched_at += elapsed;
                if let Some(poll) = &self.framework_poll {
                    poll.run().map_err(|reason| member.abort(reason))?;
                }
                let watched = peers_in_turn.by_ref().take(WATCHED_AT_ONCE.min(member.size - 1));
                failure = self.look_for_failure(member, condition, watched, waited);
            }
            // Polled after the search for a failure, since a rank may do its part and only then fail or leave.
            if condition.poll()? {
                break;
            }
            if let Some(failure) = failure {
                return Err(member.fail(failure));
            }
            member.wakeups().wait(condition.events(), epoch, interval.saturating_sub(watched_at.elapsed()));
            if condition.poll()? {
                break;
            }
        }
        if !waited.is_zero() {
            publish_awaited(member, None);
        }
        Ok(())
    }

    /// Why the wait is in vain: the first late rank or one of `watched` blocks it, or it has lasted too long.
    fn look_for_failure(
        &self,
        member: &Member,
        condition: &dyn Condition,
        watched: impl Iterator<Item = usize>,
        waited: Duration,
    ) -> Option<Error> {
        let late = condition.late_ranks();
        let first_late = late.first().copied();
        publish_awaited(member, first_late);
        let blocked = first_late.into_iter().chain(watched).find_map(|peer| condition.blocked_by(peer));
        if blocked.is_none() && waited >= self.timeout.get() {
            return Some(self.timed_out(member, condition, &late));
        }
        blocked
    }

    fn timed_out(&self, member: &Member, condition: &dyn Condition, late: &[usize]) -> Error {
        const NAMED: usize = 8;
        let mut names: Vec<_> = late.iter().take(NAMED).map(|&rank| name_with_cause(member, rank)).collect();
        if late.len() > NAMED {
            names.push(format!("{} more", late.len() - NAMED));
        }
        let names = names.join(" and ");
        let seconds = self.timeout.get().as_secs_f64();
        let name = member.name(member.rank);
        let call = condition.describe();
        Error::new(OPDOCK_TIMEOUT, format!("timed out after {seconds} s waiting for {names}; rank {name} is in {call}"))
    }
}

/// Shows the other ranks whom this one has long been waiting for.
fn publish_awaited(member: &Member, awaited: Option<usize>) {
    member.block(member.rank).status.0.waits_for.store(awaited.map_or(0, |rank| rank as u32 + 1), Relaxed);
}

/// Names a late rank and, if it is only waiting too, the rank at the end of that chain.
fn name_with_cause(member: &Member, late: usize) -> String {
    let next = |&rank: &usize| (member.block(rank).status.0.waits_for.load(Relaxed) as usize).checked_sub(1);
    let chain = std::iter::successors(next(&late), |rank| next(rank).filter(|_| *rank != member.rank));
    match chain.take(member.size).last() {
        Some(cause) if cause != late => {
            format!("rank {} (which waits for rank {})", member.name(late), member.name(cause))
        }
        _ => format!("rank {}", member.name(late)),
    }
}

fn spin_briefly(condition: &mut dyn Condition) -> Result<bool> {
    let start = Instant::now();
    while start.elapsed() < STAY_AWAKE {
        for _ in 0..SPINS {
            if condition.poll()? {
                return Ok(true);
            }
            std::hint::spin_loop();
        }
    }
    Ok(false)
}
