//! Splits the launcher in two, since a process that is killed outright cannot clean up after itself.
//!
//! The user sees the outer process, which only passes on signals. The inner one supervises the ranks. Whichever of
//! the two is killed, the other kills every process of the job.

use super::processes;
use super::signals::Signals;
use libc::{SIGCHLD, SIGSTOP, SIGTSTP};
use std::io;

/// Returns `None` in the supervisor. In the outer process it returns when the job is over, with the exit code.
pub fn split(signals: &Signals) -> io::Result<Option<u8>> {
    processes::adopt_orphans()?;
    // A shell leaves us children of its own with `exec`, or with `> >(tee log)`.
    let inherited = processes::children();
    let outer = std::process::id();
    // SAFETY: the launcher has one thread so far.
    let supervisor = unsafe { libc::fork() };
    if supervisor < 0 {
        return Err(io::Error::last_os_error());
    }
    if supervisor == 0 {
        processes::follow_parent(outer, super::signals::orphaned())?;
        // Out of the terminal's foreground group, so that it gets each signal once, and may still write there.
        // SAFETY: these only set attributes of the process.
        unsafe {
            libc::setpgid(0, 0);
            libc::signal(libc::SIGTTOU, libc::SIG_IGN);
        }
        return processes::adopt_orphans().map(|()| None);
    }
    loop {
        match signals.next(None) {
            Some(SIGCHLD) => {
                if let Some((_, status)) = std::iter::from_fn(|| processes::reap(false)).find(|it| it.0 == supervisor) {
                    processes::kill_descendants(&inherited);
                    return Ok(Some(processes::exit_code(status)));
                }
            }
            // SAFETY: the supervisor has not been reaped, and SIGSTOP does what SIGTSTP would have done.
            Some(signal) => unsafe {
                libc::kill(supervisor, signal);
                if signal == SIGTSTP {
                    libc::raise(SIGSTOP);
                }
            },
            None => {}
        }
    }
}
