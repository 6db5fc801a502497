//! The built-in operators: what makes a call valid, and the composites. No kernel lives here.

mod batch_norm;
mod collectives;
mod embedding;
mod expect;
mod moments_from_stats;

use opdock_sdk::{Registrar, Result, composite, ops};

/// The built-in operators are registered like any adapter's, under this name.
pub const ADAPTER_NAME: &str = "opdock";

pub fn register(registrar: &mut Registrar) -> Result {
    batch_norm::register(registrar)?;
    embedding::register(registrar)?;
    collectives::register(registrar)?;
    moments_from_stats::register(registrar)?;
    registrar.composite::<ops::SyncBatchNormForward>(composite::sync_batch_norm_forward)?;
    registrar.composite::<ops::SyncBatchNormBackward>(composite::sync_batch_norm_backward)?;
    Ok(())
}

/// Sets `Op::own_fallback` where copying every tensor would cost too much.
pub fn attach_fallbacks() -> Result {
    embedding::attach_fallbacks()
}
