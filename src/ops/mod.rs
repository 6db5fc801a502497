//! The built-in operators: what makes a call valid, and the composites. No kernel lives here.

mod batch_norm;
mod batch_norm_composites;
mod collectives;
mod embedding;
mod expect;
mod layers;
mod order;
mod packed_collectives;
mod primitives;

use crate::dispatch::fallback::Fallback;
use opdock_sdk::{Registrar, Result, composite, ops};

pub use packed_collectives::run_packed;

/// The operators for which copying every tensor to the host would cost too much.
pub const OWN_FALLBACKS: &[Fallback] = embedding::FALLBACKS;

/// The built-in operators are registered like any adapter's.
pub fn register(registrar: &mut Registrar) -> Result {
    batch_norm::register(registrar)?;
    embedding::register(registrar)?;
    collectives::register(registrar)?;
    primitives::register(registrar)?;
    layers::register(registrar)?;
    order::register(registrar)?;
    batch_norm::register_fused(registrar)?;
    batch_norm_composites::register(registrar)?;
    registrar.composite::<ops::SyncBatchNormForward>(composite::sync_batch_norm_forward)?;
    registrar.composite::<ops::SyncBatchNormBackward>(composite::sync_batch_norm_backward)?;
    registrar.composite::<ops::FusedBatchNormForward>(composite::fused_batch_norm_forward)?;
    registrar.composite::<ops::FusedBatchNormBackward>(composite::fused_batch_norm_backward)?;
    Ok(())
}
