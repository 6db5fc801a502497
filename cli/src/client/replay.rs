//! Running a captured call again.

use super::{Device, Op, Result, Route, check};
use opdock::capi::*;
use opdock_sdk::Error;
use opdock_sdk::abi::*;
use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::null;

pub struct Replay {
    pub op: String,
    pub device: Device,
    pub route: &'static str,
    /// `None` if the results match the host's.
    pub difference: Option<String>,
}

impl Replay {
    pub fn run(path: &Path, device: Option<&Device>) -> Result<Self> {
        let path = CString::new(path.as_os_str().as_bytes()).map_err(|cause| Error::invalid(cause.to_string()))?;
        let struct_size = size_of::<opdock_replay_info>() as u64;
        let mut info = opdock_replay_info { struct_size, op: null(), device: null(), route: 0 };
        // SAFETY: the path is C text, the handle is NULL or permanent, and `info` states its size.
        let status = unsafe { opdock_debug_replay(path.as_ptr(), device.map_or(null(), |it| it.handle), &mut info) };
        let difference = match check(status) {
            Err(error) if status == OPDOCK_MISMATCH && !info.op.is_null() => Some(error.to_string()),
            outcome => outcome.map(|()| None)?,
        };
        let (op, device) = (Op::describe(info.op)?.name, Device::describe(info.device)?);
        Ok(Self { op, device, route: Route::name_of(info.route), difference })
    }
}
