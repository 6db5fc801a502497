//! A connection made with a transport.

use crate::ffi::{c_text, callback_result};
use crate::registry::Transport;
use crate::runtime::log::log;
use opdock_sdk::abi::*;
use opdock_sdk::{Collective, Connection, Error, Message, Result, StreamHandle};
use std::ffi::{CString, c_void};
use std::sync::Arc;
use std::time::Duration;

impl Transport {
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

/// A connection that a transport's callbacks serve.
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
    fn collective(&self, call: Collective, stream: StreamHandle) -> Result {
        let run = self.desc.collective.expect("`read` requires it");
        // SAFETY: the connection is live, and a `Collective` keeps the ABI's rules.
        callback_result(unsafe { run(self.handle, call.raw(), stream.raw()) })
    }

    fn send_receive(&self, messages: &[&Message], stream: StreamHandle) -> Result {
        let missing = || Error::unsupported(format!("transport {} cannot send or receive", self.name));
        let run = self.desc.send_receive.ok_or_else(missing)?;
        let count = messages.len() as i64;
        // SAFETY: the connection is live, and each `Message` keeps the ABI's rules.
        callback_result(unsafe { run(self.handle, Message::batch_to_raw(messages), count, stream.raw()) })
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

    fn set_timeout(&self, timeout: Duration) -> Result {
        let outcome = match self.desc.set_timeout {
            // SAFETY: the connection is live.
            Some(set) => callback_result(unsafe { set(self.handle, timeout.as_secs_f64()) }),
            None => Err(Error::unsupported("its timeout cannot be changed")),
        };
        outcome.map_err(|error| error.context(format_args!("transport {}", self.name)))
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
