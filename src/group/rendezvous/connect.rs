//! Connects transports, which exchange their addresses through the rounds of the rendezvous.
//!
//! Subsets of the ranks connect side by side, as the ranks of each host do. Every peer attends every round: one whose
//! own subset is ready reports `Done` until no subset has data left to exchange.

use super::rounds::{Rendezvous, Report};
use super::wire::hash;
use crate::ffi::{guard, items};
use crate::group::membership::{Membership, Revision};
use crate::group::packing::{MAX_ROUND_BYTES, try_concat};
use crate::group::settings::Settings;
use crate::group::transport::link::Link;
use crate::registry::Transport;
use crate::runtime::Device;
use opdock_sdk::abi::*;
use opdock_sdk::{Error, Native, Result, ensure, try_reserve};
use std::ffi::c_void;

/// A connection that this rank wants.
pub struct ConnectionRequest<'a> {
    pub transport: &'a Transport,
    /// The device whose memory it moves.
    pub device: &'a Device,
    /// The ranks that it joins, which include this one.
    pub ranks: &'a [usize],
}

pub enum Outcome {
    /// This rank made no request.
    Idle,
    Connected(Link),
    /// The transport declined, on this rank or another.
    Declined(Error),
}

pub struct Connector<'a, 'channel> {
    pub rendezvous: &'a mut Rendezvous<'channel>,
    pub settings: &'a Settings,
    pub membership: &'a Membership,
}

impl Connector<'_, '_> {
    /// Makes the connection that this rank wants, if any, and attends the others' rounds. All peers call this together.
    /// `purpose` tells the connection from the group's others.
    pub fn connect(&mut self, purpose: &str, request: Option<ConnectionRequest>) -> Result<Outcome> {
        let Some(request) = request else {
            self.attend_to_end(&Report::Done)?;
            return Ok(Outcome::Idle);
        };
        let link = match self.call_transport(purpose, &request) {
            Ok(link) => link,
            Err(error) if error.status() == OPDOCK_UNSUPPORTED => {
                self.attend_to_end(&Report::Declined(error.message().to_owned()))?;
                return Ok(Outcome::Declined(error));
            }
            Err(error) => return Err(self.rendezvous.fail(error)),
        };
        let reports = self.attend_to_end(&Report::Done)?;
        for &rank in request.ranks {
            let peer = self.rendezvous.peer_of(rank);
            if let Report::Declined(reason) = &reports[peer] {
                return Ok(Outcome::Declined(declined_on(peer, reason)));
            }
        }
        Ok(Outcome::Connected(link))
    }

    /// Repeats `own` until no peer has more data, and gives the last round's reports.
    fn attend_to_end(&mut self, own: &Report) -> Result<Vec<Report>> {
        loop {
            let reports = self.rendezvous.round(own)?;
            if !reports.iter().any(|report| matches!(report, Report::Data(_))) {
                return Ok(reports);
            }
        }
    }

    fn call_transport(&mut self, purpose: &str, request: &ConnectionRequest) -> Result<Link> {
        let own_rank = self.rendezvous.rank();
        let position = request.ranks.iter().position(|&rank| rank == own_rank).expect("a request includes its rank");
        let id = self.connection_id(purpose, request.ranks[0]);
        let mut subset = Subset { rendezvous: self.rendezvous, ranks: request.ranks };
        let gather = AllGatherCallback { callback: subset_all_gather, state: std::ptr::from_mut(&mut subset).cast() };
        open(request, position, id, self.settings, gather)
    }

    fn connection_id(&self, purpose: &str, first_rank: usize) -> u64 {
        match self.membership.revision {
            Revision::V1_0 => 0,
            Revision::V1_1 => hash(format!("{purpose}/{first_rank}/{}", self.membership.session)) as u64 | 1 << 63,
        }
    }
}

/// Connects ranks that hold no rendezvous, since the framework has connected them already.
pub fn without_rendezvous(request: &ConnectionRequest, rank: usize, settings: &Settings) -> Result<Link> {
    extern "C" fn refuse(_: Native, _: *const c_void, _: *mut c_void, _: u64) -> opdock_status {
        guard(|| Err(Error::unsupported("with OPDOCK_GROUP_ENGINE_ONLY the ranks do not meet, and cannot all_gather")))
    }
    open(request, rank, 0, settings, AllGatherCallback { callback: refuse, state: std::ptr::null_mut() })
}

/// The `all_gather` that a transport may call while it connects.
struct AllGatherCallback {
    callback: unsafe extern "C" fn(Native, *const c_void, *mut c_void, u64) -> opdock_status,
    state: Native,
}

/// Has the transport connect. `position` is this rank's among the request's.
fn open(
    request: &ConnectionRequest,
    position: usize,
    id: u64,
    settings: &Settings,
    gather: AllGatherCallback,
) -> Result<Link> {
    let group_ranks: Vec<i64> = request.ranks.iter().map(|&rank| rank as i64).collect();
    request.transport.connect(&opdock_transport_setup {
        struct_size: size_of::<opdock_transport_setup>() as u64,
        rank: position as i64,
        size: group_ranks.len() as i64,
        group_ranks: group_ranks.as_ptr(),
        timeout_seconds: settings.timeout.as_secs_f64(),
        device_user: request.device.user.get(),
        meeting: gather.state,
        all_gather: gather.callback,
        poll: settings.poll.map(|poll| poll.callback),
        poll_user: settings.poll.map_or(std::ptr::null_mut(), |poll| poll.user),
        id,
    })
}

fn declined_on(peer: usize, reason: &str) -> Error {
    Error::unsupported(format!("on rank {peer}: {reason}"))
}

/// The ranks of one request, at the rendezvous that they share with the others.
struct Subset<'a, 'channel> {
    rendezvous: &'a mut Rendezvous<'channel>,
    ranks: &'a [usize],
}

impl Subset<'_, '_> {
    fn all_gather(&mut self, own: &[u8]) -> Result<Vec<u8>> {
        let reports = self.rendezvous.round(&Report::Data(try_concat(&[own])?))?;
        let mut all = Vec::new();
        try_reserve(&mut all, own.len() * self.ranks.len())?;
        for &rank in self.ranks {
            let peer = self.rendezvous.peer_of(rank);
            match &reports[peer] {
                Report::Data(data) if data.len() == own.len() => all.extend(data),
                Report::Declined(reason) => return Err(declined_on(peer, reason)),
                Report::Data(_) | Report::Done => {
                    return Err(Error::new(OPDOCK_MISMATCH, format!("rank {peer} made other calls of all_gather")));
                }
            }
        }
        Ok(all)
    }
}

unsafe extern "C" fn subset_all_gather(
    subset: Native,
    send: *const c_void,
    receive: *mut c_void,
    bytes: u64,
) -> opdock_status {
    guard(|| {
        // SAFETY: `call_transport` passes a subset, which lives until the transport's `connect` returns.
        let subset = unsafe { &mut *subset.cast::<Subset>() };
        let max_bytes = MAX_ROUND_BYTES / 2 / subset.rendezvous.peers();
        ensure!(bytes <= max_bytes as u64, "all_gather takes at most {max_bytes} bytes from each rank, got {bytes}");
        ensure!(bytes == 0 || !receive.is_null(), "receive is NULL");
        // SAFETY: the header has the transport give `bytes` bytes to send.
        let own = unsafe { items(send.cast(), bytes as i64, "send") }?;
        let all = subset.all_gather(own)?;
        // SAFETY: the header has the transport give room for `bytes` from each rank, which is the size of `all`.
        unsafe { receive.cast::<u8>().copy_from(all.as_ptr(), all.len()) };
        Ok(())
    })
}
