//! One rank's membership of a group, and how the group ends. Any thread may use it.

use super::event_count::{EventCount, Events};
use super::liveness::Liveness;
use super::segment::{Block, Lanes, REPORT_BYTES, Segment};
use super::signature::Signature;
use opdock_sdk::abi::*;
use opdock_sdk::{Error, Result};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

pub struct Member {
    pub rank: usize,
    pub size: usize,
    pub lanes: Lanes,
    names: Vec<i64>,
    segment: Segment,
    liveness: Liveness,
    failure: OnceLock<Error>,
}

impl Member {
    /// `names` has the number by which the user knows each rank.
    pub fn new(rank: usize, names: &[i64], segment: Segment, liveness: Liveness, revision: u128) -> Self {
        let size = names.len();
        let names = names.to_vec();
        Self { rank, size, lanes: Lanes::new(size, revision), names, segment, liveness, failure: OnceLock::new() }
    }

    #[inline]
    pub fn blocks(&self) -> &[Block] {
        self.segment.blocks()
    }

    #[inline]
    pub fn block(&self, rank: usize) -> &Block {
        &self.segment.blocks()[rank]
    }

    #[inline]
    pub fn wakeups(&self) -> &EventCount {
        &self.segment.header().wakeups.0
    }

    pub fn peers(&self) -> impl Iterator<Item = usize> {
        (0..self.size).filter(|&peer| peer != self.rank)
    }

    /// The number by which the user knows `rank`.
    pub fn name(&self, rank: usize) -> i64 {
        self.names[rank]
    }

    /// A rank's call, for an error message.
    pub fn describe(&self, call: Signature) -> String {
        call.describe(&self.names)
    }

    /// The failure that any rank has reported.
    #[inline]
    pub fn check(&self) -> Result {
        if self.segment.header().failed.0.load(Relaxed) == 0 { Ok(()) } else { Err(self.first_failure()) }
    }

    #[cold]
    fn first_failure(&self) -> Error {
        self.failure.get_or_init(|| self.read_report()).clone()
    }

    /// As `check`, but also looks for a death that no call has run into yet. That does not end the group, since the
    /// ranks that are left may need nothing more from the dead one.
    pub fn check_peers(&self) -> Result {
        // A rank that destroys its group says so before it lets go of its lock.
        let dead = self.peers().find(|&peer| self.liveness.has_ended(peer) && !self.has_left(peer));
        self.check()?;
        dead.map_or(Ok(()), |peer| Err(self.departure(peer)))
    }

    pub fn is_gone(&self, rank: usize) -> bool {
        self.has_left(rank) || self.liveness.has_ended(rank)
    }

    pub fn has_left(&self, rank: usize) -> bool {
        self.block(rank).status.0.left.load(Acquire)
    }

    /// The error for a call that needs `rank`, which is gone.
    pub fn departure(&self, rank: usize) -> Error {
        let how = match self.has_left(rank) {
            true => "left: it destroyed its group while other ranks still needed it",
            false => "died: its process ended without destroying its group",
        };
        Error::new(OPDOCK_PEER_FAILED, format!("rank {} {how}", self.name(rank)))
    }

    /// Ends the group with `error`, which names the ranks at fault. Gives the failure that came first.
    #[cold]
    pub fn fail(&self, error: Error) -> Error {
        self.failure.get_or_init(|| if self.report(&error) { error } else { self.read_report() }).clone()
    }

    /// Ends the group for a `reason` of this rank's own. Gives this rank's first failure.
    #[cold]
    pub fn abort(&self, reason: Error) -> Error {
        let first = self.failure.get_or_init(|| {
            let name = self.name(self.rank);
            self.report(&match reason.status() {
                // The cause lies with other ranks, which the reason names.
                OPDOCK_TIMEOUT | OPDOCK_PEER_FAILED | OPDOCK_MISMATCH => {
                    reason.clone().context(format_args!("rank {name} reports"))
                }
                // The library names the rank in its own aborts, but a framework's poll does not.
                OPDOCK_ABORTED if reason.message().contains(&format!("rank {name} ")) => {
                    Error::new(OPDOCK_PEER_FAILED, reason.message())
                }
                _ => Error::new(OPDOCK_PEER_FAILED, format!("rank {name} failed: {reason}")),
            });
            reason
        });
        first.clone()
    }

    /// Shows `error` to the other ranks, unless one has reported before. Runs once, as `failure` is set.
    fn report(&self, error: &Error) -> bool {
        let text = &error.message().as_bytes()[..error.message().len().min(REPORT_BYTES)];
        // SAFETY: only this rank writes its report, once, and no rank reads it before the exchange below.
        let report = unsafe { &mut *self.block(self.rank).report.get() };
        report.status = error.status();
        report.length = text.len() as u32;
        report.text[..text.len()].copy_from_slice(text);
        let failed = &self.segment.header().failed.0;
        let is_first = failed.compare_exchange(0, self.rank as u32 + 1, AcqRel, Acquire).is_ok();
        self.wakeups().notify(Events::ALL);
        is_first
    }

    #[cold]
    fn read_report(&self) -> Error {
        let reporter = self.segment.header().failed.0.load(Acquire) as usize - 1;
        // SAFETY: the report was complete before `failed` named its rank, and never changes again.
        let report = unsafe { &*self.block(reporter).report.get() };
        Error::new(report.status, String::from_utf8_lossy(&report.text[..report.length as usize]))
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.block(self.rank).status.0.left.store(true, Release);
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;
    use crate::shm::segment::REVISION;
    use std::os::unix::fs::MetadataExt;

    /// All ranks of a new group, which the user knows as 10, 11 and so on.
    pub fn group<const SIZE: usize>() -> [Member; SIZE] {
        let file = Segment::create_file(SIZE).unwrap();
        let token = file.metadata().unwrap().ino().into();
        let names: [i64; SIZE] = std::array::from_fn(|rank| 10 + rank as i64);
        std::array::from_fn(|rank| {
            let liveness = Liveness::announce(file.try_clone().unwrap(), token, rank).unwrap();
            Member::new(rank, &names, Segment::map(&file, SIZE).unwrap(), liveness, REVISION)
        })
    }

    #[test]
    fn the_first_failure_reaches_every_rank_with_its_author() {
        let [first, second, third] = group();
        assert!(third.check_peers().is_ok());
        assert_eq!(second.abort(Error::invalid("bad call")).status(), OPDOCK_INVALID_ARGUMENT);
        let later = first.fail(Error::new(OPDOCK_TIMEOUT, "too late"));
        for seen in [later, third.check().unwrap_err()] {
            assert_eq!((seen.status(), seen.message()), (OPDOCK_PEER_FAILED, "rank 11 failed: bad call"));
        }
    }

    #[test]
    fn a_rank_that_leaves_is_gone_but_not_dead() {
        let [first, second] = group();
        assert!(!first.is_gone(1));
        drop(second);
        assert!(first.is_gone(1) && first.check_peers().is_ok());
        assert!(first.departure(1).message().starts_with("rank 11 left"));
    }
}
