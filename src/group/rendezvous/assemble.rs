//! Turns the ranks of a rendezvous into a group: who shares a host, and which transports that calls for.

use super::connect::{ConnectionRequest, Connector, Outcome};
use super::hello::{Hello, require_same};
use super::rounds::Rendezvous;
use crate::group::group::{Attached, Group, GroupParts};
use crate::group::membership::Membership;
use crate::group::settings::Settings;
use crate::group::transport::hierarchy::Hierarchy;
use crate::group::transport::hosts::Hosts;
use crate::group::transport::link::Link;
use crate::group::transport::loopback::Loopback;
use crate::group::transport::staging::ThroughDevice;
use crate::registry::{self, GUARANTEES, Transport};
use crate::runtime::log::log;
use crate::runtime::{Device, cpu};
use opdock_sdk::abi::*;
use opdock_sdk::{Error, Result};

pub const NO_ENGINE_ADVICE: &str = "Start the job with an MPI launcher and load the mpi adapter (`make` builds it \
    where mpicc is found), or give opdock_group_create a store and an engine, as the PyTorch backend does";

/// What this rank wants of the new group.
pub struct Blueprint<'a> {
    pub settings: &'a Settings,
    pub device: Option<&'static Device>,
    /// Each rank's number in the group that the new one comes from.
    pub parent_ranks: Vec<usize>,
}

impl Blueprint<'_> {
    /// Makes the group. All peers call this together, as the first thing that they do on their channel.
    pub fn assemble(self, rendezvous: &mut Rendezvous) -> Result<Group> {
        let hellos = Hello::exchange(rendezvous, self.settings, "")?;
        self.assemble_after_hello(rendezvous, &hellos)
    }

    pub fn assemble_after_hello(self, rendezvous: &mut Rendezvous, hellos: &[Hello]) -> Result<Group> {
        let rank = rendezvous.rank();
        let size = rendezvous.size();
        let hosts = Hosts::new(hellos.iter().map(|hello| hello.host.as_str()));
        require_same(hellos, "group size", |hello| &hello.size)?;
        if hosts.count() > 1 {
            require_same(hellos, "engine", |hello| &hello.engine)?;
        }
        let membership = membership(hellos, rank);
        rendezvous.watch_processes(&membership.processes);

        let mut connector = Connector { rendezvous, settings: self.settings, membership: &membership };
        // An engine may decline among the leaders alone, while the other ranks go on to the next round.
        let host_link = connect_hosts(&mut connector, &hosts).map_err(|error| connector.rendezvous.fail(error))?;
        let device_link = connect_device(&mut connector, self.device, &hosts)?;
        let host_link = match (host_link, self.device, &device_link) {
            (Some(link), _, _) => link,
            (None, Some(device), Some(link)) => through_device(device, link),
            (None, _, _) => return Err(no_engine(&hosts)),
        };

        let transport = host_link.name.to_string_lossy();
        log(
            OPDOCK_LOG_INFO,
            &format!("rank {rank} of {size} joined; hosts: {}, transport: {transport}", hosts.count()),
        );
        Ok(Group::new(GroupParts {
            rank,
            parent_ranks: self.parent_ranks,
            hosts,
            host_link,
            attached: self.device.map(|device| Attached { device, link: device_link }),
            membership: Some(membership),
            settings: Settings { checking: hellos.iter().any(|hello| hello.checking), ..self.settings.clone() },
        }))
    }
}

fn membership(hellos: &[Hello], rank: usize) -> Membership {
    let revision = hellos.iter().map(Hello::revision).min().expect("a group has a rank");
    let processes = hellos.iter().map(|hello| hello.process.seen_by(&hellos[rank].process)).collect();
    Membership::new(hellos[0].nonce.clone(), revision, processes)
}

fn no_engine(hosts: &Hosts) -> Error {
    Error::unsupported(format!(
        "the ranks are on {} hosts (ranks 0 and {} differ in machine, network namespace or user), and no engine \
         connects them. {NO_ENGINE_ADVICE}",
        hosts.count(),
        hosts.leaders()[1]
    ))
}

/// A link for host memory that copies it to `device`, and moves it with the device's own `link`.
pub fn through_device(device: &'static Device, link: &Link) -> Link {
    let connection = ThroughDevice::new(device, link.connection.clone());
    Link::new(&link.name.to_string_lossy(), link.flags, connection)
}

fn find_transport(test: impl Fn(&Transport) -> bool) -> Option<&'static Transport> {
    registry::read().transports.iter().copied().find(|transport| test(transport))
}

fn shared_memory() -> Result<&'static Transport> {
    find_transport(|transport| transport.device_kind == "cpu" && !transport.is_multi_host())
        .ok_or_else(|| Error::new(OPDOCK_INTERNAL, "no transport for one host is registered"))
}

/// Connects what moves host memory. Gives `None` for several hosts with no engine.
///
/// Every rank takes the same three steps, with or without a transport, since each step is at least one round.
fn connect_hosts(connector: &mut Connector, hosts: &Hosts) -> Result<Option<Link>> {
    let rank = connector.rendezvous.rank();
    let everyone = Vec::from_iter(0..connector.rendezvous.size());
    let neighbours = hosts.ranks(hosts.of(rank));
    let leaders = hosts.leaders();

    let is_one_host = hosts.count() == 1;
    let engine = if is_one_host { None } else { connector.settings.engine.as_deref() };
    let shares_memory = neighbours.len() > 1 && (is_one_host || engine.is_some());
    let local_transport = if shares_memory { Some(shared_memory()?) } else { None };
    // Where every rank is a leader, the connection of all ranks serves the leaders too.
    let joins_leaders = neighbours[0] == rank && leaders.len() < everyone.len();
    let leaders_transport = if joins_leaders { engine } else { None };

    let mut connect = |purpose, transport: Option<&Transport>, ranks| {
        let request = transport.map(|transport| ConnectionRequest { transport, device: cpu(), ranks });
        match connector.connect(purpose, request)? {
            Outcome::Idle => Ok(None),
            Outcome::Connected(link) => Ok(Some(link)),
            Outcome::Declined(reason) => Err(reason),
        }
    };
    let local =
        connect("host", local_transport, neighbours)?.unwrap_or_else(|| Link::new("none", GUARANTEES, Loopback));
    let among_all = connect("all", engine, &everyone)?;
    let among_leaders = connect("leaders", leaders_transport, &leaders)?;
    Ok(match among_all {
        Some(among_all) => Some(Hierarchy::link(rank, hosts.clone(), local, among_all, among_leaders)),
        None if is_one_host => Some(local),
        None => None,
    })
}

/// The transport that can move the memory of `device` among these hosts.
fn transport_of(device: &Device, hosts: &Hosts) -> Option<&'static Transport> {
    if device.is_cpu() {
        return None;
    }
    let reaches_all = |transport: &Transport| transport.is_multi_host() || hosts.count() == 1;
    find_transport(|transport| transport.device_kind == device.kind_name && reaches_all(transport))
}

/// Connects the transport of `device`. Gives `None` unless every rank's device has the same one, and it accepts them.
pub fn connect_device(connector: &mut Connector, device: Option<&Device>, hosts: &Hosts) -> Result<Option<Link>> {
    let everyone = Vec::from_iter(0..connector.rendezvous.size());
    let wanted = device.and_then(|device| {
        Some(ConnectionRequest { transport: transport_of(device, hosts)?, device, ranks: &everyone })
    });
    let own_name = wanted.as_ref().map_or("", |request| &request.transport.name);
    let names = connector.rendezvous.all_gather(Ok(own_name.into()))?;
    let all_agree = names.iter().all(|name| name == own_name.as_bytes());

    let wanting_device = wanted.as_ref().map(|request| request.device);
    let reason = match connector.connect("device", if all_agree { wanted } else { None })? {
        Outcome::Connected(link) => return Ok(Some(link)),
        Outcome::Declined(reason) => reason.to_string(),
        Outcome::Idle => "not every rank has a device with this transport".to_owned(),
    };
    if let Some(device) = wanting_device {
        log(OPDOCK_LOG_WARNING, &format!("collectives on {} are staged through the host: {reason}", device.name));
    }
    Ok(None)
}
