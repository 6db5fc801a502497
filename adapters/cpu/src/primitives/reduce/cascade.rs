//! Combines many tiles lane by lane, in levels, so that a sum's error grows with the logarithm of their number.

use super::combiner::{Combiner, Partials};
use crate::primitives::buffer::Buffer;

/// How many arrays a level takes before it passes its result to the next.
const FAN_IN: usize = 16;

#[derive(Clone, Copy, Default)]
struct Level {
    arrays: usize,
    /// The length of the longest of them.
    lanes: usize,
}

pub struct Cascade {
    combiner: Combiner,
    levels: Vec<Level>,
    /// The values and then the positions of each level.
    memory: Buffer,
}

impl Cascade {
    /// For up to `arrays` arrays of up to `capacity` elements between two calls of `finish`.
    pub fn new(combiner: Combiner, arrays: usize, capacity: usize) -> Self {
        let levels = arrays.ilog(FAN_IN) as usize + 1;
        Self { combiner, levels: vec![Level::default(); levels], memory: Buffer::new(2 * levels, 8 * capacity) }
    }

    /// # Safety
    /// `array` has `lanes` elements, and the limits given to `new` hold.
    pub unsafe fn add(&mut self, array: Partials, lanes: usize) {
        // SAFETY: the array has that many lanes, and is the caller's own, so it is no level.
        unsafe { self.add_to(0, array, lanes) };
        let mut level = 0;
        while self.levels[level].arrays == FAN_IN {
            self.pass_up(level);
            level += 1;
        }
    }

    /// The combination of all that was added, as long as the longest. It may be changed, and lasts until `add`.
    pub fn finish(&mut self) -> Partials {
        let top = self.levels.iter().rposition(|level| level.arrays > 0).unwrap_or(0);
        (0..top).for_each(|level| self.pass_up(level));
        self.levels[top] = Level::default();
        self.partials(top)
    }

    fn partials(&self, level: usize) -> Partials {
        Partials { values: self.memory.slot(2 * level), positions: self.memory.slot(2 * level + 1).cast() }
    }

    fn pass_up(&mut self, level: usize) {
        let Level { lanes, .. } = std::mem::take(&mut self.levels[level]);
        // SAFETY: the level has that many lanes.
        unsafe { self.add_to(level + 1, self.partials(level), lanes) };
    }

    /// # Safety
    /// `array` has `lanes` elements, within the capacity, and is not this level.
    unsafe fn add_to(&mut self, level: usize, array: Partials, lanes: usize) {
        let Level { arrays, lanes: filled } = self.levels[level];
        let (combiner, into) = (&self.combiner, self.partials(level));
        // SAFETY: the first `filled` lanes of the level are written, and it has room for `lanes`.
        unsafe {
            if filled > 0 {
                combiner.merge(into, array, filled.min(lanes));
            }
            if lanes > filled {
                combiner.copy(combiner.skip(into, filled), combiner.skip(array, filled), lanes - filled);
            }
        }
        self.levels[level] = Level { arrays: arrays + 1, lanes: filled.max(lanes) };
    }
}
