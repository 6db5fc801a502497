//! opdock's adapter for NVIDIA GPUs. It needs only the driver: the kernels are embedded as PTX.

mod batch_norm;
mod discovery;
mod driver;
mod embedding;
mod faults;
mod gpu;
mod launch;
mod marks;
mod memory;
mod nccl;
mod streams;

use opdock_sdk::abi::*;
use opdock_sdk::{DeviceInfo, Registrar, Result};
use std::sync::{Mutex, MutexGuard, PoisonError};

const KIND: &str = "cuda";

opdock_sdk::export_adapter!(KIND, register);

fn register(registrar: &mut Registrar) -> Result {
    let models = match discovery::visible_models() {
        Ok(models) => models,
        Err(reason) => return registrar.note(&format!("no device: {reason}")),
    };
    for (ordinal, model) in models.iter().enumerate() {
        let flags = OPDOCK_DEVICE_FLAT_ADDRESSES | OPDOCK_DEVICE_PINNED_MEMORY;
        let info = DeviceInfo { kind: KIND, description: model, location_type: OPDOCK_LOCATION_CUDA, flags };
        registrar.async_device(info, gpu::LazyGpu::new(ordinal as i32))?;
    }
    embedding::register(registrar)?;
    registrar.transport(nccl::NcclTransport)?;
    batch_norm::register(registrar)
}

/// A panic is reported to its caller, and leaves nothing behind these locks half-changed.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
