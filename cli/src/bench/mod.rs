//! `opdock bench`: each operator's time and bandwidth, beside the device's own copy.

mod timing;
mod workloads;

use crate::client::{self, Buffer, Context, Device, Group, Op, Place, Table, Taken, Tally};
use crate::output::{self, Patterns, Printer};
use crate::{Outcome, ranks};
use serde::Serialize;
use std::fmt;
use std::process::{Child, ExitCode};
use timing::Timer;
use workloads::{Setup, Workload};

const GROUP_TIMEOUT_SECONDS: f64 = 120.0;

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
  opdock bench ./libopdock_acme.so --case 'batch_norm_*/f32' --mebibytes 256")]
pub struct Arguments {
    /// A device such as `sim` or `cuda:1`, or the path of an adapter, which means its first device
    #[arg(value_name = "DEVICE_OR_ADAPTER_PATH")]
    target: String,

    /// Run only the cases that match. Patterns may hold * and ?, and one that starts with - excludes
    #[arg(long = "case", value_name = "PATTERNS", allow_hyphen_values = true)]
    cases: Option<Patterns>,

    /// The size of each case's main tensor or looked-up rows, and of the copy. Make it larger than the device's caches
    #[arg(long, default_value_t = 64, value_parser = clap::value_parser!(u32).range(1..=4096))]
    mebibytes: u32,

    /// Roughly how long to spend timing each case
    #[arg(long, default_value_t = 200, value_parser = clap::value_parser!(u32).range(1..=60_000))]
    milliseconds: u32,

    /// Processes for the collectives. Each takes its own device of the kind, as far as they go round
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u32).range(2..=16))]
    ranks: u32,

    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
}

/// A rank other than the first, which makes the same calls and reports nothing.
#[derive(clap::Args)]
pub struct RankArguments {
    #[command(flatten)]
    place: Place,
    #[command(flatten)]
    arguments: Arguments,
}

#[derive(Serialize)]
struct Report {
    device: String,
    description: String,
    ranks: u32,
    copy_bytes_per_second: f64,
    cases: Vec<Row>,
}

#[derive(Serialize)]
struct Row {
    name: String,
    #[serde(flatten)]
    measurement: Option<Measurement>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

#[derive(Serialize)]
struct Measurement {
    size: String,
    route: &'static str,
    seconds: f64,
    bytes: usize,
    share_of_copy: f64,
}

impl Arguments {
    fn chosen(&self) -> Result<Vec<Workload>, String> {
        let mut all = workloads::all();
        if let Some(patterns) = &self.cases {
            if let Some(unused) = patterns.unused(all.iter().map(|workload| workload.name.as_str())) {
                return Err(format!("no case matches --case '{unused}'; each starts with the name of an operator"));
            }
            all.retain(|workload| patterns.matches(&workload.name));
        }
        Ok(all)
    }

    fn setup(&self, device: &Device, place: Place) -> (Setup, Timer) {
        let setup = Setup { context: Context::new(device), bytes: i64::from(self.mebibytes) << 20, place, group: None };
        (setup, Timer { seconds: f64::from(self.milliseconds) / 1e3 })
    }
}

pub fn main(arguments: Arguments) -> Outcome {
    let printer = Printer::new(arguments.json)?;
    client::silence_warnings()?;
    let (chosen, device) = (arguments.chosen()?, Device::open(&arguments.target)?);
    let place = Place { job: fastrand::u64(..), rank: 0, ranks: arguments.ranks as usize };
    let (mut setup, timer) = arguments.setup(&device, place);
    let copy_bytes_per_second = copy_bandwidth(&setup, timer)?;
    let (progress, mut peers, mut cases) = (output::progress(chosen.len()), Vec::new(), Vec::new());
    for workload in &chosen {
        progress.set_message(workload.name.clone());
        if workload.needs_group && setup.group.is_none() {
            peers = start_peers(place)?;
            setup.group = Some(Group::join(&device, place, "bench", GROUP_TIMEOUT_SECONDS)?);
        }
        let outcome = measure(workload, &setup, timer, copy_bytes_per_second);
        let error = outcome.as_ref().err().map(ToString::to_string);
        cases.push(Row { name: workload.name.clone(), measurement: outcome.ok(), error });
        progress.inc(1);
    }
    drop((progress, setup));
    peers.iter_mut().try_for_each(|peer| peer.wait().map(drop))?;
    let Device { name, description, .. } = device;
    let report = Report { device: name, description, ranks: arguments.ranks, copy_bytes_per_second, cases };
    printer.print(&report, || report.to_string())?;
    Ok(if report.cases.iter().any(|row| row.error.is_some()) { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

fn start_peers(place: Place) -> std::io::Result<Vec<Child>> {
    let start = |rank| {
        let own_arguments = std::env::args_os().skip(2);
        ranks::command("bench-rank", Place { rank, ..place })?.args(own_arguments).spawn()
    };
    (1..place.ranks).map(start).collect()
}

pub fn rank_main(RankArguments { place, arguments }: RankArguments) -> Outcome {
    client::silence_warnings()?;
    let device = Device::open(&arguments.target)?.for_rank(place.rank)?;
    let (mut setup, timer) = arguments.setup(&device, place);
    setup.group = Some(Group::join(&device, place, "bench", GROUP_TIMEOUT_SECONDS)?);
    for workload in arguments.chosen()?.iter().filter(|workload| workload.needs_group) {
        measure(workload, &setup, timer, 1.0).map_err(|error| error.context(format_args!("rank {}", place.rank)))?;
    }
    Ok(ExitCode::SUCCESS)
}

fn copy_bandwidth(setup: &Setup, timer: Timer) -> client::Result<f64> {
    let (context, bytes) = (&setup.context, setup.bytes as usize);
    let (from, to) = (Buffer::holding(context, &vec![1; bytes])?, Buffer::new(context, bytes)?);
    Ok(2.0 * bytes as f64 / timer.median(context, None, || to.queue_copy(context, 0, &from, 0..bytes))?)
}

fn measure(workload: &Workload, setup: &Setup, timer: Timer, copy_bandwidth: f64) -> client::Result<Measurement> {
    let (context, group) = (&setup.context, setup.group.as_ref());
    // A rank that cannot make its call must not leave the others waiting for it.
    let work = (workload.build)(setup).inspect_err(|_| drop(group.map(Group::abort)))?;
    let call = Op::find(workload.op)?.prepare(&work.values)?;
    let tally = Tally::start(context.device())?;
    let seconds = timer.median(context, group, || call.run(context).map(drop))?;
    let route = match tally.route(group)? {
        Taken::Native => "native",
        Taken::Composite => "composite",
        Taken::Fallback(_) => "fallback",
    };
    let share_of_copy = work.bytes as f64 / seconds / copy_bandwidth;
    Ok(Measurement { size: work.size, route, seconds, bytes: work.bytes, share_of_copy })
}

impl fmt::Display for Report {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut table = Table::new(&["case", "size", "route", ">microseconds", ">gb/s", ">of copy"]);
        for Row { name, measurement, .. } in &self.cases {
            let Some(Measurement { size, route, seconds, bytes, share_of_copy }) = measurement else {
                table.row(&[name, &"", &"failed", &"-", &"-", &"-"]);
                continue;
            };
            let figure = |text: String| if *bytes == 0 { "-".into() } else { text };
            let bandwidth = figure(format!("{:.2}", *bytes as f64 / seconds / 1e9));
            let share = figure(format!("{:.0}%", 100.0 * share_of_copy));
            table.row(&[name, size, route, &format!("{:.1}", seconds * 1e6), &bandwidth, &share]);
        }
        writeln!(
            formatter,
            "{} copies at {:.1} GB/s, read plus written.\n",
            self.device,
            self.copy_bytes_per_second / 1e9
        )?;
        write!(formatter, "{table}")?;
        let mut failures = self.cases.iter().filter_map(|row| Some((&row.name, row.error.as_ref()?)));
        failures.try_for_each(|(name, error)| writeln!(formatter, "\nFAILED {name}\n  {error}"))
    }
}
