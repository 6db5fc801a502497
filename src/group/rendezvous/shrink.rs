//! The survivors of a failed group form a smaller one.
//!
//! Each signs the roster and then reads it, so of any two ranks at least one sees the other. They meet under the list
//! of survivors that they read, so ranks with different lists never make two groups. While a rank waits at that
//! rendezvous it keeps reading the roster, and starts again if the list has changed, as after another death.
//!
//! A death during the last round can leave some ranks with the new group and others without its answer. So the last
//! round only confirms a group that is complete already. A rank that misses the answer keeps that group, and takes it
//! as soon as the roster shows that another has.

use super::assemble::Blueprint;
use super::channel::{self, Attendee};
use super::options::duration;
use super::roster::{Attendance, Roster, Status};
use super::rounds::{Rendezvous, Report};
use super::wait::{Deadline, Interrupt, Throttle};
use crate::group::group::Group;
use crate::group::membership::{Membership, Revision};
use opdock_sdk::abi::*;
use opdock_sdk::{Error, Result};
use std::cell::{Cell, RefCell};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// The least time that the survivors get for their rendezvous, once they have seen each other.
const MIN_RENDEZVOUS_TIME: Duration = Duration::from_secs(5);
/// How long after a failed rendezvous a death may still explain it. A process closes its sockets before it is dead.
const DEATH_NOTICE_TIME: Duration = Duration::from_secs(1);

impl Group {
    pub fn shrink(&self, wait_seconds: f64) -> Result<Self> {
        self.check_process()?;
        let membership = self.membership()?;
        let store = self.settings.store.as_deref();
        let wait = if wait_seconds == 0.0 { self.timeout() } else { duration("wait_seconds", wait_seconds)? };
        if self.hosts.count() > 1 && store.is_none() {
            return Err(Error::unsupported("ranks on several hosts need a store to find each other again"));
        }
        self.fail(&Error::new(OPDOCK_ABORTED, format!("rank {} is shrinking the group", self.rank)));
        let _guard = self.begin_call_even_if_failed()?;
        let shrink = Shrink {
            parent: self,
            membership,
            roster: Roster::sign_in(membership, store, self.rank)?,
            wait,
            interrupt: Interrupt::new(self.settings.poll),
            unconfirmed: RefCell::new(None),
        };
        let group = shrink.run()?;
        shrink.finish(group)
    }
}

/// One call of `Group::shrink`.
struct Shrink<'a> {
    parent: &'a Group,
    membership: &'a Membership,
    roster: Roster<'a>,
    wait: Duration,
    interrupt: Interrupt,
    /// A group whose confirmation this rank sent, and got no answer to.
    unconfirmed: RefCell<Option<Group>>,
}

/// How a roll call ends.
enum RollCall {
    Survivors(Vec<usize>),
    /// Another rank has taken the unconfirmed group.
    Confirmed(Box<Group>),
}

impl Shrink<'_> {
    fn run(&self) -> Result<Group> {
        let mut deadline = Deadline::after(self.wait);
        loop {
            let survivors = match self.roll_call(&mut deadline)? {
                RollCall::Survivors(survivors) => survivors,
                RollCall::Confirmed(group) => return Ok(*group),
            };
            let has_changed = Cell::new(false);
            let failure = match self.meet(&survivors, &has_changed) {
                Ok(group) => return Ok(group),
                Err(failure) => failure,
            };
            self.interrupt.check()?;
            if !has_changed.get() && !self.is_explained(&survivors)? {
                return Err(failure.context(format_args!("ranks {survivors:?}, numbered anew from 0, failed to meet")));
            }
            // A rank that has failed and stepped back gets the whole wait to return.
            if !self.with_status(&survivors, Status::Awaited)?.is_empty() {
                deadline = Deadline::after(self.wait);
            }
        }
    }

    /// Waits until every rank is present or gone, or until `deadline`.
    fn roll_call(&self, deadline: &mut Deadline) -> Result<RollCall> {
        let throttle = Throttle::new();
        // Only these are looked for again and again.
        let mut awaited = Vec::new();
        loop {
            if self.is_confirmed()?
                && let Some(group) = self.unconfirmed.take()
            {
                return Ok(RollCall::Confirmed(Box::new(group)));
            }
            while self.roster.has_later_try()? {
                self.roster.begin_next_try()?;
                *deadline = Deadline::after(self.wait);
            }
            let expired = deadline.has_passed();
            awaited = self.with_status(&awaited, Status::Awaited)?;
            if awaited.is_empty() || expired {
                // Ranks that were present at an earlier look may have died or stepped back since.
                let attendance = self.roster.attendance()?;
                if attendance.awaited.is_empty() || expired {
                    return self.go_on_with(attendance).map(RollCall::Survivors);
                }
                awaited = attendance.awaited;
            }
            throttle.run(|| self.require_not_left_behind(&self.roster.attendance()?))?;
            self.interrupt.check()?;
            deadline.pause();
        }
    }

    /// Gives up on the ranks that are still awaited, and gives the survivors.
    fn go_on_with(&self, attendance: Attendance) -> Result<Vec<usize>> {
        for &rank in &attendance.awaited {
            self.roster.give_up_on(rank)?;
        }
        self.require_not_left_behind(&attendance)?;
        if !attendance.present.contains(&self.parent.rank) {
            return Err(left_behind());
        }
        Ok(attendance.present)
    }

    fn require_not_left_behind(&self, attendance: &Attendance) -> Result {
        if self.is_left_behind(&attendance.present)? || self.is_left_behind(&attendance.awaited)? {
            return Err(left_behind());
        }
        Ok(())
    }

    fn with_status(&self, ranks: &[usize], status: Status) -> Result<Vec<usize>> {
        let mut found = Vec::new();
        for &rank in ranks {
            if self.roster.status(rank)? == status {
                found.push(rank);
            }
        }
        Ok(found)
    }

    /// Makes the group of `survivors`. Sets `has_changed` if it gives up because they are no longer the right ones.
    fn meet(&self, survivors: &[usize], has_changed: &Cell<bool>) -> Result<Group> {
        let throttle = Throttle::new();
        let watch = || {
            self.interrupt.check()?;
            throttle.run(|| {
                has_changed.set(self.is_outdated(survivors)?);
                if has_changed.get() {
                    Err(Error::new(OPDOCK_PEER_FAILED, "the survivors have changed"))
                } else {
                    Ok(())
                }
            })
        };
        let rank = survivors.partition_point(|&other| other < self.parent.rank);
        let size = survivors.len();
        let settings = &self.parent.current_settings();
        let key = format!("{}/{survivors:?}", self.membership.session);
        let attendee = Attendee { rank, size, timeout: self.wait.max(MIN_RENDEZVOUS_TIME), watch: &watch };
        let mut channel = channel::open(settings.store.as_deref(), &key, attendee)?;
        let mut rendezvous = Rendezvous::new(&mut *channel, rank, size);

        let blueprint = Blueprint { settings, device: self.parent.device(), parent_ranks: survivors.to_vec() };
        let group = blueprint.assemble(&mut rendezvous)?;
        if self.membership.revision >= Revision::V1_1
            && let Err(failure) = rendezvous.round(&Report::Done)
        {
            self.unconfirmed.replace(Some(group));
            return Err(failure);
        }
        Ok(group)
    }

    /// Whether a new roll call would give something other than `survivors`.
    fn is_outdated(&self, survivors: &[usize]) -> Result<bool> {
        Ok(self.is_confirmed()?
            || self.roster.has_later_try()?
            || self.is_left_behind(survivors)?
            || self.roster.attendance()?.present != survivors)
    }

    /// Whether a rendezvous of `survivors` failed for a reason that another roll call mends.
    fn is_explained(&self, survivors: &[usize]) -> Result<bool> {
        if self.is_outdated(survivors)? {
            return Ok(true);
        }
        // From here on, other ranks may give up and step back. That is no reason to go on without them.
        let deadline = Deadline::after(DEATH_NOTICE_TIME);
        while !deadline.has_passed() {
            self.interrupt.check()?;
            deadline.pause();
            if self.is_confirmed()? || !self.with_status(survivors, Status::Gone)?.is_empty() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Whether a rank that is not gone has taken the unconfirmed group.
    fn is_confirmed(&self) -> Result<bool> {
        let Some(group) = &*self.unconfirmed.borrow() else { return Ok(false) };
        let session = &group.membership()?.session;
        for &rank in &group.parent_ranks {
            if self.roster.has_joined(rank as usize, session)? && !self.roster.is_gone(rank as usize)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Whether the others have given up on this rank, or one of `others` has a new group that this rank lacks.
    fn is_left_behind(&self, others: &[usize]) -> Result<bool> {
        if self.roster.is_gone(self.parent.rank)? {
            return Ok(true);
        }
        // In these cases, the other rank's new group may be one that this rank has too.
        if self.membership.has_shrunk.load(Relaxed) || self.unconfirmed.borrow().is_some() {
            return Ok(false);
        }
        for &rank in others {
            if self.roster.has_finished(rank)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Shows the other ranks that this one has `group`, for as long as it does.
    fn finish(self, mut group: Group) -> Result<Group> {
        let membership = group.membership.as_mut().expect("it was made at a rendezvous");
        if self.membership.revision >= Revision::V1_1 {
            self.roster.finish(&membership.session)?;
            // A rank that gives up on this one looks for that mark afterwards, so at least one of the two notices.
            if self.roster.is_gone(self.parent.rank)? {
                return Err(left_behind());
            }
        }
        self.membership.has_shrunk.store(true, Relaxed);
        membership.marks = self.roster.into_sockets();
        Ok(group)
    }
}

fn left_behind() -> Error {
    Error::new(OPDOCK_TIMEOUT, "the other ranks went on without this one")
}
