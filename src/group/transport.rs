//! A transport from an adapter or a framework, and a connection made with it.

use crate::capi::boundary::{User, c_text, callback_result, read_table, text};
use crate::device::Kind;
use crate::log::log;
use opdock_sdk::abi::*;
use opdock_sdk::{Connection, Error, Native, Result, ensure};
use std::ffi::{CString, c_void};
use std::sync::Arc;

pub const GUARANTEES: u64 = OPDOCK_TRANSPORT_DETECTS_MISMATCH
    | OPDOCK_TRANSPORT_DETECTS_FAILURE
    | OPDOCK_TRANSPORT_TIMES_OUT
    | OPDOCK_TRANSPORT_DETERMINISTIC
    | OPDOCK_TRANSPORT_WIDE_ACCUMULATION
    | OPDOCK_TRANSPORT_MATCHES_TAGS;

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
        let (desc, user) = unsafe { read_table(desc, "desc") }?;
        // SAFETY: the caller's promise.
        let (name, kind) = unsafe { (text(desc.name, "desc.name")?, text(desc.device_kind, "desc.device_kind")?) };
        ensure!((1..=64).contains(&name.len()), "a transport's name has 1 to 64 bytes, got {}", name.len());
        Kind::check_name(kind)?;
        let unknown = desc.flags & !(GUARANTEES | OPDOCK_TRANSPORT_MULTI_HOST);
        ensure!(unknown == 0, "transport {name:?}: unknown flags {unknown:#x}");
        let required = [
            ("connect", desc.connect.is_some()),
            ("collective", desc.collective.is_some()),
            ("disconnect", desc.disconnect.is_some()),
        ];
        for (field, present) in required {
            ensure!(present, "transport {name:?}: '{field}' is NULL, but every transport needs it");
        }
        Ok(Self { name: name.into(), device_kind: kind.into(), desc, user })
    }

    pub fn is_multi_host(&self) -> bool {
        self.desc.flags & OPDOCK_TRANSPORT_MULTI_HOST != 0
    }

    /// The link must be dropped before the transport.
    pub fn connect(&self, setup: &opdock_transport_setup) -> Result<Link> {
        let connect = self.desc.connect.expect("`read` requires it");
        let mut handle = std::ptr::null_mut();
        // SAFETY: the setup is whole, and the output is writable.
        callback_result(unsafe { connect(self.user.get(), setup, &mut handle) })
            .map_err(|error| error.context(format_args!("connecting {}", self.name)))?;
        let connection = Connected { name: self.name.clone(), desc: self.desc, handle };
        Ok(Link {
            has_messages: self.desc.send_receive.is_some(),
            ..Link::new(&self.name, self.desc.flags, connection)
        })
    }
}

/// A connection, with the name and the `OPDOCK_TRANSPORT_*` flags to report for it.
#[derive(Clone)]
pub struct Link {
    pub name: CString,
    pub flags: u64,
    pub has_messages: bool,
    pub connection: Arc<dyn Connection>,
}

impl Link {
    pub fn new(name: &str, flags: u64, connection: impl Connection) -> Self {
        Self { name: c_text(name), flags, has_messages: true, connection: Arc::new(connection) }
    }
}

struct Connected {
    name: String,
    desc: opdock_transport_desc,
    handle: *mut c_void,
}

// SAFETY: the ABI lets a transport's callbacks be called from any thread.
unsafe impl Send for Connected {}
// SAFETY: as above.
unsafe impl Sync for Connected {}

impl Connection for Connected {
    unsafe fn collective(&self, collective: &opdock_collective, stream: Native) -> Result {
        let run = self.desc.collective.expect("`read` requires it");
        // SAFETY: the caller's promise.
        callback_result(unsafe { run(self.handle, collective, stream) })
    }

    unsafe fn send_receive(&self, messages: &[&opdock_message], stream: Native) -> Result {
        let missing = || Error::unsupported(format!("transport {} cannot send or receive", self.name));
        let run = self.desc.send_receive.ok_or_else(missing)?;
        // SAFETY: the caller's promise, and a reference is laid out as a pointer.
        callback_result(unsafe { run(self.handle, messages.as_ptr().cast(), messages.len() as i64, stream) })
    }

    fn abort(&self, reason: Error) {
        if let Some(abort) = self.desc.abort {
            // SAFETY: the connection is live, and the text outlives the call.
            self.report("aborting", unsafe { abort(self.handle, reason.status(), reason.c_message().as_ptr()) });
        }
    }

    fn check(&self) -> Result {
        // SAFETY: the connection is live.
        self.desc.check.map_or(Ok(()), |check| callback_result(unsafe { check(self.handle) }))
    }
}

impl Connected {
    fn report(&self, action: &str, status: opdock_status) {
        if let Err(error) = callback_result(status) {
            log(OPDOCK_LOG_ERROR, &format!("{action} {}: {error}", self.name));
        }
    }
}

impl Drop for Connected {
    fn drop(&mut self) {
        if let Some(disconnect) = self.desc.disconnect {
            // SAFETY: this is the connection's last use.
            self.report("disconnecting", unsafe { disconnect(self.handle) });
        }
    }
}
