use crate::ffi::abi::*;
use crate::ffi::{Handle, give, guard, text, write_struct};
use crate::group::{Description, Group, Options, duration};
use crate::host;
use crate::loader;
use crate::runtime::Device;
use opdock_sdk::abi::*;
use opdock_sdk::{Error, Result};
use std::ffi::c_char;
use std::ptr::{null, null_mut};

/// Joins a group, and returns once all its ranks have. `desc` may be NULL.
///
/// A group serves tensors on the host and on any device. Once a call on it fails, on any rank, so do all later ones.
/// It cannot be used in a forked child.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opdock_group_create(
    desc: *const opdock_group_desc,
    out: *mut *mut opdock_group,
) -> opdock_status {
    // SAFETY: the caller keeps the header's rules.
    guard(|| unsafe {
        let description = Description::read(desc)?;
        loader::initialize()?;
        let options = Options::new(description)?;
        give(out, || Ok(Group::create(options)?.into_handle()))
    })
}

/// Connects the transport of this rank's device, such as NCCL, once for a group. All ranks call it together, so each
/// can first choose its device by `local_rank`. Without it, a device's tensors are staged through the host.
/// With it, the other devices of that kind are refused.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opdock_group_attach(group: *mut opdock_group, device: *const opdock_device) -> opdock_status {
    // SAFETY: the caller keeps the header's rules.
    unsafe { together(group, "attach", |group| group.attach(Device::from_handle(device, "device")?)) }
}

/// Makes a group of the ranks that give the same `color`, ordered by `key` and then by rank. All ranks call it
/// together. A negative `color` gives NULL. The new group has the same device and settings, and fails on its own.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opdock_group_split(
    group: *mut opdock_group,
    color: i64,
    key: i64,
    out: *mut *mut opdock_group,
) -> opdock_status {
    // SAFETY: the caller keeps the header's rules.
    unsafe {
        together(group, "split", |group| {
            give(out, || Ok(group.split(color, key)?.map_or(null_mut(), Group::into_handle)))
        })
    }
}

/// Aborts a group and makes a new one of the ranks that call this, in their old order. It waits for every rank that
/// is not known to be dead, for `wait_seconds` at most; 0 is the group's timeout. A rank that comes later gets an
/// error, and one that dies meanwhile is left out. After a failure it may be called again. Across hosts it needs a
/// store. The old group must still be destroyed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opdock_group_shrink(
    group: *mut opdock_group,
    wait_seconds: f64,
    out: *mut *mut opdock_group,
) -> opdock_status {
    // SAFETY: the caller keeps the header's rules.
    guard(|| unsafe {
        let group = Group::from_handle(group, "group")?;
        give(out, || Ok(group.shrink(wait_seconds).map_err(|error| error.context("shrink"))?.into_handle()))
    })
}

/// Fails the group's call in progress and all later ones, and tells the other ranks. It does not block, and may be
/// called from any thread. `reason` is optional.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opdock_group_abort(group: *mut opdock_group, reason: *const c_char) -> opdock_status {
    // SAFETY: the caller keeps the header's rules.
    guard(|| unsafe {
        let reason = if reason.is_null() { "no reason given" } else { text(reason, "reason")? };
        Group::from_handle(group, "group")?.abort(reason)
    })
}

/// Returns the failure that has ended the group, if any. It does not block, and may be called from any thread.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opdock_group_check(group: *const opdock_group) -> opdock_status {
    // SAFETY: the caller keeps the header's rules.
    guard(|| unsafe { Group::from_handle(group, "group") }?.check())
}

/// Since 1.1. Changes how long this rank's later calls wait for another rank. It does not block, and may be called from
/// any thread. If one of the group's transports cannot do that, it gives `OPDOCK_UNSUPPORTED` and changes nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opdock_group_set_timeout(group: *mut opdock_group, seconds: f64) -> opdock_status {
    // SAFETY: the caller keeps the header's rules.
    guard(|| unsafe { Group::from_handle(group, "group") }?.set_timeout(duration("seconds", seconds)?))
}

/// Fills in `out`, whose `struct_size` the caller sets.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opdock_group_describe(
    group: *const opdock_group,
    out: *mut opdock_group_info,
) -> opdock_status {
    // SAFETY: the caller keeps the header's rules.
    guard(|| unsafe {
        let group = Group::from_handle(group, "group")?;
        let (hosts, host, device_link) = (&group.hosts, group.hosts.of(group.rank), group.device_link());
        let info = opdock_group_info {
            struct_size: 0,
            rank: group.rank as i64,
            size: group.size as i64,
            local_rank: hosts.local_rank(group.rank) as i64,
            local_size: hosts.ranks(host).len() as i64,
            host: host as i64,
            hosts: hosts.count() as i64,
            parent_ranks: group.parent_ranks.as_ptr(),
            timeout_seconds: group.timeout().as_secs_f64(),
            transport: group.host_link.name.as_ptr(),
            transport_flags: group.guarantees(&group.host_link),
            device: group.device().map_or(null(), Device::handle),
            device_transport: device_link.map_or(null(), |link| link.name.as_ptr()),
            device_transport_flags: group.guarantees(device_link.unwrap_or(&group.host_link)),
        };
        write_struct(out, "out", info)
    })
}

/// This process's rank in a group.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opdock_group_rank(group: *const opdock_group, out: *mut i64) -> opdock_status {
    // SAFETY: the caller keeps the header's rules.
    unsafe { host::group_rank(group, out) }
}

/// The number of ranks in a group.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opdock_group_size(group: *const opdock_group, out: *mut i64) -> opdock_status {
    // SAFETY: the caller keeps the header's rules.
    unsafe { host::group_size(group, out) }
}

/// Leaves a group and frees it. `group` may be NULL. In a forked child it leaves the parent's group as it is.
/// Calls on other threads must have returned, except for an `opdock_group_abort` that has taken effect.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opdock_group_destroy(group: *mut opdock_group) -> opdock_status {
    // SAFETY: the caller keeps the header's rules.
    guard(|| unsafe {
        Group::try_handle(group).map_or(Ok(()), Group::wait_until_unused)?;
        Group::take_handle(group, "group").map(|group| group.map_or((), Group::destroy))
    })
}

/// Runs a step that all ranks take together, so that a failure here ends their wait too.
unsafe fn together(group: *mut opdock_group, name: &str, step: impl FnOnce(&Group) -> Result) -> opdock_status {
    guard(|| {
        // SAFETY: the caller keeps the header's rules.
        let group = unsafe { Group::from_handle(group, "group") }?;
        step(group).map_err(|error: Error| error.context(name)).inspect_err(|error| group.fail(error))
    })
}
