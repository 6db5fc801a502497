//! A timeout that one thread may change while another waits.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

pub struct Timeout {
    nanoseconds: AtomicU64,
}

impl Timeout {
    pub fn new(timeout: Duration) -> Self {
        Self { nanoseconds: nanoseconds(timeout).into() }
    }

    pub fn get(&self) -> Duration {
        Duration::from_nanos(self.nanoseconds.load(Relaxed))
    }

    pub fn set(&self, timeout: Duration) {
        self.nanoseconds.store(nanoseconds(timeout), Relaxed);
    }
}

fn nanoseconds(timeout: Duration) -> u64 {
    timeout.as_nanos().try_into().unwrap_or(u64::MAX)
}
