//! Keeps hold of every process that a job starts, so that none outlives it.

use super::signals::Signals;
use libc::{c_int, pid_t};
use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};

fn succeeded(result: c_int) -> io::Result<()> {
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// Makes the launcher the parent of any descendant whose own parent exits.
pub fn adopt_orphans() -> io::Result<()> {
    // SAFETY: this only sets an attribute of the process.
    succeeded(unsafe { libc::prctl(libc::PR_SET_CHILD_SUBREAPER, 1 as libc::c_ulong) })
}

/// Asks for `signal` when `parent` exits, and fails if it has already.
pub fn follow_parent(parent: u32, signal: c_int) -> io::Result<()> {
    // SAFETY: this only sets an attribute of the process.
    succeeded(unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, signal as libc::c_ulong) })?;
    if std::os::unix::process::parent_id() == parent { Ok(()) } else { Err(io::ErrorKind::Interrupted.into()) }
}

/// As a shell reports it.
pub fn exit_code(status: ExitStatus) -> u8 {
    status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or_default()) as u8
}

/// Has a child killed if this process is.
pub fn die_with_parent(command: &mut Command) {
    let launcher = std::process::id();
    let prepare = move || follow_parent(launcher, libc::SIGKILL);
    // SAFETY: between fork and exec the closure makes only system calls, and allocates nothing.
    unsafe { command.pre_exec(prepare) };
}

/// Gives a rank a process group of its own, and has it killed if the launcher is.
pub fn tie_to_launcher(command: &mut Command, signals: Signals) {
    die_with_parent(command);
    // SAFETY: between fork and exec the closure makes only a system call.
    unsafe { command.process_group(0).pre_exec(move || signals.unblock()) };
}

/// Signals a rank and whatever it has started. The rank must not have been reaped.
pub fn signal_rank(rank: pid_t, signal: c_int) {
    // SAFETY: an unreaped child's number cannot belong to another process. It may have left its group.
    unsafe {
        if libc::getpgid(rank) != rank {
            libc::kill(rank, signal);
        }
        libc::killpg(rank, signal);
    }
}

/// A child that has exited, if any; with `wait`, `None` means that no child is left.
pub fn reap(wait: bool) -> Option<(pid_t, ExitStatus)> {
    let mut status = 0;
    // SAFETY: the status is writable.
    let child = unsafe { libc::waitpid(-1, &mut status, if wait { 0 } else { libc::WNOHANG }) };
    (child > 0).then(|| (child, ExitStatus::from_raw(status)))
}

/// Kills every descendant but `spared`. Those of a killed child become our children, so this repeats.
pub fn kill_descendants(spared: &[pid_t]) {
    loop {
        let mut children = children();
        children.retain(|child| !spared.contains(child));
        // SAFETY: an unreaped child's number cannot belong to another process.
        let killed = children.iter().filter(|&&child| unsafe { libc::kill(child, libc::SIGKILL) } == 0).count();
        if (0..killed).filter_map(|_| reap(true)).count() == 0 {
            return;
        }
    }
}

pub fn children() -> Vec<pid_t> {
    let launcher = format!("\nPPid:\t{}\n", std::process::id());
    let child = |entry: std::fs::DirEntry| {
        let pid = entry.file_name().to_str()?.parse().ok()?;
        String::from_utf8_lossy(&std::fs::read(entry.path().join("status")).ok()?).contains(&launcher).then_some(pid)
    };
    std::fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(child).collect()
}
