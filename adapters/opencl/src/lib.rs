//! opdock's adapter for any device with OpenCL 1.2. It has the five primitives, and compiles them on first use.

mod cache;
mod device;
mod driver;
mod kernels;
mod runtime;
mod settings;
mod sync;

use opdock_sdk::abi::*;
use opdock_sdk::{DeviceInfo, Registrar, Result};
use runtime::{KIND, LazyChip};
use std::sync::Arc;

opdock_sdk::export_adapter!(KIND, register);

fn register(registrar: &mut Registrar) -> Result {
    if !registrar.has_primitives() {
        return registrar.note("no device: the library has ABI version 1.0, and 1.1 or later is needed");
    }
    let settings = Arc::new(settings::Settings::from_environment()?);
    let found = match runtime::discover(&settings) {
        Ok(found) => found,
        Err(reason) => return registrar.note(&format!("no device: {reason}")),
    };
    if !found.left_out.is_empty() {
        let start = if found.devices.is_empty() { "no device: " } else { "" };
        registrar.note(&format!("{start}{}", found.left_out.join("; ")))?;
    }
    if found.devices.is_empty() {
        return Ok(());
    }
    for properties in found.devices {
        let description = &properties.description.clone();
        let info = DeviceInfo {
            kind: KIND,
            description,
            location_type: OPDOCK_LOCATION_OPENCL,
            flags: OPDOCK_DEVICE_PINNED_MEMORY,
        };
        registrar.async_device(info, LazyChip::new(properties, Arc::clone(&settings)))?;
    }
    kernels::register(registrar)
}
