//! Starts more processes of this tool, as the ranks of a group.

use crate::client::Place;
use crate::run::die_with_parent;
use std::process::Command;

/// A hidden `subcommand` whose first arguments are a `Place`. The process never outlives this one.
pub fn command(subcommand: &str, place: Place) -> std::io::Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.arg(subcommand).args([place.job, place.rank as u64, place.ranks as u64].map(|number| number.to_string()));
    die_with_parent(&mut command);
    Ok(command)
}
