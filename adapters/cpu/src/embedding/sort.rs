//! A stable radix sort of look-ups by row, whose cost does not depend on the size of the table.

use super::buffer::Shared;
use super::team::{Team, share};
use opdock_sdk::Result;

const MAX_DIGIT_BITS: u32 = 11;
pub const COUNTS_PER_THREAD: usize = 1 << MAX_DIGIT_BITS;
/// Below this, clearing the counts costs more than comparing.
const FEW: usize = 32;

/// One look-up of a table.
#[derive(Clone, Copy)]
pub struct Item {
    pub row: u32,
    /// Its bag, counted among the table's.
    pub bag: u32,
    pub factor: f32,
}

/// Gives the items, whose rows are at most `max_row`, in order. They end up in `items` or in `spare`.
///
/// # Safety
/// `items` have been written, `spare` is as long, and nothing else uses them or `counts` during `'a`.
pub unsafe fn by_row<'a>(
    team: Team,
    mut items: Shared<Item>,
    mut spare: Shared<Item>,
    counts: Shared<u32>,
    max_row: u32,
) -> Result<&'a [Item]> {
    if items.len() < FEW {
        // SAFETY: the caller's promise.
        let items = unsafe { items.get_mut() };
        items.sort_by_key(|item| item.row);
        return Ok(items);
    }
    let bits = max_row.max(1).ilog2() + 1;
    // Many more counts than items would take longer than another pass.
    let passes = bits.div_ceil(MAX_DIGIT_BITS.min(items.len().ilog2() + 2));
    let digit_bits = bits.div_ceil(passes);
    let (parts, digits) = (team.size(), 1 << digit_bits);
    for shift in (0..bits).step_by(digit_bits as usize) {
        let digit = move |item: &Item| (item.row >> shift) as usize & (digits - 1);
        // SAFETY: the caller or the last pass has written them, and this pass writes only `spare`.
        let items_of = move |part: usize| unsafe { items.part(share(items.len(), parts, part)).get() };
        team.run(parts, &|_, part| {
            // SAFETY: each part has its own counts.
            let counts = unsafe { counts.nth(part, digits).filled(0) };
            #[allow(clippy::redundant_locals, reason = "the loop can keep a copy in registers")]
            let digit = digit;
            items_of(part).iter().for_each(|item| counts[digit(item)] += 1);
        })?;
        // SAFETY: the tasks have written them, and have ended.
        let all = unsafe { counts.part(0..parts * digits).get_mut() };
        // Each count becomes the place of its first item.
        let mut total = 0;
        for digit in 0..digits {
            for part in 0..parts {
                total += std::mem::replace(&mut all[part * digits + digit], total);
            }
        }
        team.run(parts, &|_, part| {
            // SAFETY: as above.
            let places = unsafe { counts.nth(part, digits).get_mut() };
            let (digit, spare) = (digit, spare);
            for item in items_of(part) {
                let place = &mut places[digit(item)];
                // SAFETY: the counts give each item a place of its own.
                unsafe { spare.set(*place as usize, *item) };
                *place += 1;
            }
        })?;
        std::mem::swap(&mut items, &mut spare);
    }
    // SAFETY: the last pass has written them all.
    Ok(unsafe { items.get() })
}
