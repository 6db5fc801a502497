//! `opdock run`: starts the ranks of a job on this host and sees them all to their end.

mod attempt;
mod guardian;
mod output;
mod processes;
mod signals;

pub use processes::die_with_parent;

use crate::Outcome;
use attempt::{Attempt, Ending};
use signals::Signals;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

/// Starts ranks on this host, and stops the rest when one fails.
///
/// Each rank gets RANK, WORLD_SIZE, LOCAL_RANK, LOCAL_WORLD_SIZE, MASTER_ADDR, MASTER_PORT, OPDOCK_JOB_ID (new for
/// each attempt) and OPDOCK_RESTART_COUNT, and OMP_NUM_THREADS as its share of the processors unless that is set.
/// Rank 0 gets standard input, unless that is a terminal. Signals are passed on to every rank.
///
/// The exit code is that of the first rank to fail, or 128 plus the signal that ended it. Where torchrun, mpirun or
/// srun has already made this process one rank of several, COMMAND simply runs in its place.
#[derive(clap::Args)]
pub struct Arguments {
    /// How many ranks to start
    #[arg(short = 'n', long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=4096))]
    ranks: u32,

    /// Start each line of output with its rank
    #[arg(long)]
    label: bool,

    /// Start all ranks again after a failure, up to this many times
    #[arg(long, value_name = "N", default_value_t = 0)]
    max_restarts: u32,

    /// How long ranks may take to exit when asked to, before they are killed
    #[arg(long, value_name = "SECONDS", default_value_t = 5)]
    grace: u16,

    /// The program of each rank, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

impl Arguments {
    fn command(&self) -> Command {
        let mut command = Command::new(&self.command[0]);
        command.args(&self.command[1..]);
        command
    }

    fn cannot_start(&self, cause: std::io::Error) -> String {
        format!("cannot start {:?}: {cause}", self.command[0])
    }
}

/// The variable that shows an outer launcher to have made this process one rank of several, and that job's size.
/// A launcher that started a single task has left the ranks to us.
fn outer_job() -> Option<(&'static str, u32)> {
    const LAUNCHERS: [(&str, &str); 4] = [
        ("RANK", "WORLD_SIZE"),
        ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
        ("PMI_RANK", "PMI_SIZE"),
        ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ];
    LAUNCHERS.into_iter().find_map(|(rank, size)| {
        std::env::var_os(rank)?;
        Some((size, std::env::var(size).ok()?.parse().ok().filter(|&ranks| ranks > 1)?))
    })
}

pub fn main(arguments: Arguments) -> Outcome {
    if let Some((variable, size)) = outer_job() {
        if size != arguments.ranks {
            eprintln!("opdock run: already a rank of {variable}={size}, so -n {} is ignored", arguments.ranks);
        }
        return Err(arguments.cannot_start(arguments.command().exec()).into());
    }
    let signals = Signals::take_over()?;
    if let Some(code) = guardian::split(&signals)? {
        return Ok(code.into());
    }
    let mut restarts = 0;
    loop {
        match Attempt::run(&arguments, restarts, &signals)? {
            Ending::Failed(_) if restarts < arguments.max_restarts => restarts += 1,
            Ending::Failed(code) | Ending::Interrupted(code) => return Ok(code.into()),
            Ending::Succeeded => return Ok(ExitCode::SUCCESS),
        }
        eprintln!("opdock run: restart {restarts} of {}", arguments.max_restarts);
    }
}
