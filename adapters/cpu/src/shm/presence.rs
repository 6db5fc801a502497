//! Which ranks are still alive.
//!
//! Each rank holds a POSIX record lock on its own byte of the segment's file, which the kernel drops when the process
//! ends. A forked child does not inherit the lock, as it would a socket. Unlike a pidfd, it needs no recent kernel, no
//! common pid namespace and no descriptor for each peer.

use opdock_sdk::{Error, Result};
use std::cell::Cell;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};

/// The ranks of one group that are threads of this process. Closing any descriptor of a file drops all the process's
/// locks on it, so they keep each other's open.
type Housemates = Mutex<Vec<(usize, File)>>;

type Groups = Vec<(u128, Weak<Housemates>)>;

static GROUPS: Mutex<Groups> = Mutex::new(Vec::new());

fn groups() -> MutexGuard<'static, Groups> {
    GROUPS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Holds the list across `fork`, or a child could inherit it locked by a thread that is joining a group.
pub fn protect_from_fork() -> Result {
    thread_local!(static HELD: Cell<Option<MutexGuard<'static, Groups>>> = const { Cell::new(None) });
    extern "C" fn hold() {
        _ = HELD.try_with(|held| held.set(Some(groups())));
    }
    extern "C" fn let_go() {
        _ = HELD.try_with(Cell::take);
    }
    static CODE: OnceLock<i32> = OnceLock::new();
    // SAFETY: the library is never unloaded, so the handlers stay valid.
    match *CODE.get_or_init(|| unsafe { libc::pthread_atfork(Some(hold), Some(let_go), Some(let_go)) }) {
        0 => Ok(()),
        code => Err(Error::system("pthread_atfork", io::Error::from_raw_os_error(code))),
    }
}

pub struct Presence {
    descriptor: RawFd,
    housemates: Arc<Housemates>,
}

impl Presence {
    /// Shows `rank` as alive in the group that `token` identifies.
    pub fn announce(file: File, token: u128, rank: usize) -> Result<Self> {
        let presence = Self { descriptor: file.as_raw_fd(), housemates: housemates(token) };
        presence.housemates.lock().unwrap_or_else(PoisonError::into_inner).push((rank, file));
        presence.lock(libc::F_SETLK, rank).map_err(|cause| Error::system("cannot lock the shared memory", cause))?;
        Ok(presence)
    }

    pub fn has_ended(&self, rank: usize) -> bool {
        // A process does not see its own locks.
        self.lock(libc::F_GETLK, rank).is_ok_and(|holder| i32::from(holder.l_type) == libc::F_UNLCK)
            && self.housemates.lock().unwrap_or_else(PoisonError::into_inner).iter().all(|mate| mate.0 != rank)
    }

    fn lock(&self, command: i32, rank: usize) -> io::Result<libc::flock> {
        let (l_type, l_whence) = (libc::F_WRLCK as i16, libc::SEEK_SET as i16);
        let mut lock = libc::flock { l_type, l_whence, l_start: rank as libc::off_t, l_len: 1, l_pid: 0 };
        // SAFETY: `housemates` keeps the descriptor open, and both commands take a `flock`.
        match unsafe { libc::fcntl(self.descriptor, command, &mut lock) } {
            0 => Ok(lock),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

fn housemates(token: u128) -> Arc<Housemates> {
    let mut groups = groups();
    groups.retain(|group| group.1.strong_count() > 0);
    groups.iter().find(|group| group.0 == token).and_then(|group| group.1.upgrade()).unwrap_or_else(|| {
        let housemates = Arc::default();
        groups.push((token, Arc::downgrade(&housemates)));
        housemates
    })
}
