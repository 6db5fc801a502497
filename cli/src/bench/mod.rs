//! `opdock bench`: each operator's time and bandwidth, beside the device's own copy.

pub mod peers;
mod timing;
mod workloads;

use crate::Outcome;
use crate::client::{self, Buffer, Context, DType, Device, Group, Identity, Op, Place, Taken, Tally, Tensor};
use crate::options::{self, Selection};
use crate::output::{self, Printer};
use crate::table::Table;
use peers::Peers;
use serde::Serialize;
use std::fmt;
use std::process::ExitCode;
use std::time::Duration;
use workloads::{Setup, Workload};

/// Measures each built-in operator on a device
///
/// It prints the median time of a call and its bandwidth: the bytes that the call must read and write, each counted
/// once, per second. The share compares that with a copy within the device, whose bytes count as read and as written.
/// An operator that must pass over its input twice cannot reach 100%; one that fits a cache, or uses more threads than
/// the copy does, can exceed it.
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
    effort: Effort,

    /// Processes for the collectives. Each takes its own device of the kind, as far as they go round
    #[arg(short = 'n', long, value_name = "N", default_value_t = 2)]
    #[arg(value_parser = clap::value_parser!(u32).range(2..=16))]
    ranks: u32,

    /// Print JSON instead of text
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, clap::Args)]
pub struct Effort {
    /// The size of each case's main tensor or looked-up rows, and of the copy. Make it larger than the device's caches
    #[arg(long, value_name = "MIB", default_value_t = 64, value_parser = clap::value_parser!(u32).range(1..=4096))]
    size: u32,

    /// Roughly how long to spend timing each case
    #[arg(long, value_name = "SECONDS", default_value = "0.2", value_parser = options::seconds_above_zero)]
    time: Duration,
}

#[derive(Serialize)]
struct Report {
    device: Identity,
    ranks: u32,
    passed: bool,
    copy_bytes_per_second: f64,
    cases: Vec<Row>,
}

/// A case that failed has no figures.
#[derive(Default, Serialize)]
struct Row {
    name: String,
    result: &'static str,
    message: Option<String>,
    description: Option<String>,
    seconds: Option<f64>,
    bytes: Option<usize>,
    share_of_copy: Option<f64>,
}

struct Measurement {
    description: String,
    taken: Taken,
    seconds: f64,
    bytes: usize,
}

pub fn main(Arguments { selection, effort, ranks, json }: Arguments) -> Outcome {
    let (printer, chosen) = (Printer::new(json)?, selection.choose(workloads::all(), |workload| &workload.name)?);
    let Some(target) = selection.target() else {
        printer.list(&Vec::from_iter(chosen.iter().map(|workload| workload.name.as_str())))?;
        return Ok(ExitCode::SUCCESS);
    };
    client::silence_warnings()?;
    let (device, place) = (Device::open(target)?, Place { job: 0, rank: 0, ranks: ranks as usize });
    let mut setup = effort.setup(&device, place, None);
    let copy_bytes_per_second = effort.copy_bandwidth(&setup).map_err(|error| error.context("timing a copy"))?;
    let (progress, mut peers, mut cases) = (output::progress(chosen.len()), None, Vec::new());
    for workload in &chosen {
        progress.set_message(workload.name.clone());
        if workload.needs_group && peers.is_none() {
            peers = Some(Peers::start(target, &device, place, effort).map(|(peers, group)| {
                setup.group = Some(group);
                peers
            }));
        }
        let outcome = match &mut peers {
            Some(Err(cause)) => Err(format!("the ranks could not connect: {cause}")),
            ready => {
                ready.iter_mut().flatten().for_each(|peers| peers.announce(&workload.name));
                // A failure ends the group, so the next case gets a new one.
                let outcome = effort.measure(workload, &setup).map_err(|error| error.to_string());
                outcome.inspect_err(|_| (*ready, setup.group) = (None, None))
            }
        };
        cases.push(Row::new(&workload.name, outcome, copy_bytes_per_second));
        progress.inc(1);
    }
    drop(progress);
    if let Some(Ok(peers)) = peers {
        peers.dismiss(setup.group);
    }
    let passed = cases.iter().all(|row| row.seconds.is_some());
    let report = Report { device: device.identity(), ranks, passed, copy_bytes_per_second, cases };
    printer.print(&report, || report.to_string())?;
    Ok(output::exit_code(passed))
}

impl Effort {
    fn setup(self, device: &Device, place: Place, group: Option<Group>) -> Setup {
        Setup { context: Context::new(device), bytes: i64::from(self.size) << 20, place, group }
    }

    fn copy_bandwidth(self, setup: &Setup) -> client::Result<f64> {
        let (context, bytes) = (&setup.context, setup.bytes as usize);
        let (from, to) = (Tensor::of_values(context, DType::U8, &[setup.bytes], &[1.0])?, Buffer::new(context, bytes)?);
        let copy = || to.queue_copy(context, 0, from.buffer(), 0..bytes);
        Ok(2.0 * bytes as f64 / timing::median(self.time, context, None, copy)?)
    }

    fn measure(self, workload: &Workload, setup: &Setup) -> client::Result<Measurement> {
        let (context, group) = (&setup.context, setup.group.as_ref());
        // A rank that cannot make its call must not leave the others waiting for it.
        let work = (workload.build)(setup).inspect_err(|_| drop(group.map(Group::abort)))?;
        let call = Op::find(workload.op)?.prepare(&work.values)?;
        let tally = Tally::start(context.device())?;
        let seconds = timing::median(self.time, context, group, || call.run(context).map(drop))?;
        Ok(Measurement { description: work.size, taken: tally.route(group)?, seconds, bytes: work.bytes })
    }
}

impl Row {
    fn new(name: &str, outcome: Result<Measurement, String>, copy_bytes_per_second: f64) -> Self {
        match outcome {
            Ok(Measurement { description, taken, seconds, bytes }) => Self {
                name: name.into(),
                result: taken.name(),
                message: if let Taken::Fallback(reason) = taken { Some(reason) } else { None },
                description: Some(description),
                seconds: Some(seconds),
                bytes: Some(bytes),
                share_of_copy: Some(bytes as f64 / seconds / copy_bytes_per_second),
            },
            Err(message) => Self { name: name.into(), result: "failed", message: Some(message), ..Self::default() },
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut table = Table::new(&["case", "size", "result", ">microseconds", ">gb/s", ">of copy"]);
        for Row { name, result, description, seconds, share_of_copy, .. } in &self.cases {
            let share = share_of_copy.filter(|&share| share > 0.0);
            let [time, bandwidth, share] = [
                seconds.map(|seconds| format!("{:.1}", seconds * 1e6)),
                share.map(|share| format!("{:.2}", share * self.copy_bytes_per_second / 1e9)),
                share.map(|share| format!("{:.0}%", 100.0 * share)),
            ]
            .map(|figure| figure.unwrap_or("-".into()));
            table.row(&[name, &description.as_deref().unwrap_or_default(), result, &time, &bandwidth, &share]);
        }
        let (device, copy) = (&self.device.name, self.copy_bytes_per_second / 1e9);
        write!(formatter, "{device} copies at {copy:.1} GB/s, read plus written.\n\n{table}")?;
        let mut failures = self.cases.iter().filter(|row| row.seconds.is_none());
        failures.try_for_each(|Row { name, message, .. }| {
            writeln!(formatter, "\nFAILED {name}\n  {}", message.as_deref().unwrap_or_default())
        })
    }
}
