//! Transports as traits, and the C callbacks that forward to them.

use crate::abi::*;
use crate::device::{callback, release};
use crate::host::check;
use crate::tensor::slice;
use crate::{Error, Native, Result, guard};
use std::ffi::{CStr, c_char, c_void};
use std::time::Duration;

/// What a transport needs to connect its ranks.
#[repr(transparent)]
pub struct Setup(opdock_transport_setup);

impl Setup {
    pub fn raw(&self) -> &opdock_transport_setup {
        &self.0
    }

    pub fn rank(&self) -> usize {
        self.0.rank as usize
    }

    pub fn size(&self) -> usize {
        self.0.size as usize
    }

    /// The numbers by which error messages name the ranks.
    pub fn group_ranks(&self) -> &[i64] {
        // SAFETY: the host gives one number for each rank.
        unsafe { slice(self.0.group_ranks, self.size()) }
    }

    pub fn timeout(&self) -> Duration {
        Duration::from_secs_f64(self.0.timeout_seconds)
    }

    /// Every rank's `mine`, joined in rank order.
    pub fn all_gather(&self, mine: &[u8]) -> Result<Vec<u8>> {
        let mut all = vec![0u8; mine.len() * self.size()];
        let (send, receive) = (mine.as_ptr().cast(), all.as_mut_ptr().cast());
        // SAFETY: `all` has room for every rank's bytes.
        check(unsafe { (self.0.all_gather)(self.0.meeting, send, receive, mine.len() as u64) })?;
        Ok(all)
    }
}

/// [`opdock_transport_desc`] states what each method must do.
pub trait Transport: Send + Sync + 'static {
    const NAME: &'static CStr;
    const DEVICE_KIND: &'static CStr;
    /// `OPDOCK_TRANSPORT_*` flags.
    const FLAGS: u64;
    type Connection: Connection;

    fn connect(&self, setup: &Setup) -> Result<Self::Connection>;
}

/// Dropping it disconnects.
pub trait Connection: Send + Sync + 'static {
    /// # Safety
    /// The buffers are as `collective` describes them, and no other collective or batch is in progress.
    unsafe fn collective(&self, collective: &opdock_collective, stream: Native) -> Result;

    /// # Safety
    /// The buffers are as `messages` describe them, and no other collective or batch is in progress.
    unsafe fn send_receive(&self, messages: &[&opdock_message], stream: Native) -> Result;

    fn abort(&self, reason: Error);

    fn check(&self) -> Result;
}

/// The C form of `transport`, which it owns until `release`.
pub fn transport_desc<T: Transport>(transport: T) -> opdock_transport_desc {
    opdock_transport_desc {
        user: Box::into_raw(Box::new(transport)).cast(),
        release: Some(release::<T>),
        name: T::NAME.as_ptr(),
        device_kind: T::DEVICE_KIND.as_ptr(),
        flags: T::FLAGS,
        connect: callback!(Transport, |transport, setup: *const opdock_transport_setup, out: *mut Native| {
            transport.connect(&*setup.cast()).map(|connection| *out = Box::into_raw(Box::new(connection)).cast())
        }),
        ..connection_callbacks::<T::Connection>()
    }
}

fn connection_callbacks<T: Connection>() -> opdock_transport_desc {
    unsafe extern "C" fn disconnect<T>(connection: *mut c_void) -> opdock_status {
        // SAFETY: `connect` boxed the connection, and the host disconnects it once.
        unsafe { release::<T>(connection) };
        OPDOCK_OK
    }
    opdock_transport_desc {
        struct_size: size_of::<opdock_transport_desc>() as u64,
        user: std::ptr::null_mut(),
        release: None,
        name: std::ptr::null(),
        device_kind: std::ptr::null(),
        flags: 0,
        connect: None,
        collective: callback!(Connection, |connection, collective: *const opdock_collective, stream: Native| {
            connection.collective(&*collective, stream)
        }),
        send_receive: callback!(Connection, |connection,
                                             messages: *const *const opdock_message,
                                             count: i64,
                                             stream: Native| {
            connection.send_receive(slice(messages.cast(), count as usize), stream)
        }),
        abort: callback!(Connection, |connection, status: opdock_status, reason: *const c_char| {
            connection.abort(Error::new(status, CStr::from_ptr(reason).to_string_lossy()));
            Ok(())
        }),
        check: callback!(Connection, |connection| connection.check()),
        disconnect: Some(disconnect::<T>),
        meet: None,
    }
}

/// An `OPDOCK_REDUCE_*` value, for messages.
pub fn reduction_name(reduction: i64) -> &'static str {
    match reduction {
        OPDOCK_REDUCE_SUM => "sum",
        OPDOCK_REDUCE_AVERAGE => "average",
        OPDOCK_REDUCE_PRODUCT => "product",
        OPDOCK_REDUCE_MIN => "min",
        OPDOCK_REDUCE_MAX => "max",
        OPDOCK_REDUCE_AND => "and",
        OPDOCK_REDUCE_OR => "or",
        OPDOCK_REDUCE_XOR => "xor",
        _ => "none",
    }
}
