//! A registered transport.

use crate::capi::boundary::{User, read_table, text};
use opdock_sdk::Result;
use opdock_sdk::abi::*;

pub struct Transport {
    pub name: String,
    pub device_kind: String,
    /// Its text pointers are stale; use the fields above.
    pub desc: opdock_transport_desc,
    pub user: User,
}

// SAFETY: the ABI lets a transport's callbacks be called from any thread.
unsafe impl Send for Transport {}
// SAFETY: as above.
unsafe impl Sync for Transport {}

impl Transport {
    /// # Safety
    /// `desc` is NULL or as the header describes it.
    pub unsafe fn read(desc: *const opdock_transport_desc) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe {
            let (desc, user) = read_table(desc, "desc")?;
            let (name, device_kind) = (text(desc.name, "desc.name")?, text(desc.device_kind, "desc.device_kind")?);
            Ok(Self { name: name.into(), device_kind: device_kind.into(), desc, user })
        }
    }
}
