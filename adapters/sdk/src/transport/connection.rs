//! Transports as traits, and the C callbacks that forward to them.

use super::collective::Collective;
use super::message::Message;
use super::setup::Setup;
use crate::abi::*;
use crate::device::{callback, release};
use crate::error::{Error, Result};
use crate::handles::StreamHandle;
use crate::host::{guard, host};
use crate::memory::Native;
use std::ffi::{CStr, c_char, c_void};
use std::time::Duration;

/// [`opdock_transport_desc`] states what each method must do.
pub trait Transport: Send + Sync + 'static {
    const NAME: &'static CStr;
    const DEVICE_KIND: &'static CStr;
    /// `OPDOCK_TRANSPORT_*` flags.
    const FLAGS: u64;
    type Connection: Connection;

    fn connect(&self, setup: &Setup) -> Result<Self::Connection>;
}

/// One rank's end of a transport. Dropping it disconnects.
///
/// Whoever makes a [`Collective`] or a [`Message`] vouches that it suits the connection that gets it, and that the
/// connection serves one call at a time. `abort`, `check` and `set_timeout` may come from any thread at any time.
pub trait Connection: Send + Sync + 'static {
    fn collective(&self, call: Collective, stream: StreamHandle) -> Result;

    fn send_receive(&self, messages: &[&Message], stream: StreamHandle) -> Result;

    fn abort(&self, reason: Error);

    fn check(&self) -> Result;

    fn set_timeout(&self, _timeout: Duration) -> Result {
        Err(Error::unsupported("its timeout cannot be changed"))
    }
}

/// What the host holds as a connection.
struct Connected<C> {
    connection: C,
    rank: usize,
    size: usize,
}

/// The C form of `transport`, which it owns until `release`.
pub fn transport_desc<T: Transport>(transport: T) -> opdock_transport_desc {
    opdock_transport_desc {
        struct_size: size_of::<opdock_transport_desc>() as u64,
        user: Box::into_raw(Box::new(transport)).cast(),
        release: Some(release::<T>),
        name: T::NAME.as_ptr(),
        device_kind: T::DEVICE_KIND.as_ptr(),
        flags: T::FLAGS,
        connect: callback!(Transport, |transport, setup: *const opdock_transport_setup, out: *mut Native| {
            let setup = &*setup.cast::<Setup>();
            let connected = Connected { connection: transport.connect(setup)?, rank: setup.rank(), size: setup.size() };
            *out = Box::into_raw(Box::new(connected)).cast();
            Ok(())
        }),
        collective: Some(collective::<T::Connection>),
        send_receive: Some(send_receive::<T::Connection>),
        abort: Some(abort::<T::Connection>),
        check: Some(check::<T::Connection>),
        disconnect: Some(disconnect::<T::Connection>),
        meet: None,
        set_timeout: if host().abi_minor >= 1 { Some(set_timeout::<T::Connection>) } else { None },
    }
}

unsafe extern "C" fn collective<C: Connection>(
    user: *mut c_void,
    raw: *const opdock_collective,
    stream: Native,
) -> opdock_status {
    // SAFETY: the host passes what `connect` gave it, and one valid call at a time, on a stream of its device.
    guard(|| unsafe {
        let Connected { connection, rank, size } = &*user.cast::<Connected<C>>();
        connection.collective(Collective::from_raw(&*raw, *rank, *size)?, StreamHandle::new(stream))
    })
}

unsafe extern "C" fn send_receive<C: Connection>(
    user: *mut c_void,
    messages: *const *const opdock_message,
    count: i64,
    stream: Native,
) -> opdock_status {
    // SAFETY: as for `collective`.
    guard(|| unsafe {
        let connection = &(*user.cast::<Connected<C>>()).connection;
        connection.send_receive(Message::batch_from_raw(messages, count)?, StreamHandle::new(stream))
    })
}

unsafe extern "C" fn abort<C: Connection>(
    user: *mut c_void,
    status: opdock_status,
    reason: *const c_char,
) -> opdock_status {
    // SAFETY: the host passes what `connect` gave it, and C text.
    let (connected, reason) = unsafe { (&*user.cast::<Connected<C>>(), CStr::from_ptr(reason)) };
    guard(|| {
        connected.connection.abort(Error::new(status, reason.to_string_lossy()));
        Ok(())
    })
}

unsafe extern "C" fn check<C: Connection>(user: *mut c_void) -> opdock_status {
    // SAFETY: the host passes what `connect` gave it.
    guard(|| unsafe { &*user.cast::<Connected<C>>() }.connection.check())
}

unsafe extern "C" fn set_timeout<C: Connection>(user: *mut c_void, seconds: f64) -> opdock_status {
    // SAFETY: the host passes what `connect` gave it.
    guard(|| unsafe { &*user.cast::<Connected<C>>() }.connection.set_timeout(Duration::from_secs_f64(seconds)))
}

unsafe extern "C" fn disconnect<C>(user: *mut c_void) -> opdock_status {
    // SAFETY: `connect` boxed the connection, and the host disconnects it once.
    unsafe { release::<Connected<C>>(user) };
    OPDOCK_OK
}
