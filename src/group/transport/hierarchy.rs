//! Ranks on several hosts: shared memory inside each host, and an engine between them.
//!
//! Reductions, broadcast and barrier go through each host's first rank, its leader, so their data crosses the network
//! once for a host. What differs from rank to rank goes straight through the engine.

use super::hosts::Hosts;
use super::link::Link;
use super::widening::Widened;
use crate::runtime::HostBuffer;
use opdock_sdk::abi::*;
use opdock_sdk::{Address, Collective, CollectiveKind, Connection, Counts, DType, Error, Message, Operation};
use opdock_sdk::{Reducible, Reduction, Result, StreamHandle};
use std::sync::Arc;
use std::time::Duration;

/// The leader's rank among those of its host.
const LEADER: usize = 0;

/// A connection among some of the ranks, with this one's number there.
struct Subgroup {
    connection: Arc<dyn Connection>,
    rank: usize,
    size: usize,
}

impl Subgroup {
    /// # Safety
    /// The buffers are host memory, as `operation` needs them in this subgroup, and this is part of a group's call.
    unsafe fn run(&self, operation: Operation, dtype: DType, send: Address, receive: Address) -> Result {
        let raw = operation.to_raw(dtype.raw(), send, receive);
        // SAFETY: only the hierarchy uses this connection, and the group's call keeps any other out.
        let call = unsafe { Collective::new(&raw, self.rank, self.size) };
        self.connection.collective(call, StreamHandle::DEFAULT)
    }

    fn barrier(&self) -> Result {
        // SAFETY: a barrier has no buffers.
        unsafe { self.run(Operation::Barrier, DType::U8, Address::NULL, Address::NULL) }
    }
}

/// A reduction on its way through the leaders.
struct Totals {
    wide: Widened,
    count: usize,
    /// On a leader, `count` widened elements.
    data: Address,
    /// What `data` points into, unless that is the call's output.
    _buffer: HostBuffer,
}

pub struct Hierarchy {
    rank: usize,
    hosts: Hosts,
    /// The ranks of this host.
    local: Subgroup,
    /// The leaders, numbered as their hosts; `None` on other ranks.
    leaders: Option<Subgroup>,
    all: Arc<dyn Connection>,
}

impl Hierarchy {
    /// `leaders` is `None` on a rank that is no leader, and where every rank is one.
    pub fn link(rank: usize, hosts: Hosts, local: Link, all: Link, leaders: Option<Link>) -> Link {
        let all_are_leaders = (0..hosts.count()).all(|host| hosts.ranks(host).len() == 1);
        let engine = all.name.to_string_lossy();
        let name = if all_are_leaders { engine.into() } else { format!("shm+{engine}") };
        // Ranks that disagree on a call may wait on different connections, where neither can notice.
        let flags = (all.flags & local.flags & !OPDOCK_TRANSPORT_DETECTS_MISMATCH)
            | OPDOCK_TRANSPORT_MULTI_HOST
            | OPDOCK_TRANSPORT_WIDE_ACCUMULATION;

        let host = hosts.of(rank);
        let local =
            Subgroup { connection: local.connection, rank: hosts.local_rank(rank), size: hosts.ranks(host).len() };
        let leaders = if all_are_leaders { Some(all.clone()) } else { leaders };
        let leaders = leaders.map(|link| Subgroup { connection: link.connection, rank: host, size: hosts.count() });
        Link::new(&name, flags, Self { rank, hosts, local, leaders, all: all.connection })
    }

    /// Each distinct connection.
    fn connections(&self) -> impl Iterator<Item = &Arc<dyn Connection>> {
        let leaders = self.leaders.iter().map(|leaders| &leaders.connection);
        let distinct = leaders.filter(|leaders| !Arc::ptr_eq(leaders, &self.all));
        [&self.local.connection, &self.all].into_iter().chain(distinct)
    }

    fn is_on_this_host(&self, rank: usize) -> bool {
        self.hosts.of(rank) == self.hosts.of(self.rank)
    }

    fn barrier(&self) -> Result {
        self.local.barrier()?;
        if let Some(leaders) = &self.leaders {
            leaders.barrier()?;
        }
        self.local.barrier()
    }

    fn broadcast(&self, call: Collective, count: usize, root: usize) -> Result {
        let broadcast = |among: &Subgroup, root| {
            // SAFETY: a broadcast needs the same buffer among any ranks.
            unsafe { among.run(Operation::Broadcast { count, root }, call.dtype(), call.send(), call.receive()) }
        };
        if self.is_on_this_host(root) {
            broadcast(&self.local, self.hosts.local_rank(root))?;
        }
        if let Some(leaders) = &self.leaders {
            broadcast(leaders, self.hosts.of(root))?;
        }
        if !self.is_on_this_host(root) {
            broadcast(&self.local, LEADER)?;
        }
        Ok(())
    }

    fn all_reduce(&self, call: Collective, count: usize, reduction: Reduction) -> Result {
        let totals = self.reduce_to_leader(call, reduction)?;
        self.reduce_among_leaders(&totals, None)?;
        let output = call.receive();
        // SAFETY: the output has `count` elements, as have a leader's totals.
        unsafe {
            if self.leaders.is_some() {
                totals.wide.finish(totals.data.flat(), output.flat(), count);
            }
            self.local.run(Operation::Broadcast { count, root: LEADER }, call.dtype(), output, output)
        }
    }

    fn reduce(&self, call: Collective, count: usize, reduction: Reduction, root: usize) -> Result {
        let totals = self.reduce_to_leader(call, reduction)?;
        self.reduce_among_leaders(&totals, Some(self.hosts.of(root)))?;
        if !self.is_on_this_host(root) {
            return Ok(());
        }
        // SAFETY: the root's output has `count` elements, as have the totals.
        unsafe { self.scatter(call, &totals, count, |rank| (rank == root).then_some(0)) }
    }

    fn reduce_scatter(&self, call: Collective, count: usize, reduction: Reduction) -> Result {
        let totals = self.reduce_to_leader(call, reduction)?;
        self.reduce_among_leaders(&totals, None)?;
        // SAFETY: every output has `count` elements, and the totals have as many for each rank.
        unsafe { self.scatter(call, &totals, count, |rank| Some(rank * count)) }
    }

    /// Reduces the whole input of each rank on this host.
    fn reduce_to_leader(&self, call: Collective, reduction: Reduction) -> Result<Totals> {
        let element = Reducible::new(call.dtype()).expect("the validator accepts no other dtype");
        let wide = Widened::new(element, reduction, call.size());
        let count = call.bytes_read() / element.size();
        let is_leader = self.leaders.is_some();
        let fits_output = call.kind() == CollectiveKind::AllReduce && !wide.is_wider();
        let needs_buffer = wide.is_wider() || (is_leader && !fits_output);
        let buffer = HostBuffer::new(if needs_buffer { count * wide.dtype.size() } else { 0 })?;
        let data = if fits_output { call.receive() } else { Address::of(buffer.base()) };

        let send = if wide.is_wider() { data } else { call.send() };
        let receive = if is_leader { data } else { Address::NULL };
        let operation = Operation::Reduce { count, reduction: wide.reduction, root: LEADER };
        // SAFETY: the input has `count` elements, and `data` has room for as many wherever it is written.
        unsafe {
            wide.widen(call.send().flat(), data.flat(), count);
            self.local.run(operation, wide.dtype, send, receive)?;
        }
        Ok(Totals { wide, count, data, _buffer: buffer })
    }

    /// Makes the hosts' totals the group's, on the leader of `only_host` or else on every leader.
    fn reduce_among_leaders(&self, totals: &Totals, only_host: Option<usize>) -> Result {
        let Some(leaders) = &self.leaders else { return Ok(()) };
        let &Totals { wide, count, data, .. } = totals;
        let operation = match only_host {
            Some(root) => Operation::Reduce { count, reduction: wide.reduction, root },
            None => Operation::AllReduce { count, reduction: wide.reduction },
        };
        let receive = if only_host.is_none_or(|host| host == leaders.rank) { data } else { Address::NULL };
        // SAFETY: a leader's totals have `count` elements, and both operations work in place.
        unsafe { leaders.run(operation, wide.dtype, data, receive) }
    }

    /// Gives `count` of the leader's totals to each rank of this host for which `start_of` names the first.
    ///
    /// # Safety
    /// Those elements lie within the totals, and each of those ranks has an output for them.
    unsafe fn scatter(
        &self,
        call: Collective,
        totals: &Totals,
        count: usize,
        start_of: impl Fn(usize) -> Option<usize>,
    ) -> Result {
        let mut sent = vec![0; self.local.size];
        let mut starts = Vec::new();
        if self.leaders.is_some() {
            for (local_rank, &rank) in self.hosts.ranks(self.hosts.of(self.rank)).iter().enumerate() {
                if let Some(start) = start_of(rank) {
                    sent[local_rank] = count as i64;
                    starts.push(start);
                }
            }
        }
        let mut received = vec![0; self.local.size];
        if start_of(self.rank).is_some() {
            received[LEADER] = count as i64;
        }

        let result_bytes = count * call.element_size();
        let buffer = HostBuffer::new(starts.len() * result_bytes)?;
        let results = Address::of(buffer.base());
        for (index, start) in starts.into_iter().enumerate() {
            let from = totals.data.plus((start * totals.wide.dtype.size()) as i64);
            let to = results.plus((index * result_bytes) as i64);
            // SAFETY: the totals have these elements, and the buffer has room for each result.
            unsafe { totals.wide.finish(from.flat(), to.flat(), count) };
        }
        let operation = Operation::AllToAll { sent: Counts::Uneven(&sent), received: Counts::Uneven(&received) };
        // SAFETY: the buffer holds what `sent` counts, and the output has room for what `received` does.
        unsafe { self.local.run(operation, call.dtype(), results, call.receive()) }
    }
}

impl Connection for Hierarchy {
    fn collective(&self, call: Collective, stream: StreamHandle) -> Result {
        match call.operation() {
            Operation::AllReduce { count, reduction } => self.all_reduce(call, count, reduction),
            Operation::Reduce { count, reduction, root } => self.reduce(call, count, reduction, root),
            Operation::Broadcast { count, root } => self.broadcast(call, count, root),
            Operation::ReduceScatter { count, reduction } => self.reduce_scatter(call, count, reduction),
            Operation::AllGather { .. } | Operation::AllToAll { .. } => self.all.collective(call, stream),
            Operation::Barrier => self.barrier(),
        }
    }

    /// A batch must progress together, so even its messages inside this host take the engine.
    fn send_receive(&self, messages: &[&Message], stream: StreamHandle) -> Result {
        self.all.send_receive(messages, stream)
    }

    fn abort(&self, reason: Error) {
        self.connections().for_each(|connection| connection.abort(reason.clone()));
    }

    fn check(&self) -> Result {
        self.connections().try_for_each(|connection| connection.check())
    }

    fn set_timeout(&self, timeout: Duration) -> Result {
        self.connections().try_for_each(|connection| connection.set_timeout(timeout))
    }
}
