//! The subcommand: chooses the cases, runs them, and writes the reports.

use super::junit;
use super::report::{Record, Report};
use super::runner::Runner;
use super::settings::Settings;
use super::verdict::Verdict;
use crate::cases;
use crate::harness::{Case, Requirement, topic};
use crate::options::{CasePatterns, Selection};
use crate::output::{self, Outcome, Printer};
use std::ffi::OsStr;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Instant;

/// Checks a device or an adapter against the numbered requirements
///
/// The cases cover memory, streams and events, every built-in operator against an f64 reference, collectives on ranks
/// that it starts itself, and a short training run. They run in other processes, so a crash or a hang fails one case
/// and the run goes on. A case that fell back to the host is counted apart: it never passes as native.
///
/// On a device with the five primitives, an operator that is left to the library's composite gets only a few of its
/// cases, since a driver may take long to compile all their programs. With --case, every chosen case runs.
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
    #[arg(long, value_name = "PATTERNS", allow_hyphen_values = true)]
    require_native: Vec<String>,

    #[command(flatten)]
    settings: Settings,

    /// Print JSON instead of text
    #[arg(long)]
    json: bool,

    /// Also write a JUnit XML report, in which a fallback counts as skipped
    #[arg(long, value_name = "FILE", conflicts_with = "list")]
    junit: Option<PathBuf>,
}

pub fn main(arguments: Arguments) -> Outcome {
    let printer = Printer::new(arguments.json)?;
    let mut cases = cases::all().cases;
    cases.retain(|case| arguments.huge || !case.is_huge());
    let names = Vec::from_iter(cases.iter().map(|case| case.name.as_str()));
    let must_be_native = CasePatterns::parse("--require-native", &arguments.require_native, &names)?;
    let chosen = arguments.selection.choose(&names)?;
    let Some(target) = arguments.selection.target() else {
        printer.list(&chosen)?;
        return Ok(ExitCode::SUCCESS);
    };
    // A report that cannot be written is refused before the run, and not after it.
    let junit = match &arguments.junit {
        Some(path) => Some((path, File::create(path).map_err(|cause| cannot_write(path, cause))?)),
        None => None,
    };

    let is_to_run = |case: &&Case| case.name == cases::adapter::LOAD || chosen.contains(&case.name.as_str());
    let to_run = Vec::from_iter(cases.iter().filter(is_to_run));
    let report = run(target, arguments.settings, &to_run, !arguments.selection.has_patterns(), &must_be_native)
        .map_err(|cause| format!("cannot start a worker: {cause}"))?;

    // Whichever of the two cannot be written, the other still has the results.
    let written =
        junit.map_or(Ok(()), |(path, file)| junit::write(&report, file).map_err(|cause| cannot_write(path, cause)));
    printer.print(&report.to_json(), || report.to_string())?;
    written?;
    Ok(output::exit_code(!report.has_failures()))
}

/// Whether a case is one of the few that a composite always gets. They need much the same programs.
fn is_sample(cases: &[&Case], at: usize) -> bool {
    let name = &cases[at].name;
    let is_first_of_topic = at == 0 || topic(&cases[at - 1].name) != topic(name);
    is_first_of_topic || name.ends_with("/f32/contiguous") || name.ends_with("/f32/queued")
}

fn cannot_write(path: &Path, cause: std::io::Error) -> String {
    format!("cannot write {}: {cause}", path.display())
}

fn run(
    target: &OsStr,
    settings: Settings,
    cases: &[&Case],
    samples_composites: bool,
    must_be_native: &CasePatterns,
) -> std::io::Result<Report> {
    let mut report = Report::new(target, settings);
    let mut runner = Runner::new(target, settings);
    let progress = output::progress(cases.len());
    for (at, case) in cases.iter().enumerate() {
        progress.set_message(case.name.clone());
        let start = Instant::now();
        let mut verdict = runner.run(case, samples_composites && !is_sample(cases, at))?;
        let seconds = start.elapsed().as_secs_f64();
        let mut flags = vec!["--case", &case.name];
        if let Verdict::Fallback(reason) = &verdict
            && must_be_native.matches(&case.name)
        {
            verdict = Verdict::Failed(Requirement::Native.fail(reason));
            flags.extend(["--require-native", &case.name]);
        }
        if case.is_huge() {
            flags.push("--huge");
        }
        report.records.push(Record {
            name: case.name.clone(),
            verdict,
            seconds,
            command: settings.command(target, &flags),
        });
        if !runner.has_loaded_the_adapter() {
            break;
        }
        progress.set_prefix(format!("{} failed", report.failures().count()));
        progress.inc(1);
    }
    report.device = runner.finish();
    Ok(report)
}
