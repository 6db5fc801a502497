use crate::ffi::abi::*;
use crate::ffi::{Handle, give, guard, nth, output, text, write_struct};
use crate::host::{self, with_context};
use crate::loader;
use crate::runtime::{DEFAULT_ALIGNMENT, Device};
use opdock_sdk::Address;
use opdock_sdk::abi::*;
use std::ffi::{c_char, c_void};

/// The number of devices. It only grows, and device 0 is `cpu:0`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opdock_device_count(out: *mut i64) -> opdock_status {
    // SAFETY: the caller keeps the header's rules.
    guard(|| unsafe { give(out, || Ok(loader::registry()?.devices.len() as i64)) })
}

/// The device at `index`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opdock_device_at(index: i64, out: *mut *const opdock_device) -> opdock_status {
    // SAFETY: the caller keeps the header's rules.
    guard(|| unsafe { give(out, || Ok(nth(&loader::registry()?.devices, index, "device")?.handle())) })
}

/// Finds a device by name, such as `cuda:1`. A bare kind means its first device.
/// Since 1.1 it first loads the on-demand adapter of that kind, such as `opencl`, if there is one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opdock_device_find(name: *const c_char, out: *mut *const opdock_device) -> opdock_status {
    // SAFETY: the caller keeps the header's rules.
    guard(|| unsafe { give(out, || Ok(loader::find_device(text(name, "name")?)?.handle())) })
}

/// Describes a device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opdock_device_describe(
    device: *const opdock_device,
    out: *mut opdock_device_info,
) -> opdock_status {
    // SAFETY: the caller keeps the header's rules.
    guard(|| unsafe {
        let device = Device::from_handle(device, "device")?;
        let features = [
            (OPDOCK_FEATURE_ASYNCHRONOUS, device.desc.stream_synchronize.is_some()),
            (OPDOCK_FEATURE_STREAMS, device.desc.stream_create.is_some()),
            (OPDOCK_FEATURE_EVENTS, device.desc.event_create.is_some()),
            (OPDOCK_FEATURE_PINNED_MEMORY, device.desc.flags & OPDOCK_DEVICE_PINNED_MEMORY != 0),
            (OPDOCK_FEATURE_FLAT_ADDRESSES, device.has_flat_addresses()),
        ];
        let info = opdock_device_info {
            struct_size: 0,
            name: device.c_name.as_ptr(),
            kind: device.c_kind.as_ptr(),
            description: device.description.as_ptr(),
            adapter: device.adapter.as_ptr(),
            location: device.location,
            features: features.iter().filter(|(_, present)| *present).map(|(flag, _)| flag).sum(),
        };
        write_struct(out, "out", info)
    })
}

/// The device's free and total memory in bytes, or `OPDOCK_UNSUPPORTED` if its adapter does not say.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opdock_device_memory_info(
    device: *const opdock_device,
    free_bytes: *mut u64,
    total_bytes: *mut u64,
) -> opdock_status {
    // SAFETY: the caller keeps the header's rules.
    guard(|| unsafe {
        let (free_bytes, total_bytes) = (output(free_bytes, "free_bytes")?, output(total_bytes, "total_bytes")?);
        let (free, total) = Device::from_handle(device, "device")?.memory_info()?;
        free_bytes.write(free);
        total_bytes.write(total);
        Ok(())
    })
}

/// Allocates an `OPDOCK_MEMORY_*` kind of memory, for work queued on the context's stream from now on.
/// `alignment` is a power of two up to 4096, or 0 for 256. Allocating 0 bytes gives NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opdock_memory_allocate(
    context: *const opdock_context,
    bytes: u64,
    alignment: u64,
    memory: i32,
    out: *mut *mut c_void,
) -> opdock_status {
    let alignment = if alignment == 0 { DEFAULT_ALIGNMENT } else { alignment };
    // SAFETY: the caller keeps the header's rules.
    unsafe {
        with_context(context, |it| give(out, || it.device.allocate(bytes, alignment, memory.try_into()?, it.stream)))
    }
}

/// Frees an allocation once the work already queued on the context's stream is done with it. `base` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opdock_memory_free(
    context: *const opdock_context,
    base: *mut c_void,
    memory: i32,
) -> opdock_status {
    // SAFETY: the caller keeps the header's rules.
    unsafe { with_context(context, |context| context.device.free(base, memory.try_into()?, context.stream)) }
}

/// Queues a copy on the context's stream, in an `OPDOCK_COPY_*` direction.
/// Host memory must stay valid and unchanged until the copy completes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opdock_memory_copy(
    context: *const opdock_context,
    to: *mut c_void,
    to_offset: u64,
    from: *const c_void,
    from_offset: u64,
    bytes: u64,
    direction: i32,
) -> opdock_status {
    // SAFETY: the caller keeps the header's rules.
    unsafe { host::memory_copy(context, to, to_offset, from, from_offset, bytes, direction) }
}

/// Since 1.1. Queues on the context's stream a copy to its device from `peer`, another device. First wait for the work
/// that writes the source, and keep that valid and unchanged until the copy completes. `OPDOCK_UNSUPPORTED` means that
/// the two have no direct way and nothing was queued: copy through the host instead.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opdock_memory_copy_from_peer(
    context: *const opdock_context,
    to: *mut c_void,
    to_offset: u64,
    peer: *const opdock_device,
    from: *const c_void,
    from_offset: u64,
    bytes: u64,
) -> opdock_status {
    let (to, from) = (Address::new(to, to_offset), Address::new(from, from_offset));
    // SAFETY: the caller keeps the header's rules.
    unsafe {
        with_context(context, |context| {
            let peer = Device::from_handle(peer, "peer")?;
            context.device.copy_from_peer(to, peer, from, bytes, context.stream)
        })
    }
}
