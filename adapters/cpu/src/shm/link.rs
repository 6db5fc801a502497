//! One rank's membership of a group, and how the group ends. Any thread may use it.

use super::presence::Presence;
use super::segment::{Bell, Block, REPORT_BYTES, Segment, lane_bytes};
use super::wait::Events;
use opdock_sdk::abi::*;
use opdock_sdk::{Error, Result, Setup};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

pub struct Link {
    pub rank: usize,
    pub size: usize,
    pub lane_bytes: usize,
    names: Vec<i64>,
    segment: Segment,
    presence: Presence,
    failure: OnceLock<Error>,
}

impl Link {
    pub fn new(setup: &Setup, segment: Segment, presence: Presence) -> Self {
        let (rank, size, names) = (setup.rank(), setup.size(), setup.group_ranks().to_vec());
        Self { rank, size, lane_bytes: lane_bytes(size), names, segment, presence, failure: OnceLock::new() }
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
    pub fn bell(&self) -> &Bell {
        &self.segment.header().bell.0
    }

    pub fn peers(&self) -> impl Iterator<Item = usize> {
        (0..self.size).filter(|&peer| peer != self.rank)
    }

    /// The number by which the user knows `rank`.
    pub fn name(&self, rank: usize) -> i64 {
        self.names[rank]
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
        let dead = self.peers().find(|&peer| self.presence.has_ended(peer) && !self.has_left(peer));
        self.check().and(dead.map_or(Ok(()), |peer| Err(self.departure(peer))))
    }

    pub fn is_gone(&self, rank: usize) -> bool {
        self.has_left(rank) || self.presence.has_ended(rank)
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
                // The host's wording of an abort names the rank.
                OPDOCK_ABORTED => Error::new(OPDOCK_PEER_FAILED, reason.message()),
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
        let first = self.segment.header().failed.0.compare_exchange(0, self.rank as u32 + 1, AcqRel, Acquire).is_ok();
        self.bell().ring(Events::ALL);
        first
    }

    #[cold]
    fn read_report(&self) -> Error {
        let reporter = self.segment.header().failed.0.load(Acquire) as usize - 1;
        // SAFETY: the report was complete before `failed` named its rank, and never changes again.
        let report = unsafe { &*self.block(reporter).report.get() };
        Error::new(report.status, String::from_utf8_lossy(&report.text[..report.length as usize]))
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.block(self.rank).status.0.left.store(true, Release);
    }
}
