//! How many work groups a launch gets.

use crate::runtime::Properties;
use crate::settings::Style;

/// Work is counted in loads and stores of one element. Less than this is not worth waking another of a CPU's threads.
const WORK_OF_A_THREAD: u64 = 1 << 17;
/// A few for each core, so that a core that starts late holds up little.
const GROUPS_FOR_A_CORE: u64 = 4;
/// Enough to hide the latency of a GPU's memory.
const GROUPS_FOR_A_COMPUTE_UNIT: u64 = 8;
/// The least that any driver takes in one dimension. Past it, PoCL also compiles the kernel again.
const MOST_GROUPS: u64 = 65_534;

/// How many groups keep the device busy with `work`.
pub fn groups_wanted(properties: &Properties, work: u64) -> u64 {
    let units = properties.compute_units as u64;
    match properties.style {
        Style::Cpu => (work / WORK_OF_A_THREAD).clamp(1, units * GROUPS_FOR_A_CORE),
        Style::Gpu => units * GROUPS_FOR_A_COMPUTE_UNIT,
    }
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

    /// A GPU's own scheduler balances best, so there each piece gets a group.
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
