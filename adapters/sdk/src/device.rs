//! Devices as traits, and the C callbacks that forward to them.

use crate::abi::*;
use crate::error::{Error, Result};
use crate::fork;
use crate::handles::{EventHandle, StreamHandle};
use crate::host::{guard, host};
use crate::memory::{Address, Direction, MemoryKind, Native, Transfer};
use std::any::TypeId;
use std::ffi::{CStr, c_void};

/// The plain fields of [`opdock_device_desc`].
#[derive(Clone, Copy, Default)]
pub struct DeviceInfo<'a> {
    pub kind: &'a str,
    pub description: &'a str,
    pub location_type: i32,
    pub flags: u64,
}

/// A device's memory. [`opdock_device_desc`] states what each method must do.
///
/// # Safety
/// `allocate` gives memory of the size and alignment asked for, which nothing else uses until it is freed.
pub unsafe trait Device: Send + Sync + 'static {
    fn allocate(&self, bytes: u64, alignment: u64, memory: MemoryKind, stream: StreamHandle) -> Result<Native>;

    /// # Safety
    /// `base` came from `allocate` with this `memory`, and is not used again.
    unsafe fn free(&self, base: Native, memory: MemoryKind, stream: StreamHandle) -> Result;

    /// # Safety
    /// Both ranges are valid until the copy completes.
    unsafe fn copy(&self, transfer: Transfer, stream: StreamHandle) -> Result;

    /// Free and total bytes.
    fn memory_info(&self) -> Result<(u64, u64)> {
        Err(Error::unsupported("the device reports no memory figures"))
    }

    /// Queues a copy to this device from another of its kind. Without it, frameworks copy through the host.
    ///
    /// # Safety
    /// Both ranges are valid until the copy completes.
    unsafe fn copy_from_peer(&self, _peer: &Self, _transfer: Transfer, _stream: StreamHandle) -> Result {
        Err(Error::unsupported("the device has no direct copy from another"))
    }
}

/// A device with streams and events.
pub trait AsyncDevice: Device {
    fn stream_create(&self) -> Result<Native>;

    /// # Safety
    /// `stream` came from `stream_create`, and is not used again.
    unsafe fn stream_destroy(&self, stream: Native) -> Result;

    fn stream_synchronize(&self, stream: StreamHandle) -> Result;
    fn event_create(&self) -> Result<Native>;

    /// # Safety
    /// `event` came from `event_create`, and is not used again.
    unsafe fn event_destroy(&self, event: Native) -> Result;

    fn event_record(&self, event: EventHandle, stream: StreamHandle) -> Result;
    fn event_query(&self, event: EventHandle) -> Result<bool>;
    fn event_synchronize(&self, event: EventHandle) -> Result;
    fn event_wait(&self, event: EventHandle, stream: StreamHandle) -> Result;
    /// In seconds.
    fn event_elapsed(&self, start: EventHandle, end: EventHandle) -> Result<f64>;
}

/// # Safety
/// `user` came from `Box::<T>::into_raw` and is not used again.
pub(crate) unsafe extern "C" fn release<T>(user: *mut c_void) {
    guard(|| {
        // SAFETY: the caller's promise.
        drop(unsafe { Box::from_raw(user.cast::<T>()) });
        Ok(())
    });
}

/// The address and the type of each device that is alive.
static REGISTERED: fork::Mutex<Vec<(usize, TypeId)>> = fork::Mutex::new(Vec::new());

pub(crate) fn is_registered<T: Device>(user: *mut c_void) -> bool {
    REGISTERED.lock().contains(&(user as usize, TypeId::of::<T>()))
}

/// # Safety
/// As for `release`.
unsafe extern "C" fn release_device<T: Device>(user: *mut c_void) {
    let entry = (user as usize, TypeId::of::<T>());
    REGISTERED.lock().retain(|other| *other != entry);
    // SAFETY: the caller's promise.
    unsafe { release::<T>(user) }
}

/// A C callback whose `user` is a `T`.
macro_rules! callback {
    ($bound:ident, |$this:ident $(, $name:ident: $type:ty)*| $body:expr) => {{
        unsafe extern "C" fn callback<T: $bound>(user: *mut c_void $(, $name: $type)*) -> opdock_status {
            // SAFETY: the host passes back the `user` it was given, with arguments that keep the ABI's rules.
            guard(|| unsafe {
                let $this = &*user.cast::<T>();
                $body
            })
        }
        Some(callback::<T>)
    }};
}
pub(crate) use callback;

pub(crate) fn describe<T: Device>(device: T, info: DeviceInfo, kind: &CStr, description: &CStr) -> opdock_device_desc {
    let user = Box::into_raw(Box::new(device)).cast();
    REGISTERED.lock().push((user as usize, TypeId::of::<T>()));
    opdock_device_desc {
        struct_size: size_of::<opdock_device_desc>() as u64,
        user,
        release: Some(release_device::<T>),
        kind: kind.as_ptr(),
        description: description.as_ptr(),
        location_type: info.location_type.into(),
        flags: info.flags,
        allocate: callback!(Device, |device, bytes: u64, align: u64, memory: i32, stream: Native, out: *mut Native| {
            device.allocate(bytes, align, memory.try_into()?, StreamHandle::new(stream)).map(|base| out.write(base))
        }),
        free: callback!(Device, |device, base: Native, memory: i32, stream: Native| {
            device.free(base, memory.try_into()?, StreamHandle::new(stream))
        }),
        copy: callback!(Device, |device,
                                 to: Native,
                                 to_offset: u64,
                                 from: *const c_void,
                                 from_offset: u64,
                                 bytes: u64,
                                 direction: i32,
                                 stream: Native| {
            let (to, from) = (Address::new(to, to_offset), Address::new(from, from_offset));
            device.copy(Transfer { to, from, bytes, direction: direction.try_into()? }, StreamHandle::new(stream))
        }),
        memory_info: callback!(Device, |device, free: *mut u64, total: *mut u64| {
            device.memory_info().map(|figures| (*free, *total) = figures)
        }),
        stream_synchronize: None,
        stream_create: None,
        stream_destroy: None,
        event_create: None,
        event_destroy: None,
        event_record: None,
        event_query: None,
        event_synchronize: None,
        event_wait: None,
        event_elapsed: None,
        // A library of version 1.0 refuses a device that sets it.
        copy_from_peer: if host().abi_minor >= 1 { Some(copy_from_peer::<T>) } else { None },
    }
}

/// # Safety
/// `user` is a `T`, and the other arguments keep the ABI's rules.
unsafe extern "C" fn copy_from_peer<T: Device>(
    user: *mut c_void,
    to: Native,
    to_offset: u64,
    peer: *mut c_void,
    from: *const c_void,
    from_offset: u64,
    bytes: u64,
    stream: Native,
) -> opdock_status {
    guard(|| {
        if !is_registered::<T>(peer) {
            return Err(Error::unsupported("the other device is of another type"));
        }
        let (to, from) = (Address::new(to, to_offset), Address::new(from, from_offset));
        let transfer = Transfer { to, from, bytes, direction: Direction::OnDevice };
        // SAFETY: both devices are a live `T`, and the host vouches for the ranges and the stream.
        unsafe { (*user.cast::<T>()).copy_from_peer(&*peer.cast(), transfer, StreamHandle::new(stream)) }
    })
}

pub(crate) fn with_streams<T: AsyncDevice>(memory_only: opdock_device_desc) -> opdock_device_desc {
    opdock_device_desc {
        stream_synchronize: callback!(AsyncDevice, |device, stream: Native| {
            device.stream_synchronize(StreamHandle::new(stream))
        }),
        stream_create: callback!(AsyncDevice, |device, out: *mut Native| device.stream_create().map(|new| *out = new)),
        stream_destroy: callback!(AsyncDevice, |device, stream: Native| device.stream_destroy(stream)),
        event_create: callback!(AsyncDevice, |device, out: *mut Native| device.event_create().map(|new| *out = new)),
        event_destroy: callback!(AsyncDevice, |device, event: Native| device.event_destroy(event)),
        event_record: callback!(AsyncDevice, |device, event: Native, stream: Native| {
            device.event_record(EventHandle::new(event), StreamHandle::new(stream))
        }),
        event_query: callback!(AsyncDevice, |device, event: Native, out: *mut i32| {
            device.event_query(EventHandle::new(event)).map(|done| *out = done.into())
        }),
        event_synchronize: callback!(AsyncDevice, |device, event: Native| {
            device.event_synchronize(EventHandle::new(event))
        }),
        event_wait: callback!(AsyncDevice, |device, event: Native, stream: Native| {
            device.event_wait(EventHandle::new(event), StreamHandle::new(stream))
        }),
        event_elapsed: callback!(AsyncDevice, |device, start: Native, end: Native, out: *mut f64| {
            device.event_elapsed(EventHandle::new(start), EventHandle::new(end)).map(|seconds| *out = seconds)
        }),
        ..memory_only
    }
}
