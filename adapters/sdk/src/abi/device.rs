use super::{opdock_release_fn, opdock_status};
use std::ffi::{c_char, c_void};

/// Memory kind: the device's own.
pub const OPDOCK_MEMORY_DEVICE: i32 = 0;
/// Memory kind: host memory that the device copies fastest.
pub const OPDOCK_MEMORY_PINNED: i32 = 1;

/// Copy direction: from host memory to the device.
pub const OPDOCK_COPY_TO_DEVICE: i32 = 1;
/// Copy direction: from the device to host memory.
pub const OPDOCK_COPY_TO_HOST: i32 = 2;
/// Copy direction: within one device, between ranges that do not overlap.
pub const OPDOCK_COPY_ON_DEVICE: i32 = 3;

/// Device flag: `allocate` gives addresses in one flat space, not handles, so a caller may add offsets to them.
pub const OPDOCK_DEVICE_FLAT_ADDRESSES: u64 = 1;
/// Device flag: `allocate` and `free` accept `OPDOCK_MEMORY_PINNED`. Without it, pinned memory is plain host memory.
pub const OPDOCK_DEVICE_PINNED_MEMORY: u64 = 2;

/// One device. `allocate`, `free` and `copy` are required; every callback may be called from any thread.
///
/// A device without `stream_synchronize` is synchronous: its work is complete when a callback returns.
/// `stream` is the adapter's own handle, and NULL is the device's default stream.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct opdock_device_desc {
    pub struct_size: u64,
    /// Passed to every callback, and to kernels as `opdock_call.device_user`.
    pub user: *mut c_void,
    pub release: opdock_release_fn,
    /// Lower-case letters, digits and underscores. Devices are named `kind:0`, `kind:1`... in order of registration.
    pub kind: *const c_char,
    /// Optional text for people, such as the model.
    pub description: *const c_char,
    /// The `device_type` of its tensors; 0 means `OPDOCK_LOCATION_EXTENSION`.
    pub location_type: i64,
    /// `OPDOCK_DEVICE_*` flags.
    pub flags: u64,

    /// Gives `bytes` (never 0) of an `OPDOCK_MEMORY_*` kind, for work queued on `stream` from now on.
    /// `alignment` is a power of two up to 4096. `*out` must not be NULL. It may give `OPDOCK_OUT_OF_MEMORY` while
    /// frees are still queued, so a caller that needs that memory waits for their streams and asks again.
    pub allocate: Option<
        unsafe extern "C" fn(
            user: *mut c_void,
            bytes: u64,
            alignment: u64,
            memory: i32,
            stream: *mut c_void,
            out: *mut *mut c_void,
        ) -> opdock_status,
    >,
    /// Frees an allocation once the work already queued on `stream` is done with it.
    pub free: Option<
        unsafe extern "C" fn(user: *mut c_void, base: *mut c_void, memory: i32, stream: *mut c_void) -> opdock_status,
    >,
    /// Queues a copy of `bytes` (never 0) in an `OPDOCK_COPY_*` direction. Offsets are in bytes, on the host's side
    /// too. Host memory stays valid until the copy completes.
    pub copy: Option<
        unsafe extern "C" fn(
            user: *mut c_void,
            to: *mut c_void,
            to_offset: u64,
            from: *const c_void,
            from_offset: u64,
            bytes: u64,
            direction: i32,
            stream: *mut c_void,
        ) -> opdock_status,
    >,
    /// Optional: the device's free and total memory in bytes.
    pub memory_info:
        Option<unsafe extern "C" fn(user: *mut c_void, free_bytes: *mut u64, total_bytes: *mut u64) -> opdock_status>,

    /// Optional: waits for the stream's work. A failure in queued work is returned once, by this wait for its stream
    /// or by any earlier wait on the device. No other callback has to report it.
    pub stream_synchronize: Option<unsafe extern "C" fn(user: *mut c_void, stream: *mut c_void) -> opdock_status>,
    /// Optional, with `stream_destroy` and `stream_synchronize`. Without it all work goes to the default stream.
    /// A handle of NULL would name the default stream, so if your driver's handles count from 0, add 1.
    pub stream_create: Option<unsafe extern "C" fn(user: *mut c_void, out: *mut *mut c_void) -> opdock_status>,
    /// Work still queued on the stream must complete. A failure in that work may be returned here, or by a later wait
    /// on the device, or never: a caller that has to know waits for the stream first.
    pub stream_destroy: Option<unsafe extern "C" fn(user: *mut c_void, stream: *mut c_void) -> opdock_status>,

    /// Optional, with the five callbacks that follow. Without them, recording an event waits for its stream.
    /// An event's handle may have any value, even NULL.
    pub event_create: Option<unsafe extern "C" fn(user: *mut c_void, out: *mut *mut c_void) -> opdock_status>,
    /// The event may still be pending.
    pub event_destroy: Option<unsafe extern "C" fn(user: *mut c_void, event: *mut c_void) -> opdock_status>,
    /// Makes the event stand for the work queued on `stream` so far.
    pub event_record:
        Option<unsafe extern "C" fn(user: *mut c_void, event: *mut c_void, stream: *mut c_void) -> opdock_status>,
    /// Sets `*done` to 1 if that work is complete or the event was never recorded, and to 0 otherwise.
    pub event_query:
        Option<unsafe extern "C" fn(user: *mut c_void, event: *mut c_void, done: *mut i32) -> opdock_status>,
    /// Waits for that work. It may leave a failure in that work for `stream_synchronize` to report.
    pub event_synchronize: Option<unsafe extern "C" fn(user: *mut c_void, event: *mut c_void) -> opdock_status>,
    /// Makes later work on `stream` wait for that work, without blocking the caller.
    pub event_wait:
        Option<unsafe extern "C" fn(user: *mut c_void, event: *mut c_void, stream: *mut c_void) -> opdock_status>,
    /// Optional: the time between two completed events.
    pub event_elapsed: Option<
        unsafe extern "C" fn(
            user: *mut c_void,
            start: *mut c_void,
            end: *mut c_void,
            seconds: *mut f64,
        ) -> opdock_status,
    >,

    /// Since 1.1, and optional: queues on `stream` a copy of `bytes` (never 0) to this device from another of its kind,
    /// whose `user` is `peer`. The source is complete, and stays valid and unchanged until the copy completes.
    /// For two devices that cannot reach each other, return `OPDOCK_UNSUPPORTED` and queue nothing.
    pub copy_from_peer: Option<
        unsafe extern "C" fn(
            user: *mut c_void,
            to: *mut c_void,
            to_offset: u64,
            peer: *mut c_void,
            from: *const c_void,
            from_offset: u64,
            bytes: u64,
            stream: *mut c_void,
        ) -> opdock_status,
    >,
}
