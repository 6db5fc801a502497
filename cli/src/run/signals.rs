//! Signals as events to wait for, so that the launcher needs no handlers.

use libc::{SIGCHLD, SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2, c_int, sigset_t};
use std::io;
use std::ptr::{from_ref, null, null_mut};
use std::time::Duration;

/// Signals that end the job. The others are only passed on.
pub const ENDING: [c_int; 4] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM];

/// Tells the supervisor that the outer process has been killed.
pub fn orphaned() -> c_int {
    libc::SIGRTMIN()
}

#[derive(Clone, Copy)]
pub struct Signals(sigset_t);

impl Signals {
    /// Blocks the signals. Call this before starting any thread.
    pub fn take_over() -> io::Result<Self> {
        // SAFETY: the set is initialised by `sigemptyset`, and no handler is installed.
        unsafe {
            let mut set = std::mem::zeroed();
            libc::sigemptyset(&mut set);
            // An inherited SIG_IGN would make the kernel reap the ranks and lose their exit codes.
            libc::signal(SIGCHLD, libc::SIG_DFL);
            for signal in ENDING.into_iter().chain([SIGCHLD, SIGCONT, SIGTSTP, SIGUSR1, SIGUSR2, orphaned()]) {
                let mut action: libc::sigaction = std::mem::zeroed();
                libc::sigaction(signal, null(), &mut action);
                // `nohup` means what it says.
                if signal != SIGHUP || action.sa_sigaction != libc::SIG_IGN {
                    libc::sigaddset(&mut set, signal);
                }
            }
            Self(set).set_mask(libc::SIG_BLOCK).map(|()| Self(set))
        }
    }

    /// Gives a forked child its signals back.
    pub fn unblock(&self) -> io::Result<()> {
        self.set_mask(libc::SIG_UNBLOCK)
    }

    fn set_mask(&self, how: c_int) -> io::Result<()> {
        // SAFETY: the set is initialised.
        if unsafe { libc::sigprocmask(how, &self.0, null_mut()) } == 0 {
            Ok(())
        } else {
            Err(io::Error::last_os_error())
        }
    }

    /// The next signal, or `None` if the wait ended without one.
    pub fn next(&self, limit: Option<Duration>) -> Option<c_int> {
        let limit = limit.map(|it| libc::timespec { tv_sec: it.as_secs() as _, tv_nsec: it.subsec_nanos().into() });
        // SAFETY: the set is initialised, and the limit is NULL or a time.
        let signal = unsafe { libc::sigtimedwait(&self.0, null_mut(), limit.as_ref().map_or(null(), from_ref)) };
        (signal > 0).then_some(signal)
    }
}

/// Such as `signal 9 (Killed)`.
pub fn describe(signal: c_int) -> String {
    // SAFETY: `strsignal` always gives C text, which is copied at once.
    format!("signal {signal} ({})", unsafe { std::ffi::CStr::from_ptr(libc::strsignal(signal)) }.to_string_lossy())
}
