//! The dispatcher behind `include/opdock.h`. Rust programs use it through [`capi`] too.

mod args;
pub mod capi;
mod context;
mod debug;
mod device;
mod dispatch;
mod environment;
mod fallback;
mod fork;
mod group;
mod loader;
mod log;
mod metrics;
mod op;
mod ops;
mod redirect;
mod registrar;
mod registry;
mod schema;
mod stream;
mod validate;

/// For `opdock run`, which defers to a launcher that has already placed it.
pub use group::Place;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// A caught panic has been reported already, and must not make later calls panic too.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
