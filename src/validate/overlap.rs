//! Refuses calls in which a written tensor is sure to share memory that its schema does not let it share.
//! Views with gaps can interleave without touching, so those are refused only when they start at the same element.

use super::extent::{Extent, Place};
use crate::args::Args;
use crate::device::Device;
use crate::op::Op;
use crate::schema::{Argument, Sharing};
use opdock_sdk::{Result, Tensor, ensure};

/// Judges every pair of a call that has tensor lists.
pub fn check_all(op: &Op, device: &Device, args: Args) -> Result {
    let allocation = |argument: &Argument, tensor: &Tensor| match Place::new(device, argument.host).has_flat_addresses()
    {
        true => 0,
        false => tensor.raw().data as usize,
    };
    let placed = args.tensors(&op.schema).map(|it| (allocation(it.0, it.1), Extent::of_valid(it.1), it));
    let mut tensors: Vec<_> = placed.collect();
    tensors.sort_by_key(|(allocation, extent, _)| (*allocation, extent.start));
    for (index, &(allocation, extent, first)) in tensors.iter().enumerate() {
        let meeting =
            tensors[index + 1..].iter().take_while(|later| later.0 == allocation && later.1.start < extent.end);
        meeting.into_iter().try_for_each(|&(.., second)| check_pair(device, first, second))?;
    }
    Ok(())
}

/// Judges two tensors whose extents meet.
pub fn check_pair(device: &Device, first: (&Argument, &Tensor), second: (&Argument, &Tensor)) -> Result {
    let ((argument, tensor), (other_argument, other)) = (first, second);
    let same_start = tensor.address::<u8>() == other.address();
    let sharing = argument.sharing_with(other_argument);
    let place = Place::new(device, argument.host);
    let apart = (argument.host != other_argument.host && !device.is_cpu())
        || (!place.has_flat_addresses() && tensor.raw().data != other.raw().data);
    if apart || sharing == Sharing::Any || (sharing == Sharing::SameView && same_start && same_layout(tensor, other)) {
        return Ok(());
    }
    let is_dense = |tensor: &Tensor| Extent::of_valid(tensor).bytes() == (tensor.len() * tensor.dtype().size()) as u64;
    ensure!(
        !(same_start || (is_dense(tensor) && is_dense(other))),
        "arguments '{}' and '{}' overlap in memory{}",
        argument.name,
        other_argument.name,
        if sharing == Sharing::SameView { " without being the same view" } else { "" }
    );
    Ok(())
}

/// Whether equal places in row-major order are equal places in memory.
fn same_layout(first: &Tensor, second: &Tensor) -> bool {
    let row_major = |tensor: &Tensor| tensor.raw().strides.is_null() || tensor.is_contiguous();
    if first.dtype().bits != second.dtype().bits || first.len() != second.len() {
        return false;
    }
    if row_major(first) || row_major(second) {
        return row_major(first) && row_major(second);
    }
    let strides = first.strides().iter().zip(second.strides());
    first.shape() == second.shape() && strides.zip(first.shape()).all(|((one, other), &size)| size == 1 || one == other)
}
