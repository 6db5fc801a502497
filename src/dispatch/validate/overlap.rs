//! Refuses calls in which a written tensor is sure to share memory that its schema does not let it share.
//! Views with gaps can interleave without touching, so those are refused only when they start at the same element.

use crate::registry::Op;
use crate::runtime::{Device, Extent, Space};
use crate::schema::{Args, Argument, MAX_ARGUMENTS, Sharing};
use opdock_sdk::{Result, Tensor, ensure, try_collect, try_reserve};

type ArgumentTensor<'a> = (&'a Argument, &'a Tensor);

/// With no more tensors than this, looking at every pair is quicker than sorting them.
const FEW: usize = 12;

/// Where one tensor lies, and whether the call writes it.
#[derive(Clone, Copy)]
pub struct Footprint {
    pub allocation: u64,
    pub extent: Extent,
    pub is_written: bool,
}

/// Where a call's tensors lie. It is noted as each is checked, so that few calls have to measure a tensor twice.
pub struct Footprints {
    /// The extent of each single tensor, by its argument's index. A call without lists needs only these.
    by_argument: [Extent; MAX_ARGUMENTS],
    /// The first tensors in schema order, items of lists included.
    in_order: [Footprint; FEW],
    /// How many tensors there are, which may be more than `in_order` holds.
    count: usize,
}

impl Footprints {
    pub const NONE: Self = Self {
        by_argument: [Extent::EMPTY; MAX_ARGUMENTS],
        in_order: [Footprint { allocation: 0, extent: Extent::EMPTY, is_written: false }; FEW],
        count: 0,
    };

    /// Notes the call's next tensor.
    pub fn push(&mut self, footprint: Footprint) {
        if let Some(place) = self.in_order.get_mut(self.count) {
            *place = footprint;
        }
        self.count += 1;
    }

    /// Notes the extent of an argument that is a single tensor.
    pub fn set_argument(&mut self, index: usize, extent: Extent) {
        self.by_argument[index] = extent;
    }
}

/// Refuses an overlap that the schema forbids. The three ways to look for one differ only in speed.
pub fn check(op: &Op, device: &Device, args: Args, footprints: &Footprints) -> Result {
    if !op.slots.has_tensor_lists {
        check_restricted_pairs(op, device, args, &footprints.by_argument)
    } else if footprints.count <= FEW {
        check_few(device, args, &footprints.in_order[..footprints.count])
    } else {
        check_many(device, args)
    }
}

/// Looks at the pairs of arguments that the schema restricts.
fn check_restricted_pairs(op: &Op, device: &Device, args: Args, extents: &[Extent]) -> Result {
    let item = |index: usize| (&op.schema.arguments[index], args.tensors_at(index)[0]);
    for pair in &op.slots.pairs {
        let [first, second] = pair.indices.map(usize::from);
        if extents[first].meets(&extents[second]) {
            check_pair(device, item(first), item(second))?;
        }
    }
    Ok(())
}

/// Looks at every pair of tensors.
fn check_few(device: &Device, args: Args, footprints: &[Footprint]) -> Result {
    let item = |position: usize| args.tensors().nth(position).expect("each tensor has a footprint");
    for (second, later) in footprints.iter().enumerate() {
        for (first, earlier) in footprints[..second].iter().enumerate() {
            let meet = earlier.allocation == later.allocation && earlier.extent.meets(&later.extent);
            if meet && (earlier.is_written || later.is_written) {
                check_pair(device, item(first), item(second))?;
            }
        }
    }
    Ok(())
}

/// Sorts the tensors by address, since lists can be too long to look at every pair. Only dense tensors that meet, and
/// tensors that start at one element, can be refused.
fn check_many(device: &Device, args: Args) -> Result {
    let tensors = || args.tensors().filter(|(_, tensor)| !tensor.is_empty());
    sweep(device, tensors().filter(|(_, tensor)| is_dense(tensor)), Extent::of)?;
    if tensors().all(|(_, tensor)| is_dense(tensor)) {
        return Ok(());
    }
    sweep(device, tensors(), |tensor| {
        let start = tensor.address::<u8>() as u64;
        Extent { start, end: start + 1 }
    })
}

struct Interval<'a> {
    allocation: u64,
    extent: Extent,
    item: ArgumentTensor<'a>,
}

/// Judges the pairs whose extents meet, and of which at least one is written, in one pass in order of address.
fn sweep<'a>(
    device: &Device,
    tensors: impl Iterator<Item = ArgumentTensor<'a>>,
    extent_of: fn(&Tensor) -> Extent,
) -> Result {
    let mut intervals = try_collect(tensors.map(|item @ (argument, tensor)| Interval {
        allocation: Space::of(device, argument.host).allocation_of(tensor),
        extent: extent_of(tensor),
        item,
    }))?;
    intervals.sort_unstable_by_key(|interval| (interval.allocation, interval.extent.start));

    // The earlier tensors that may still reach this far.
    let mut open_inputs = Vec::new();
    let mut open_outputs = Vec::new();
    for interval in &intervals {
        let check_against = |open: &mut Vec<&Interval>| {
            open.retain(|other| other.allocation == interval.allocation && other.extent.meets(&interval.extent));
            open.iter().try_for_each(|other| check_pair(device, other.item, interval.item))
        };
        let is_written = interval.item.0.is_written();
        if is_written {
            check_against(&mut open_inputs)?;
        }
        check_against(&mut open_outputs)?;
        let open = if is_written { &mut open_outputs } else { &mut open_inputs };
        try_reserve(open, 1)?;
        open.push(interval);
    }
    Ok(())
}

fn is_dense(tensor: &Tensor) -> bool {
    Extent::of(tensor).bytes() == (tensor.len() * tensor.element_size()) as u64
}

/// Judges two tensors whose extents meet.
fn check_pair(device: &Device, (argument, tensor): ArgumentTensor, (other_argument, other): ArgumentTensor) -> Result {
    let space = Space::of(device, argument.host);
    let other_space = Space::of(device, other_argument.host);
    if space.is_host() != other_space.is_host() || space.allocation_of(tensor) != space.allocation_of(other) {
        return Ok(());
    }
    let same_start = tensor.address::<u8>() == other.address();
    let remark = match argument.sharing_with(other_argument) {
        Sharing::Any => return Ok(()),
        Sharing::SameView if same_start && same_layout(tensor, other) => return Ok(()),
        Sharing::SameView => " without being the same view",
        Sharing::None => "",
    };
    let sure_to_overlap = same_start || (is_dense(tensor) && is_dense(other));
    ensure!(!sure_to_overlap, "arguments '{}' and '{}' overlap in memory{remark}", argument.name, other_argument.name);
    Ok(())
}

/// Whether equal places in row-major order are equal places in memory.
fn same_layout(first: &Tensor, second: &Tensor) -> bool {
    if first.element_size() != second.element_size() || first.len() != second.len() {
        return false;
    }
    if first.is_contiguous() || second.is_contiguous() {
        return first.is_contiguous() && second.is_contiguous();
    }
    let same_stride = |dim: usize| first.shape()[dim] == 1 || first.strides()[dim] == second.strides()[dim];
    first.shape() == second.shape() && (0..first.shape().len()).all(same_stride)
}
