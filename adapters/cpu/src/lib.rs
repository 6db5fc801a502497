//! The embedded adapter: host memory, SIMD kernels and the shared-memory transport.

mod batch_norm;
mod device;
mod embedding;
mod order;
mod primitives;
mod shm;
mod simd;
mod threads;

use opdock_sdk::{Registrar, Result};

/// The adapter's entry. It is not exported, or an adapter loaded with `RTLD_GLOBAL` could take its place.
pub fn register(registrar: &mut Registrar) -> Result {
    threads::watch_for_fork();
    device::register(registrar)?;
    batch_norm::register(registrar)?;
    shm::register(registrar)?;
    embedding::register(registrar)?;
    primitives::register(registrar)?;
    order::register(registrar)?;
    Ok(())
}
