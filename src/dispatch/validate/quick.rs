//! Accepts most valid calls in a few instructions for each tensor. It refuses nothing: a call that it does not accept
//! gets the full checks, which say what is wrong.

use crate::ffi::Handle;
use crate::group::Group;
use crate::registry::Op;
use crate::runtime::{Device, Extent};
use crate::schema::{MAX_ARGUMENTS, Slots};
use opdock_sdk::abi::*;
use std::mem::MaybeUninit;

/// By `dtype.bits`: the bits that must be clear in `data` and `byte_offset`. The low ones give alignment, and the top
/// two keep sums from overflowing. A size that is not allowed forbids them all.
static FORBIDDEN_BITS: [u64; 256] = {
    let mut forbidden = [u64::MAX; 256];
    let mut size = 1;
    while size <= 16 {
        forbidden[8 * size] = 3 << 62 | (size as u64 - 1);
        size *= 2;
    }
    forbidden
};

/// Whether the call is valid as far as its schema says.
///
/// # Safety
/// `slots` has one for each argument, and every pointer among them is NULL or points to a value of its type.
#[inline(always)]
pub unsafe fn accepts(op: &Op, device: &Device, slots: *const u64) -> bool {
    // SAFETY: both read only the operator's own slots, and what those point to.
    unsafe {
        (op.slots.is_simple || has_only_tensors_and_a_group(op, device, slots))
            && accepts_tensors(&op.slots, &device.location, slots.cast())
    }
}

/// Whether every pointer but a tensor or a group is absent and may be, and all tensors belong on one device.
///
/// # Safety
/// As for `accepts`.
#[inline(always)]
unsafe fn has_only_tensors_and_a_group(op: &Op, device: &Device, slots: *const u64) -> bool {
    let is_absent_or_group = |&index: &u8| {
        // SAFETY: the index is an argument's.
        let slot = unsafe { *slots.add(index.into()) };
        if slot == 0 {
            return op.slots.optional_pointers >> index & 1 == 1;
        }
        // SAFETY: the group's slot is a handle.
        op.group == Some(index.into()) && unsafe { Group::try_handle(slot as *const _) }.is_some()
    };
    (!op.slots.has_host_tensors || device.is_cpu()) && op.slots.pointers.iter().all(is_absent_or_group)
}

/// Whether all tensors are at `location`, dense in row-major or channels-last order, and clear of each other.
///
/// # Safety
/// `slots` has one for each argument, and those of tensors are NULL or tensors.
#[inline(always)]
unsafe fn accepts_tensors(layout: &Slots, location: &opdock_location, slots: *const Option<&opdock_tensor>) -> bool {
    let mut extents = MaybeUninit::<[Extent; MAX_ARGUMENTS]>::uninit();
    let extents = extents.as_mut_ptr().cast::<Extent>();
    // SAFETY: the layout has at most one entry for each argument, and its pairs name entries.
    unsafe {
        let mut next = extents;
        for slot in &layout.tensors {
            next.write(match slots.add(slot.index.into()).read() {
                Some(tensor) => match extent_of(tensor, location) {
                    Some(extent) => extent,
                    None => return false,
                },
                None if slot.optional => Extent::EMPTY,
                None => return false,
            });
            next = next.add(1);
        }
        for pair in &layout.pairs {
            let [first, second] = pair.extent_offsets.map(|offset| &*extents.byte_add(offset as usize));
            // A call in place passes one descriptor twice.
            let descriptor = |side: usize| slots.add(pair.indices[side].into()).cast::<usize>().read();
            if second.meets(first) && !(pair.may_be_same && descriptor(0) == descriptor(1)) {
                return false;
            }
        }
    }
    true
}

/// The tensor's bytes, if it is at `location`, aligned, dense and not empty.
///
/// # Safety
/// The shape and strides are NULL or hold `ndim` values.
#[inline(always)]
unsafe fn extent_of(tensor: &opdock_tensor, location: &opdock_location) -> Option<Extent> {
    // SAFETY: a location is two `i32`s, so one comparison covers both.
    let as_word = |location| unsafe { std::mem::transmute::<opdock_location, u64>(location) };
    let data = tensor.data as u64;
    if as_word(tensor.device) != as_word(*location)
        || tensor.dtype.lanes != 1
        || data == 0
        || (data | tensor.byte_offset) & FORBIDDEN_BITS[usize::from(tensor.dtype.bits)] != 0
        || tensor.shape.is_null()
        || tensor.strides.is_null()
    {
        return None;
    }
    // SAFETY: neither pointer is NULL, and `ndim` is not 0.
    let count = unsafe {
        match tensor.ndim {
            // Images get a copy with its loops unrolled.
            4 => dense_count(tensor, 4),
            ndim @ 1..=OPDOCK_MAX_DIMS => dense_count(tensor, ndim as usize),
            _ => None,
        }
    }?;
    // Counted in bits, a size that does not overflow is too small to make the sums below overflow.
    let bytes = count.checked_mul(tensor.dtype.bits.into())? / 8;
    let start = data + tensor.byte_offset;
    (bytes != 0).then_some(Extent { start, end: start + bytes })
}

/// The number of elements, if they lie densely in row-major or channels-last order.
/// Sizes are taken as unsigned, so a negative one overflows or gives a count that is 0 or huge.
///
/// # Safety
/// The shape and strides hold `ndim` values, and `ndim` is not 0.
#[inline(always)]
unsafe fn dense_count(tensor: &opdock_tensor, ndim: usize) -> Option<u64> {
    // SAFETY: every `dim` below is less than `ndim`.
    let (size, stride) = unsafe { (|dim| *tensor.shape.add(dim) as u64, |dim| *tensor.strides.add(dim) as u64) };
    // Takes a dense block of `count` elements outwards, through the dimensions below `dim` and down to `outermost`.
    let enclose = |mut count: u64, mut dim: usize, outermost: usize| {
        while dim != outermost {
            dim -= 1;
            if stride(dim) != count {
                return None;
            }
            count = count.checked_mul(size(dim))?;
        }
        Some(count)
    };
    if stride(ndim - 1) == 1 {
        enclose(size(ndim - 1), ndim - 1, 0)
    } else if ndim > 2 && stride(1) == 1 {
        enclose(enclose(size(1), ndim, 2)?, 1, 0)
    } else {
        None
    }
}
