//! `opdock check`: the conformance suite. This process never loads an adapter; its workers do.

mod cases;
mod junit;
mod reference;
mod report;
mod requirement;
mod runner;
mod session;
mod team;
mod trial;
mod verdict;
pub mod worker;

use crate::Outcome;
use crate::options::{self, Pattern, Selection};
use crate::output::{self, Printer};
use report::Report;
use requirement::{Failure, Requirement};
use runner::Runner;
use std::fs::File;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};
use verdict::Verdict;

const DEFAULT_RANKS: u32 = 3;
const DEFAULT_TIMEOUT: &str = "60";

/// Checks a device or an adapter against the numbered requirements
///
/// The cases cover memory, streams and events, every built-in operator against an f64 reference, collectives on ranks
/// that it starts itself, and a short training run. They run in other processes, so a crash or a hang fails one case
/// and the run goes on. A case that fell back to the host is counted apart: it never passes as native.
///
/// The exit code is 1 if a case fails.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  opdock check sim
  opdock check ./libopdock_acme.so --case 'batch_norm_*/f32/*'
  opdock check acme:1 --require-native 'batch_norm_*' --junit report.xml")]
pub struct Arguments {
    #[command(flatten)]
    selection: Selection,

    /// Add the cases with tensors of more than 2^31 elements, which take 5 to 27 GiB of the device's memory
    #[arg(long)]
    huge: bool,

    /// Fail the matching cases if the host did their work
    #[arg(long, value_name = "PATTERNS", value_delimiter = ',', allow_hyphen_values = true)]
    require_native: Vec<Pattern>,

    /// Processes for the collectives. Each takes its own device of the kind, as far as they go round
    #[arg(short = 'n', long, value_name = "N", default_value_t = DEFAULT_RANKS)]
    #[arg(value_parser = clap::value_parser!(u32).range(2..=16))]
    ranks: u32,

    /// The time limit of one case
    #[arg(long, value_name = "SECONDS", default_value = DEFAULT_TIMEOUT, value_parser = options::seconds_above_zero)]
    timeout: Duration,

    /// Draw other test data
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,

    /// Print JSON instead of text
    #[arg(long)]
    json: bool,

    /// Also write a JUnit XML report, in which a fallback counts as skipped
    #[arg(long, value_name = "FILE", conflicts_with = "list")]
    junit: Option<PathBuf>,
}

pub fn main(arguments: Arguments) -> Outcome {
    let printer = Printer::new(arguments.json)?;
    let mut offered = cases::all();
    offered.retain(|case| arguments.huge || !cases::is_huge(&case.name));
    let names = Vec::from_iter(offered.iter().map(|case| case.name.as_str()));
    options::refuse_unused("--require-native", &arguments.require_native, &names)?;
    let chosen = arguments.selection.choose(names, |name| name)?;
    let Some(target) = arguments.selection.target() else {
        printer.list(&chosen)?;
        return Ok(ExitCode::SUCCESS);
    };
    let cannot_write =
        |cause| format!("cannot write {}: {cause}", arguments.junit.clone().unwrap_or_default().display());
    let junit_file = arguments.junit.as_ref().map(File::create).transpose().map_err(cannot_write)?;
    let to_run =
        Vec::from_iter(offered.iter().filter(|case| case.name == cases::LOAD || chosen.contains(&&*case.name)));
    let report = run(&arguments, target, &to_run).map_err(|cause| format!("cannot start a worker: {cause}"))?;
    // Whichever of the two cannot be written, the other still has the results.
    let written = junit_file.map(|file| junit::write(&report, file)).transpose();
    printer.print(&report.to_json(), || report.to_string())?;
    written.map_err(cannot_write)?;
    Ok(output::exit_code(!report.has_failures()))
}

fn run(arguments: &Arguments, target: &str, cases: &[&cases::Case]) -> std::io::Result<Report> {
    let (mut report, mut runner) = (Report::new(target, arguments), Runner::new(arguments, target));
    let progress = output::progress(cases.len());
    for case in cases {
        progress.set_message(case.name.clone());
        let start = Instant::now();
        let verdict = arguments.judge(&case.name, runner.run(case)?);
        let command = arguments.command_for(target, &case.name, &verdict);
        let (name, seconds) = (case.name.clone(), start.elapsed().as_secs_f64());
        report.records.push(report::Record { name, verdict, seconds, command });
        if runner.device.is_none() {
            break;
        }
        progress.set_prefix(report.failures_so_far());
        progress.inc(1);
    }
    report.device = runner.finish();
    Ok(report)
}

impl Arguments {
    fn judge(&self, name: &str, verdict: Verdict) -> Verdict {
        match verdict {
            Verdict::Fallback(reason) if options::matches(&self.require_native, name) => {
                Verdict::Failed(Requirement::Native.fail(reason))
            }
            verdict => verdict,
        }
    }

    /// The command that repeats one case.
    fn command_for(&self, target: &str, name: &str, verdict: &Verdict) -> String {
        let program = std::env::args_os().next().unwrap_or_default().to_string_lossy().into_owned();
        let mut words = vec![program, "check".into(), target.into(), "--case".into(), name.into()];
        let was_not_native = matches!(verdict, Verdict::Failed(Failure { requirement: Requirement::Native, .. }));
        let options = [
            ("--require-native", was_not_native.then(|| name.to_string())),
            ("--ranks", (self.ranks != DEFAULT_RANKS).then(|| self.ranks.to_string())),
            ("--timeout", Some(self.timeout.as_secs_f64().to_string()).filter(|it| it != DEFAULT_TIMEOUT)),
            ("--seed", (self.seed != 0).then(|| self.seed.to_string())),
        ];
        words.extend(options.into_iter().filter_map(|(option, value)| Some([option.into(), value?])).flatten());
        words.extend(cases::is_huge(name).then(|| "--huge".into()));
        if target.starts_with('-') {
            let target = words.remove(2);
            words.extend(["--".into(), target]);
        }
        shlex::try_join(words.iter().map(String::as_str)).expect("arguments hold no NUL")
    }
}
