//! The `opdock` tool, a client of the C ABI.

mod check;
mod client;
mod info;
mod output;
mod ranks;
mod replay;
mod run;

use clap::{Parser, Subcommand};
use std::process::ExitCode;

/// What a subcommand gives: its exit code, or a failure to print.
type Outcome = Result<ExitCode, Box<dyn std::error::Error>>;

/// Launches ranks, and makes, checks and measures opdock adapters.
#[derive(Parser)]
#[command(name = "opdock", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Replay(replay::Arguments),
    Run(run::Arguments),
    Info(info::Arguments),
    Check(check::Arguments),
    #[command(hide = true)]
    CheckWorker(check::worker::Arguments),
}

fn main() -> ExitCode {
    let outcome = match Arguments::parse().command {
        Command::Replay(arguments) => replay::main(arguments),
        Command::Run(arguments) => run::main(arguments),
        Command::Info(arguments) => info::main(arguments),
        Command::Check(arguments) => check::main(arguments),
        Command::CheckWorker(arguments) => check::worker::main(arguments),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("opdock: {error}");
        ExitCode::FAILURE
    })
}
