use super::boundary::{Handle, give, guard};
use crate::group::Group;
use opdock_sdk::abi::*;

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
