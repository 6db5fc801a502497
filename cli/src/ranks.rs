//! Starts more processes of this tool, as the ranks of a group.

use crate::client::Place;
use crate::run::die_with_parent;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};

/// Starts a hidden `subcommand`, whose first arguments are a `Place`. The process never outlives this one.
/// The two talk over a socket, since an adapter may print to standard output.
pub fn spawn(subcommand: &str, place: Place, arguments: &[&str]) -> io::Result<(Child, UnixStream)> {
    let (mut command, (ours, theirs)) = (Command::new(std::env::current_exe()?), UnixStream::pair()?);
    command.arg(subcommand).args([place.job, place.rank as u64, place.ranks as u64].map(|number| number.to_string()));
    die_with_parent(&mut command);
    Ok((command.args(arguments).stdin(OwnedFd::from(theirs)).spawn()?, ours))
}

/// In such a process, its end of the socket.
pub fn socket() -> io::Result<UnixStream> {
    io::stdin().as_fd().try_clone_to_owned().map(UnixStream::from)
}
