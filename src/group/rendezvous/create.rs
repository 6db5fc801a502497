//! Makes a group of a job's ranks, on whichever channel they can all reach.

use super::assemble::{Blueprint, NO_ENGINE_ADVICE, through_device};
use super::channel::{self, EngineChannel};
use super::connect::{self, ConnectionRequest};
use super::engine_queue::{self, Ticket};
use super::hello::Hello;
use super::options::Options;
use super::rounds::Rendezvous;
use super::wait::{Deadline, Interrupt, Watch};
use super::wire::digest;
use crate::group::group::{Attached, Group, GroupParts};
use crate::group::packing::{pack, unpack};
use crate::group::transport::hosts::Hosts;
use crate::runtime::cpu;
use crate::runtime::launch::{self, Launch};
use opdock_sdk::abi::*;
use opdock_sdk::{Error, Result};

impl Group {
    pub fn create(options: Options) -> Result<Self> {
        let Launch { rank, size, .. } = options.launch;
        let group = if options.engine_only { wrap_engine(options) } else { meet(&options) };
        group.map_err(|error| error.context(format_args!("joining a group as rank {rank} of {size}")))
    }
}

fn blueprint(options: &Options) -> Blueprint<'_> {
    Blueprint { settings: &options.settings, device: options.device, parent_ranks: (0..options.launch.size).collect() }
}

fn meet(options: &Options) -> Result<Group> {
    let Options { settings, launch, .. } = options;
    let interrupt = Interrupt::new(settings.poll);
    let watch = || interrupt.check();
    let meet_at = |key: &str| {
        let attendee =
            channel::Attendee { rank: launch.rank, size: launch.size, timeout: settings.timeout, watch: &watch };
        let mut channel = channel::open(settings.store.as_deref(), key, attendee)?;
        blueprint(options).assemble(&mut Rendezvous::new(&mut *channel, launch.rank, launch.size))
    };

    if settings.store.is_some() || launch.size == 1 {
        return meet_at(&options.name);
    }
    if (options.engine_is_named || launch.several_hosts.is_some())
        && let Some(engine) = &settings.engine
        && let Some(channel) = EngineChannel::new(engine, launch.rank, launch.size, settings.timeout)
    {
        return meet_through_engine(options, channel, &watch);
    }
    if let Some(variables) = &launch.several_hosts {
        return Err(Error::unsupported(format!(
            "the job has several hosts ({variables}), and its ranks have no way to meet. {NO_ENGINE_ADVICE}"
        )));
    }
    meet_at(&format!("{}\0{}", launch::job_identity(options.name_is_unique), options.name))
}

/// An engine gives a job one channel, so groups that are made at the same time take turns on it. Ranks that find
/// themselves making different groups give way to one that all of them are waiting to make.
fn meet_through_engine(options: &Options, mut channel: EngineChannel, watch: Watch) -> Result<Group> {
    let Options { settings, launch, .. } = options;
    let name = digest(&options.name);
    let ticket = Ticket::take(channel.identity(), &name);
    let deadline = Deadline::after(settings.timeout);
    let mut conflict = None;
    loop {
        let expired = deadline.has_passed();
        if let Some(turn) = ticket.try_turn() {
            let mut rendezvous = Rendezvous::new(&mut channel, launch.rank, launch.size);
            // The other rank may have been the first to give up.
            let hellos = Hello::exchange(&mut rendezvous, settings, &name).map_err(|error| explain(error, conflict))?;
            conflict = rank_with_other_name(&hellos, &name)?;
            if conflict.is_none() {
                return blueprint(options).assemble_after_hello(&mut rendezvous, &hellos);
            }
            let lists = rendezvous.all_gather(pack(turn.waiting_names()))?;
            let lists: Vec<_> = lists.iter().map(|list| unpack(list)).collect::<Result<_>>()?;
            turn.pass_to(engine_queue::first_common_name(&lists));
        }
        if expired {
            let message = format!("group {:?} had no turn at the engine within {:?}", options.name, settings.timeout);
            return Err(explain(Error::new(OPDOCK_TIMEOUT, message), conflict));
        }
        watch()?;
        deadline.pause();
    }
}

fn explain(error: Error, conflicting_rank: Option<usize>) -> Error {
    match conflicting_rank {
        Some(rank) => error.context(format_args!("rank {rank} was making a group of another name")),
        None => error,
    }
}

fn rank_with_other_name(hellos: &[Hello], name: &str) -> Result<Option<usize>> {
    let has_other_name = |hello: &Hello| hello.name.as_ref().is_some_and(|its_name| its_name != name);
    let Some(rank) = hellos.iter().position(has_other_name) else { return Ok(None) };
    match hellos.iter().position(|hello| hello.name.is_none()) {
        None => Ok(Some(rank)),
        Some(old_rank) => Err(Error::new(
            OPDOCK_VERSION_MISMATCH,
            format!(
                "rank {rank} is making a group of another name, and rank {old_rank} runs opdock 1.0, which cannot wait"
            ),
        )),
    }
}

/// Makes a group that is only the framework's engine, with no rendezvous.
fn wrap_engine(options: Options) -> Result<Group> {
    let Launch { rank, size, .. } = options.launch;
    let settings = options.settings;
    let engine = settings.engine.as_deref().expect("the options require it");
    let device = options.device.filter(|device| !device.is_cpu() && device.kind_name == engine.device_kind);
    let everyone = Vec::from_iter(0..size);
    let request = ConnectionRequest { transport: engine, device: device.unwrap_or(cpu()), ranks: &everyone };
    let link = connect::without_rendezvous(&request, rank, &settings)?;
    let (host_link, device_link) = match device {
        Some(device) => (through_device(device, &link), Some(link)),
        None => (link, None),
    };
    Ok(Group::new(GroupParts {
        rank,
        parent_ranks: everyone,
        hosts: Hosts::new(std::iter::repeat_n("", size)),
        host_link,
        attached: options.device.map(|device| Attached { device, link: device_link }),
        membership: None,
        settings,
    }))
}
