use super::boundary::{Handle, give, guard, text, write_struct};
use crate::device::Device;
use crate::group::{Group, Options};
use opdock_sdk::abi::*;
use opdock_sdk::{Error, Result};
use std::ffi::{c_char, c_void};
use std::ptr::{null, null_mut};

/// A key-value store that every rank can reach, such as PyTorch's. It may hold keys from earlier attempts.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct opdock_store {
    pub struct_size: u64,
    pub user: *mut c_void,
    pub release: opdock_release_fn,
    /// Sets a key, or replaces its value.
    pub set: Option<
        unsafe extern "C" fn(user: *mut c_void, key: *const c_char, value: *const c_void, bytes: u64) -> opdock_status,
    >,
    /// Returns `OPDOCK_NOT_FOUND`, without waiting, for a key that is not set. Otherwise it sets `*bytes` to the
    /// value's size, and copies the value if that is at most `capacity`.
    pub get: Option<
        unsafe extern "C" fn(
            user: *mut c_void,
            key: *const c_char,
            value: *mut c_void,
            capacity: u64,
            bytes: *mut u64,
        ) -> opdock_status,
    >,
}

/// Group flag: compare all ranks' calls before each collective, so that any transport reports a mismatch. It costs
/// one more round. On one rank it is on for all. Variable: `OPDOCK_CHECK_COLLECTIVES=1`.
pub const OPDOCK_GROUP_CHECK_COLLECTIVES: u64 = 1;

/// The most ranks a group may have.
pub const OPDOCK_MAX_RANKS: i64 = 65536;

/// How to make a group. Every field is optional. Groups split or shrunk from it share its store and engine, which are
/// released when the last of them is destroyed.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct opdock_group_desc {
    pub struct_size: u64,
    /// This rank's device, as for `opdock_group_attach`.
    pub device: *const opdock_device,
    pub rank: i64,
    /// 0 takes rank and size from the launcher's variables; with no launcher there is one rank.
    pub size: i64,
    /// Tells apart groups that one job makes at the same time. Given with `size` and no launcher, it must differ
    /// between jobs too. At most 1,024 bytes.
    pub name: *const c_char,
    /// The longest wait for another rank, here and in later calls. 0 follows `OPDOCK_TIMEOUT_SECONDS`, or is 600.
    pub timeout_seconds: f64,
    /// `OPDOCK_GROUP_*` flags.
    pub flags: u64,
    /// Where the ranks meet. Without it they meet over a local socket, or across hosts through the engine.
    pub store: *const opdock_store,
    /// The framework's transport between hosts, for `cpu` memory. It is connected only if there are several hosts.
    pub engine: *const opdock_transport_desc,
    /// Or an adapter's, such as `mpi`; ranks with no store then meet through it. NULL follows `OPDOCK_ENGINE`, or
    /// takes the first that is registered.
    pub engine_name: *const c_char,
}

/// Its pointers are valid until the group is destroyed.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct opdock_group_info {
    pub struct_size: u64,
    pub rank: i64,
    pub size: i64,
    /// Among the group's ranks on this host.
    pub local_rank: i64,
    pub local_size: i64,
    /// Hosts are numbered in the order of their first ranks.
    pub host: i64,
    pub hosts: i64,
    /// For each rank, its number in the group that this one was split or shrunk from; otherwise its own.
    pub parent_ranks: *const i64,
    pub timeout_seconds: f64,
    /// What moves host memory, such as `shm` or `shm+mpi`; `none` for one rank.
    pub transport: *const c_char,
    /// Its `OPDOCK_TRANSPORT_*` flags.
    pub transport_flags: u64,
    /// The attached device, or NULL.
    pub device: *const opdock_device,
    /// What moves that device's memory, such as `nccl`; NULL if it is staged through the host.
    pub device_transport: *const c_char,
    /// The `OPDOCK_TRANSPORT_*` flags that hold for that device.
    pub device_transport_flags: u64,
}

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
        let options = Options::read(desc)?;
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
/// error. Across hosts it needs a store. The old group must still be destroyed.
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
            timeout_seconds: group.settings.timeout.as_secs_f64(),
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
    guard(|| unsafe { give(out, || Ok(Group::from_handle(group, "group")?.rank as i64)) })
}

/// The number of ranks in a group.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opdock_group_size(group: *const opdock_group, out: *mut i64) -> opdock_status {
    // SAFETY: the caller keeps the header's rules.
    guard(|| unsafe { give(out, || Ok(Group::from_handle(group, "group")?.size as i64)) })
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
