//! The `opdock` tool, a client of the C ABI.

mod bench;
mod check;
mod client;
mod info;
mod new;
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
    New(new::Arguments),
    Info(info::Arguments),
    Check(check::Arguments),
    Bench(bench::Arguments),
    #[command(hide = true)]
    CheckWorker(check::worker::Arguments),
    #[command(hide = true)]
    BenchRank(bench::RankArguments),
}

fn main() -> ExitCode {
    let outcome = match Arguments::parse().command {
        Command::Replay(arguments) => replay::main(arguments),
        Command::Run(arguments) => run::main(arguments),
        Command::New(arguments) => new::main(arguments),
        Command::Info(arguments) => info::main(arguments),
        Command::Check(arguments) => check::main(arguments),
        Command::Bench(arguments) => bench::main(arguments),
        Command::CheckWorker(arguments) => check::worker::main(arguments),
        Command::BenchRank(arguments) => bench::rank_main(arguments),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("opdock: {error}");
        ExitCode::FAILURE
    })
}
