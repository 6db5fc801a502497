//! Brings together the look-ups of each row of a table, in their original order.
//!
//! Sorting does that, but afterwards each look-up reads its bag's gradient from a random place. Most look-ups need
//! neither: their row is used once, or it is one of a few hot rows whose sums all fit in the cache.

use super::buffer::Shared;
use super::job::{Job, Workspace};
use super::lookups::SKIPPED;
use super::sort::{self, Item};
use super::team::Team;
use opdock_sdk::Result;

/// A row is hot from this many uses on, while there is room. A count of this or more names one such row.
const HOT: u8 = 8;
const MAX_HOT_ROWS: usize = (u8::MAX - HOT) as usize + 1;
const BATCH: usize = u64::BITS as usize;

fn max_hot_rows(job: &Job) -> usize {
    MAX_HOT_ROWS.min(job.len / HOT as usize)
}

/// The length of `Workspace::items`.
pub fn items_needed(job: &Job) -> usize {
    4 * job.len + max_hot_rows(job)
}

/// The length of `Workspace::gradients`.
pub fn gradients_needed(job: &Job) -> usize {
    (job.bags + max_hot_rows(job)) * job.table.width
}

/// The job's look-ups in order of row, without the skipped ones.
pub fn sorted<'w>(job: &Job, team: Team, workspace: &'w Workspace) -> Result<&'w [Item]> {
    let (items, spare) = (workspace.items.nth(0, job.len), workspace.items.nth(1, job.len));
    let lookups = job.lookups;
    // A skipped look-up gets this row, which sorts last.
    let past_the_rows = job.table.rows;
    job.for_each_part(team, &|part| {
        let (rows, factors) = (lookups.rows(), lookups.factors());
        // Copies, which the loop can keep in registers.
        let (items, past_the_rows) = (items, past_the_rows);
        let mut place = part.lookups_before;
        for (bag, index) in (part.bags_before as u32..).zip(part.bags) {
            let positions = lookups.positions(index..index + 1);
            for (position, row) in positions.clone().zip(&rows[positions]) {
                // SAFETY: each of the job's look-ups has a place of its own.
                unsafe { items.set(place, Item { row: past_the_rows.min(*row), bag, factor: factors.at(position) }) };
                place += 1;
            }
        }
    })?;
    // SAFETY: the items were all written just now, and the workspace is this job's.
    let sorted = unsafe { sort::by_row(team, items, spare, workspace.counts, past_the_rows) }?;
    Ok(&sorted[..sorted.partition_point(|item| item.row < past_the_rows)])
}

/// A job's look-ups, without the skipped ones. All those of a row are in one list, in their original order.
pub struct Groups<'w> {
    /// No row repeats here.
    pub single: &'w [Item],
    /// In order of row.
    pub repeated: &'w [Item],
    /// In place of its row, each has that row's place in `hot_rows`.
    pub hot: &'w [Item],
    /// In place of a bag, each has its own place.
    pub hot_rows: &'w [Item],
}

/// Takes one thread.
pub fn grouped<'w>(job: &Job, workspace: &'w Workspace) -> Result<Groups<'w>> {
    let [single, hot, repeated, spare] = std::array::from_fn(|index| workspace.items.nth(index, job.len));
    // SAFETY: the workspace is this job's, and the counts are done with before the sort takes their memory.
    unsafe {
        let counts = UseCounts::count(job, spare.bytes());
        let [singles, hots, repeats] = counts.divide(job, [single, hot, repeated]);
        let hot_rows = workspace.items.part(4 * job.len..4 * job.len + counts.hot_rows);
        for (place, &row) in counts.rows[HOT as usize..][..counts.hot_rows].iter().enumerate() {
            hot_rows.set(place, Item { row, bag: place as u32, factor: 1.0 });
        }
        let (repeated, spare) = (repeated.part(0..repeats), spare.part(0..repeats));
        Ok(Groups {
            single: single.part(0..singles).get(),
            repeated: sort::by_row(Team::ALONE, repeated, spare, workspace.counts, job.table.rows)?,
            hot: hot.part(0..hots).get(),
            hot_rows: hot_rows.get(),
        })
    }
}

/// Counts uses by the low bits of the row, so its size follows the look-ups. Rows that share a count only seem to
/// repeat, and are sorted.
struct UseCounts<'a> {
    by_low_bits: &'a [u8],
    /// The row that each count names, or `SKIPPED`.
    rows: [u32; 256],
    hot_rows: usize,
}

impl UseCounts<'_> {
    /// # Safety
    /// Nothing else uses `memory`, which is not empty, while the result does.
    unsafe fn count(job: &Job, memory: Shared<u8>) -> Self {
        let len = (job.table.rows as usize).next_power_of_two().min(1 << memory.len().ilog2());
        // SAFETY: the caller's promise.
        let by_low_bits = unsafe { memory.part(0..len).filled(0) };
        let (mut rows, mut hot_rows) = ([SKIPPED; 256], 0);
        for span in &job.spans {
            for &row in &job.lookups.rows()[job.lookups.positions(span.bags.clone())] {
                let count = &mut by_low_bits[row as usize & (len - 1)];
                if *count != HOT - 1 {
                    *count += u8::from(*count < HOT);
                } else if hot_rows < MAX_HOT_ROWS && row != SKIPPED {
                    *count = HOT + hot_rows as u8;
                    rows[*count as usize] = row;
                    hot_rows += 1;
                } else {
                    // Still repeated, and seldom back on this branch.
                    *count = 2;
                }
            }
        }
        Self { by_low_bits, rows, hot_rows }
    }

    /// Divides the look-ups among the three lists of `Groups`, and gives their lengths.
    ///
    /// # Safety
    /// Each list has room for all of the job's look-ups, and nothing else uses it.
    unsafe fn divide(&self, job: &Job, [single, hot, repeated]: [Shared<Item>; 3]) -> [usize; 3] {
        let (lookups, by_low_bits) = (job.lookups, self.by_low_bits);
        let (factors, low_bits) = (lookups.factors(), by_low_bits.len() - 1);
        let (mut singles, mut hots, mut repeats) = (0, 0, 0);
        for part in job.parts(1, 0) {
            let (positions, mut bag) = (lookups.positions(part.bags.clone()), 0);
            let starts = part.bags.map(|bag| lookups.positions(bag..bag).start);
            let mut starts = starts.zip(part.bags_before as u32..).peekable();
            // No branch could predict a look-up's list, so each list takes its own from a batch of them at once.
            for (first, rows) in positions.clone().step_by(BATCH).zip(lookups.rows()[positions].chunks(BATCH)) {
                let (mut bags, mut counts) = ([0; BATCH], [0; BATCH]);
                while let Some((start, bag)) = starts.next_if(|&(start, _)| start < first + rows.len()) {
                    bags[start - first] = bag;
                }
                for ((&row, count), own_bag) in rows.iter().zip(&mut counts).zip(&mut bags) {
                    *count = if row == SKIPPED { 0 } else { by_low_bits[row as usize & low_bits] };
                    bag = bag.max(*own_bag);
                    *own_bag = bag;
                }
                // SAFETY: these are positions of the call's indices, and each goes to one list.
                unsafe {
                    let append = |list: Shared<Item>, len: &mut usize, at: usize, row| {
                        list.set(*len, Item { row, bag: bags[at], factor: factors.at(first + at) });
                        *len += 1;
                    };
                    for at in places(&counts, |count| count == 1) {
                        append(single, &mut singles, at, rows[at]);
                    }
                    for at in places(&counts, |count| (2..HOT).contains(&count)) {
                        append(repeated, &mut repeats, at, rows[at]);
                    }
                    for at in places(&counts, |count| count >= HOT) {
                        match self.rows[counts[at] as usize] == rows[at] {
                            true => append(hot, &mut hots, at, (counts[at] - HOT).into()),
                            false => append(repeated, &mut repeats, at, rows[at]),
                        }
                    }
                }
            }
        }
        [singles, hots, repeats]
    }
}

/// Where the `wanted` counts are, in order.
#[inline(always)]
fn places(counts: &[u8; BATCH], wanted: impl Fn(u8) -> bool) -> impl Iterator<Item = usize> {
    let flags = counts.map(|count| u8::from(wanted(count)));
    // The product has the flags of eight bytes as the bits of its top byte.
    let pack = |eight: &[u8; 8]| u64::from_le_bytes(*eight).wrapping_mul(0x0102_0408_1020_4080) >> 56;
    let mut bits = flags.as_chunks().0.iter().rev().fold(0, |bits, eight| bits << 8 | pack(eight));
    std::iter::from_fn(move || {
        let place = (bits != 0).then_some(bits.trailing_zeros() as usize % BATCH);
        bits &= bits.wrapping_sub(1);
        place
    })
}
