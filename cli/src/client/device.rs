//! Finding and describing devices.

use super::{Adapter, Error, Result, check, described, output, text, unless_empty};
use opdock::capi::*;
use opdock_sdk::abi::*;
use opdock_sdk::c_text;
use std::path::Path;

#[derive(Clone)]
pub struct Device {
    pub(super) handle: *const opdock_device,
    /// Such as `sim:0`.
    pub name: String,
    pub kind: String,
    pub description: String,
    pub adapter: String,
    pub location: opdock_location,
    features: u64,
}

/// A device in JSON.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub struct Identity {
    pub name: String,
    pub kind: String,
    pub adapter: String,
    pub description: Option<String>,
}

// SAFETY: the handle is permanent, and the API is thread-safe.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

impl Device {
    pub fn all() -> Result<Vec<Self>> {
        // SAFETY: each call writes its output.
        unsafe {
            let count = output(|out| opdock_device_count(out))?;
            (0..count).map(|index| Self::describe(output(|out| opdock_device_at(index, out))?)).collect()
        }
    }

    pub fn find(name: &str) -> Result<Self> {
        // SAFETY: the name is C text, and the call writes the handle.
        Self::describe(unsafe { output(|out| opdock_device_find(c_text(name).as_ptr(), out)) }?)
    }

    /// A device by its name, or the first device of the adapter at a path. No device has `/` or `.` in its name.
    pub fn open(name_or_path: &str) -> Result<Self> {
        if !name_or_path.contains(['/', '.']) {
            return Self::find(name_or_path);
        }
        let adapter = Adapter::load(Path::new(name_or_path))?;
        Self::all()?.into_iter().find(|device| device.adapter == adapter.name).ok_or_else(|| {
            let note = if adapter.note.is_empty() { String::new() } else { format!(": {}", adapter.note) };
            Error::new(OPDOCK_NOT_FOUND, format!("adapter {} offers no device{note}", adapter.name))
        })
    }

    /// The device of this kind that lies `rank` places on, counting round.
    pub fn for_rank(&self, rank: usize) -> Result<Self> {
        let mut devices = Self::all()?;
        devices.retain(|device| device.kind == self.kind);
        Ok(devices.swap_remove((self.location.device_id as usize + rank) % devices.len()))
    }

    pub(super) fn describe(handle: *const opdock_device) -> Result<Self> {
        // SAFETY: the handle is the library's, and the call fills in the struct, with C text.
        unsafe {
            let opdock_device_info { name, kind, description, adapter, location, features, .. } =
                described(|out| opdock_device_describe(handle, out))?;
            let [name, kind, description, adapter] = [name, kind, description, adapter].map(|field| text(field));
            Ok(Self { handle, name, kind, description, adapter, location, features })
        }
    }

    pub fn identity(&self) -> Identity {
        let Self { name, kind, adapter, description, .. } = self.clone();
        Identity { name, kind, adapter, description: unless_empty(description) }
    }

    /// Whether it has an `OPDOCK_FEATURE_*`.
    pub fn has(&self, feature: u64) -> bool {
        self.features & feature != 0
    }

    /// Free and total bytes.
    pub fn memory(&self) -> Result<(u64, u64)> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: both outputs are writable.
        check(unsafe { opdock_device_memory_info(self.handle, &mut free, &mut total) }).map(|()| (free, total))
    }
}
