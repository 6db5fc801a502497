//! `opdock replay`: runs a captured call again.

use crate::Outcome;
use crate::client::{Device, Replay};
use crate::output::Printer;
use std::path::PathBuf;
use std::process::ExitCode;

/// Runs a call that OPDOCK_CAPTURE saved, and compares its results with those that the host gave.
///
/// Exits with 1 if they differ, or if the file is damaged. OPDOCK_COMPARE_TOLERANCE sets the tolerance.
#[derive(clap::Args)]
pub struct Arguments {
    /// The capture, a .safetensors file
    file: PathBuf,

    /// Where to run it [default: the device it was captured on]
    #[arg(long, value_name = "DEVICE_OR_ADAPTER_PATH")]
    device: Option<String>,

    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub fn main(arguments: Arguments) -> Outcome {
    let printer = Printer::new(arguments.json)?;
    let device = arguments.device.as_deref().map(Device::open).transpose()?;
    let replay = Replay::run(&arguments.file, device.as_ref())?;
    let Replay { op, device, route, difference } = &replay;
    printer.print(&replay, || match difference {
        Some(difference) => format!("{op} on {device} ({route}) differs from the host: {difference}\n"),
        None => format!("{op} on {device} ({route}) matches the host\n"),
    })?;
    Ok(if difference.is_some() { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}
