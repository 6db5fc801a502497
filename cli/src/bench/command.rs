//! The subcommand: chooses the workloads, and times them on the first rank.

use super::measure::{Measurement, Settings};
use super::peers::Peers;
use super::report::Report;
use crate::cases;
use crate::client::{Device, Member, silence_warnings};
use crate::harness::{Setup, Workload};
use crate::options::Selection;
use crate::output::{self, Outcome, Printer};
use std::ffi::OsStr;
use std::process::ExitCode;

/// Measures each built-in operator on a device
///
/// It prints the median time of a call and its bandwidth: the bytes that the call must read and write, each counted
/// once, per second. The share compares that with a copy within the device, whose bytes count as read and as written.
/// An operator that must pass over its input twice cannot reach 100%; one that fits a cache, or uses more threads than
/// the copy does, can exceed it. Products of matrices also show their GFLOPS, with a multiply-add as two operations.
///
/// Results are not verified, so run `opdock check` first. The exit code is 1 if a call fails.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  opdock bench cpu
  opdock bench ./libopdock_acme.so --case 'batch_norm_*/f32' --size 256")]
pub struct Arguments {
    #[command(flatten)]
    selection: Selection,

    #[command(flatten)]
    settings: Settings,

    /// Processes for the collectives. Each takes its own device of the kind, as far as they go round
    #[arg(short = 'n', long, value_name = "N", default_value_t = 2)]
    #[arg(value_parser = clap::value_parser!(u32).range(2..=16))]
    ranks: u32,

    /// Print JSON instead of text
    #[arg(long)]
    json: bool,
}

pub fn main(Arguments { selection, settings, ranks, json }: Arguments) -> Outcome {
    let printer = Printer::new(json)?;
    let workloads = cases::all().workloads;
    let chosen = selection.choose(&Vec::from_iter(workloads.iter().map(|workload| workload.name.as_str())))?;
    let Some(target) = selection.target() else {
        printer.list(&chosen)?;
        return Ok(ExitCode::SUCCESS);
    };
    silence_warnings()?;
    let device = Device::open(target)?;
    let setup = settings.setup(&device, Member { job: 0, rank: 0, ranks: ranks as usize }, None);
    let copy_bandwidth = settings.copy_bandwidth(&setup).map_err(|error| error.context("timing a copy"))?;

    let mut report = Report::new(device.identity(), ranks, copy_bandwidth);
    let mut first_rank = FirstRank { target, settings, setup, peers: None };
    let progress = output::progress(chosen.len());
    for workload in workloads.iter().filter(|workload| chosen.contains(&workload.name.as_str())) {
        progress.set_message(workload.name.clone());
        report.add(&workload.name, first_rank.measure(workload));
        progress.inc(1);
    }
    drop(progress);
    if let Some(Ok(peers)) = first_rank.peers {
        peers.let_exit(first_rank.setup.group);
    }
    printer.print(&report, || report.to_string())?;
    Ok(output::exit_code(report.passed))
}

struct FirstRank<'a> {
    target: &'a OsStr,
    settings: Settings,
    setup: Setup,
    /// `None` until a workload needs them. Ranks that could not connect are not started again.
    peers: Option<Result<Peers, String>>,
}

impl FirstRank<'_> {
    fn measure(&mut self, workload: &Workload) -> Result<Measurement, String> {
        if workload.needs_group {
            let peers = self.peers.get_or_insert_with(|| Peers::start(self.target, self.settings, &mut self.setup));
            peers.as_mut().map_err(|cause| format!("the ranks could not connect: {cause}"))?.announce(&workload.name);
        }
        let outcome = self.settings.measure(workload, &self.setup);
        if outcome.is_err() {
            // A failure ends the group, so the next workload gets a new one.
            self.peers = None;
            self.setup.group = None;
        }
        outcome.map_err(|error| error.to_string())
    }
}
