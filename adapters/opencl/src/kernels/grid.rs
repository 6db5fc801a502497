//! How many work groups a launch gets, and how many work items each has.

use crate::runtime::{Grid, Kernel, Properties};
use crate::settings::Style;
use opdock_sdk::{Error, Result};
use std::ops::Range;

/// Work is counted in loads and stores of one element. Less than this is not worth waking another of a CPU's threads.
const WORK_OF_A_THREAD: u64 = 1 << 17;
/// A few for each core, so that a core that starts late holds up little.
const GROUPS_FOR_A_CORE: u64 = 4;
/// Enough to hide the latency of a GPU's memory.
const GROUPS_FOR_A_COMPUTE_UNIT: u64 = 8;
/// The least that any driver takes in one dimension. Past it, PoCL also compiles the kernel again.
const MOST_GROUPS: u64 = 65_534;
/// A watchdog resets a GPU whose kernel runs for some seconds. A slow compute unit should do this much in under one.
const MOST_WORK_OF_A_COMPUTE_UNIT: u64 = 1 << 27;

/// How many groups keep the device busy with `work`.
pub fn groups_wanted(properties: &Properties, work: u64) -> u64 {
    let units = properties.compute_units as u64;
    match properties.style {
        Style::Cpu => (work / WORK_OF_A_THREAD).clamp(1, units * GROUPS_FOR_A_CORE),
        Style::Gpu => units * GROUPS_FOR_A_COMPUTE_UNIT,
    }
}

/// Cuts a grid's first dimension into as many launches as its `work` needs. Each of them still fills the device.
#[inline]
pub fn slices(properties: &Properties, groups: u64, work: u64) -> impl Iterator<Item = Range<u64>> {
    let units = properties.compute_units as u64;
    let most_work = units * MOST_WORK_OF_A_COMPUTE_UNIT;
    let each = if properties.style == Style::Cpu || work <= most_work {
        groups
    } else {
        (groups / work.div_ceil(most_work)).max(units * GROUPS_FOR_A_COMPUTE_UNIT)
    };
    let slice_from = move |first: u64| first..groups.min(first + each);
    std::iter::successors(Some(slice_from(0)), move |last| (last.end < groups).then(|| slice_from(last.end)))
}

/// A grid with a work item for each of `items`, as far as the limits allow. The kernel must loop over what is left.
pub fn item_for_each(properties: &Properties, kernel: &Kernel, items: u64) -> Grid {
    let group = kernel.allowed_group(properties.group_size);
    Grid::line(items.div_ceil(group as u64).min(MOST_GROUPS), group)
}

/// How an attempt ended, with a kernel that is compiled for one size of work group.
#[must_use]
pub enum Attempt {
    Launched,
    /// Nothing was queued. A group of up to this many work items may do.
    NeedsSmallerGroup(usize),
}

impl Attempt {
    /// Asks for a smaller group unless `bytes` fit in local memory, of which the driver may need a little itself.
    pub fn refuse_local(properties: &Properties, bytes: u64, group: usize) -> Option<Self> {
        (bytes >= properties.local_bytes).then_some(Self::NeedsSmallerGroup(group / 2))
    }

    /// Asks for a smaller group if the compiled kernel does not allow this one.
    #[inline]
    pub fn refuse_group(kernel: &Kernel, group: usize) -> Option<Self> {
        let allowed = kernel.allowed_group(group);
        if allowed == group {
            return None;
        }
        kernel.save_unused();
        Some(Self::NeedsSmallerGroup(allowed))
    }
}

/// Tries ever smaller groups. Every call starts from the largest, so that its sums do not depend on earlier calls.
#[inline]
pub fn with_largest_group(properties: &Properties, attempt: impl Fn(usize) -> Result<Attempt>) -> Result {
    let mut group = properties.group_size;
    while group > 0 {
        match attempt(group)? {
            Attempt::Launched => return Ok(()),
            Attempt::NeedsSmallerGroup(smaller) => group = smaller,
        }
    }
    Err(Error::unsupported(format!("the device has only {} bytes of local memory", properties.local_bytes)))
}

/// Pieces of work, dealt to groups in runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shares {
    pub groups: u64,
    /// The last group may have fewer, but has some.
    pub each: u64,
}

impl Shares {
    pub fn new(pieces: u64, most_groups: u64) -> Self {
        let each = pieces.div_ceil(most_groups.clamp(1, MOST_GROUPS));
        Self { groups: pieces.div_ceil(each), each }
    }

    /// Deals the pieces as suits the device. A GPU's own scheduler balances best, so there each piece gets a group.
    pub fn for_device(properties: &Properties, pieces: u64, work: u64) -> Self {
        Self::new(pieces, if properties.style == Style::Gpu { pieces } else { groups_wanted(properties, work) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_cover_every_piece_with_no_idle_group() {
        for pieces in [1, 2, 7, 8, 9, 65_535, 1 << 40] {
            for most_groups in [0, 1, 3, 8, u64::MAX] {
                let Shares { groups, each } = Shares::new(pieces, most_groups);
                assert!(groups * each >= pieces && (groups - 1) * each < pieces);
                assert!(groups <= most_groups.clamp(1, MOST_GROUPS));
            }
        }
    }
}
