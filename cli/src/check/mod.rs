//! `opdock check`: the conformance suite. This process never loads an adapter; its workers do.

mod cases;
mod junit;
mod reference;
mod report;
mod requirement;
mod session;
mod team;
mod trial;
mod verdict;
pub mod worker;

use crate::Outcome;
use crate::output::{self, Patterns, Printer};
use cases::Case;
use report::Report;
use requirement::{Failure, Requirement};
use std::fs::File;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;
use team::Team;
use verdict::Verdict;

const LOAD_CASE: &str = "adapter/load";
const DEFAULT_RANKS: u32 = 3;
const DEFAULT_TIMEOUT: u32 = 60;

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
    /// A device such as `sim` or `cuda:1`, or the path of an adapter, which means its first device
    #[arg(value_name = "DEVICE_OR_ADAPTER_PATH", required_unless_present = "list")]
    target: Option<String>,

    /// Run only the cases that match. Patterns may hold * and ?, and one that starts with - excludes
    #[arg(long = "case", value_name = "PATTERNS", allow_hyphen_values = true)]
    cases: Option<Patterns>,

    /// Fail the matching cases if the host did their work
    #[arg(long, value_name = "PATTERNS", allow_hyphen_values = true)]
    require_native: Option<Patterns>,

    /// Processes for the collectives. Each takes its own device of the kind, as far as they go round
    #[arg(long, default_value_t = DEFAULT_RANKS, value_parser = clap::value_parser!(u32).range(2..=16))]
    ranks: u32,

    /// The time limit of one case
    #[arg(long, value_name = "SECONDS", default_value_t = DEFAULT_TIMEOUT)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    timeout: u32,

    /// Draw other test data
    #[arg(long, default_value_t = 0)]
    seed: u64,

    /// Print the names of the cases, and run nothing
    #[arg(long, conflicts_with = "junit")]
    list: bool,

    /// Print JSON instead of tables
    #[arg(long)]
    json: bool,

    /// Also write a JUnit XML report, in which a fallback counts as skipped
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
}

pub fn main(arguments: Arguments) -> Outcome {
    let printer = Printer::new(arguments.json)?;
    let is_chosen = |name: &str| arguments.cases.as_ref().is_none_or(|patterns| patterns.matches(name));
    let mut chosen = cases::all();
    let names = || chosen.iter().map(|case| case.name.as_str()).chain([LOAD_CASE]);
    for (option, patterns) in [("--case", &arguments.cases), ("--require-native", &arguments.require_native)] {
        if let Some(unused) = patterns.as_ref().and_then(|patterns| patterns.unused(names())) {
            return Err(format!("no case matches {option} '{unused}'; `opdock check --list` names them").into());
        }
    }
    chosen.retain(|case| is_chosen(&case.name));
    let Some(target) = arguments.target.as_deref().filter(|_| !arguments.list) else {
        let names: Vec<_> = chosen.iter().map(|case| case.name.as_str()).collect();
        printer.print(&names, || names.iter().map(|name| format!("{name}\n")).collect())?;
        return Ok(ExitCode::SUCCESS);
    };
    let create = |path: &PathBuf| File::create(path).map_err(|cause| format!("{}: {cause}", path.display()));
    let junit_file = arguments.junit.as_ref().map(create).transpose()?;
    let report = run(&arguments, target, &chosen)?;
    junit_file.map(|file| junit::write(&report, file)).transpose()?;
    printer.print(&report.to_json(), || report.to_string())?;
    Ok(if report.has_failures() { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

fn run(arguments: &Arguments, target: &str, cases: &[Case]) -> std::io::Result<Report> {
    let mut report = Report::new(target);
    let repeat = |name: &str, verdict: &Verdict| arguments.command_for(target, name, verdict);
    let (start, mut first) = (Instant::now(), Team::spawn(arguments, target, 1)?);
    let verdict = first.greet().map(|subject| report.subject = Some(subject));
    report.add(LOAD_CASE, verdict.map_or_else(Verdict::Failed, |()| Verdict::Native), start, repeat);
    if report.has_failures() {
        return Ok(report);
    }
    let progress = output::progress(cases.len());
    // One worker alone, and the ranks of a group.
    let mut teams = [Some(first), None];
    for case in cases {
        progress.set_message(case.name.clone());
        let (start, slot) = (Instant::now(), &mut teams[usize::from(case.needs_group)]);
        let ready = match slot.take() {
            Some(team) => Ok(team),
            None => {
                let ranks = if case.needs_group { arguments.ranks as usize } else { 1 };
                let mut team = Team::spawn(arguments, target, ranks)?;
                team.greet().map(|_| team)
            }
        };
        let verdict = ready.map_or_else(Verdict::Failed, |mut team| {
            let verdict = team.run(&case.name);
            *slot = is_fit_for_more(case, &verdict).then_some(team);
            verdict
        });
        report.add(&case.name, arguments.judge(&case.name, verdict), start, repeat);
        progress.set_prefix(report.failures_so_far());
        progress.inc(1);
    }
    teams.into_iter().flatten().for_each(Team::dismiss);
    Ok(report)
}

/// A device's error may be sticky, and the ranks of a group may no longer be in step.
fn is_fit_for_more(case: &Case, verdict: &Verdict) -> bool {
    use Requirement::*;
    match verdict {
        Verdict::Failed(Failure { requirement: NoCrash | NoHang | Succeeds | OutOfMemory | BadIndex, .. }) => false,
        Verdict::Failed(_) => !case.needs_group,
        _ => true,
    }
}

impl Arguments {
    fn judge(&self, name: &str, verdict: Verdict) -> Verdict {
        match verdict {
            Verdict::Fallback(reason) if self.require_native.as_ref().is_some_and(|it| it.matches(name)) => {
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
            ("--timeout", (self.timeout != DEFAULT_TIMEOUT).then(|| self.timeout.to_string())),
            ("--seed", (self.seed != 0).then(|| self.seed.to_string())),
        ];
        words.extend(options.into_iter().filter_map(|(option, value)| Some([option.into(), value?])).flatten());
        shlex::try_join(words.iter().map(String::as_str)).expect("arguments hold no NUL")
    }
}
