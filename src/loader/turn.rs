//! Lets one thread at a time load adapters.
//!
//! A mutex would hang a callback that loads an adapter, and a child forked during a load. Holding one across `fork` is
//! no cure: a driver that calls `pthread_atfork` as it loads would deadlock with the forking thread.

use opdock_sdk::{Error, Result, ensure};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

/// The process and the thread that are loading, or 0.
static LOADING: AtomicU64 = AtomicU64::new(0);

fn this_thread() -> u64 {
    // SAFETY: it has no preconditions.
    u64::from(std::process::id()) << 32 | unsafe { libc::gettid() } as u64
}

pub struct Turn(());

impl Turn {
    pub fn take() -> Result<Self> {
        let me = this_thread();
        while let Err(other) = LOADING.compare_exchange(0, me, Ordering::Acquire, Ordering::Relaxed) {
            ensure!(other != me, "a callback cannot load an adapter while one is loading");
            if other >> 32 != me >> 32 {
                return Err(Error::unsupported("this process was forked while adapters were loading"));
            }
            std::thread::sleep(Duration::from_micros(200));
        }
        Ok(Self(()))
    }

    pub fn is_this_threads() -> bool {
        LOADING.load(Ordering::Relaxed) == this_thread()
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        LOADING.store(0, Ordering::Release);
    }
}
