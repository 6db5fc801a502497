//! Finding and describing devices.

use super::adapter::Adapter;
use super::ffi::{Result, output, output_struct, text, to_result, unless_empty};
use opdock::capi::*;
use opdock_sdk::abi::*;
use opdock_sdk::{Error, c_text};
use serde::{Deserialize, Serialize};
use std::ffi::OsStr;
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

// SAFETY: the handle is permanent, and the API is thread-safe.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

/// A device in JSON.
#[derive(Clone, Serialize, Deserialize)]
pub struct Identity {
    pub name: String,
    pub kind: String,
    pub adapter: String,
    pub description: Option<String>,
}

/// Something that an adapter may leave out.
#[derive(Clone, Copy)]
#[repr(u64)]
pub enum Feature {
    Asynchronous = OPDOCK_FEATURE_ASYNCHRONOUS,
    Streams = OPDOCK_FEATURE_STREAMS,
    Events = OPDOCK_FEATURE_EVENTS,
    PinnedMemory = OPDOCK_FEATURE_PINNED_MEMORY,
    FlatAddresses = OPDOCK_FEATURE_FLAT_ADDRESSES,
}

impl Feature {
    pub const ALL: [Self; 5] =
        [Self::Asynchronous, Self::Streams, Self::Events, Self::PinnedMemory, Self::FlatAddresses];

    pub fn name(self) -> &'static str {
        match self {
            Self::Asynchronous => "asynchronous",
            Self::Streams => "streams",
            Self::Events => "events",
            Self::PinnedMemory => "pinned_memory",
            Self::FlatAddresses => "flat_addresses",
        }
    }
}

/// In bytes.
#[derive(Clone, Copy)]
pub struct MemoryInfo {
    pub free: u64,
    pub total: u64,
}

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
    pub fn open(name_or_path: &OsStr) -> Result<Self> {
        let name = name_or_path.to_string_lossy();
        if !name.contains(['/', '.']) {
            return Self::find(&name);
        }
        let adapter = Adapter::load(Path::new(name_or_path))?;
        Self::all()?.into_iter().find(|device| device.adapter == adapter.name).ok_or_else(|| {
            let reason = adapter.note.trim_start_matches("no device: ");
            let note = if reason.is_empty() { String::new() } else { format!(": {reason}") };
            Error::new(OPDOCK_NOT_FOUND, format!("adapter {} offers no device{note}", adapter.name))
        })
    }

    /// Every device of this one's kind, starting with this one and wrapping round.
    pub fn all_of_its_kind(&self) -> Result<Vec<Self>> {
        let mut devices = Self::all()?;
        devices.retain(|device| device.kind == self.kind);
        devices.rotate_left(self.location.device_id as usize);
        Ok(devices)
    }

    /// The device of a rank, where rank 0 has this one. Ranks share devices once all are taken.
    pub fn for_rank(&self, rank: usize) -> Result<Self> {
        let mut devices = self.all_of_its_kind()?;
        Ok(devices.swap_remove(rank % devices.len()))
    }

    pub(super) fn describe(handle: *const opdock_device) -> Result<Self> {
        // SAFETY: the handle is the library's, and the call fills in the struct, with C text.
        unsafe {
            let info: opdock_device_info = output_struct(|out| opdock_device_describe(handle, out))?;
            Ok(Self {
                handle,
                name: text(info.name),
                kind: text(info.kind),
                description: text(info.description),
                adapter: text(info.adapter),
                location: info.location,
                features: info.features,
            })
        }
    }

    pub fn identity(&self) -> Identity {
        let Self { name, kind, adapter, description, .. } = self.clone();
        Identity { name, kind, adapter, description: unless_empty(description) }
    }

    pub fn has(&self, feature: Feature) -> bool {
        self.features & feature as u64 != 0
    }

    pub fn memory_info(&self) -> Result<MemoryInfo> {
        let mut info = MemoryInfo { free: 0, total: 0 };
        // SAFETY: both outputs are writable.
        to_result(unsafe { opdock_device_memory_info(self.handle, &mut info.free, &mut info.total) })?;
        Ok(info)
    }
}
