//! The ranks other than the first. Each makes the calls of the cases that are named to it, and reports nothing.

use super::{Effort, workloads};
use crate::client::{self, Device, Group, Place};
use crate::{Outcome, ranks};
use std::io::{Read, Write, stdin};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::process::{Child, ExitCode};

const TIMEOUT_SECONDS: f64 = 120.0;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    place: Place,
    #[command(flatten)]
    effort: Effort,
    target: String,
}

pub fn main(Arguments { place, effort, target }: Arguments) -> Outcome {
    client::silence_warnings()?;
    let device = Device::open(&target)?.for_rank(place.rank)?;
    writeln!(ranks::socket()?)?;
    let group = Group::join(&device, place, "bench", TIMEOUT_SECONDS)?;
    let (setup, all) = (effort.setup(&device, place, Some(group)), workloads::all());
    for name in stdin().lines() {
        let name = name?;
        let workload = all.iter().find(|workload| workload.name == name).ok_or("no such case")?;
        effort.measure(workload, &setup).map_err(|error| error.context(format_args!("rank {}", place.rank)))?;
    }
    Ok(ExitCode::SUCCESS)
}

/// They are killed when it is dropped, since after a failure they may be waiting for ever.
pub struct Peers(Vec<(Child, UnixStream)>);

impl Peers {
    /// Gives the first rank's group too.
    pub fn start(target: &str, device: &Device, place: Place, effort: Effort) -> Result<(Self, Group), String> {
        let (mut peers, place) = (Self(Vec::new()), Place { job: fastrand::u64(..), ..place });
        let [size, time] = [format!("--size={}", effort.size), format!("--time={}", effort.time.as_secs_f64())];
        for rank in 1..place.ranks {
            let peer = ranks::spawn("bench-rank", Place { rank, ..place }, &[&size, &time, "--", target]);
            peers.0.push(peer.map_err(|cause| format!("cannot start rank {rank}: {cause}"))?);
        }
        // Joining would wait out its timeout for a rank that has gone.
        for (rank, (_, socket)) in (1..).zip(&mut peers.0) {
            socket.read_exact(&mut [0]).map_err(|_| format!("rank {rank} could not open its device"))?;
        }
        let group = Group::join(device, place, "bench", TIMEOUT_SECONDS).map_err(|error| error.to_string())?;
        Ok((peers, group))
    }

    /// A rank that has gone shows in the group.
    pub fn announce(&mut self, case: &str) {
        self.0.iter_mut().for_each(|(_, socket)| drop(writeln!(socket, "{case}")));
    }

    /// Lets them exit by themselves, so that profilers and traces can finish their files.
    pub fn dismiss(mut self, group: Option<Group>) {
        self.0.iter_mut().for_each(|(_, socket)| drop(socket.shutdown(Shutdown::Write)));
        drop(group);
        self.0.iter_mut().for_each(|(peer, _)| drop(peer.wait()));
    }
}

impl Drop for Peers {
    fn drop(&mut self) {
        self.0.iter_mut().for_each(|(peer, _)| drop(peer.kill().and_then(|()| peer.wait())));
    }
}
