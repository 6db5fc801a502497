//! A stable radix sort of look-ups by row, whose cost does not depend on the size of the table.

use super::buffer::{Shared, share};
use crate::threads::Threads;
use opdock_sdk::Result;
use std::sync::Mutex;

const MAX_DIGIT_BITS: u32 = 11;
/// Below this, clearing the counts costs more than comparing.
const FEW: usize = 200;

/// One look-up of a table.
#[derive(Clone, Copy)]
pub struct Item {
    pub row: u32,
    /// Its bag, counted among the table's.
    pub bag: u32,
    pub factor: f32,
}

/// The threads that work on one table: all of the call's, or only the present one.
#[derive(Clone, Copy)]
pub struct Team<'a>(pub Option<Threads<'a>>);

impl Team<'_> {
    pub fn size(self) -> usize {
        self.0.map_or(1, Threads::count)
    }

    pub fn run(self, tasks: usize, task: &(dyn Fn(usize) + Sync)) -> Result {
        match self.0 {
            Some(threads) => threads.parallel_for(tasks, task),
            None => {
                (0..tasks).for_each(task);
                Ok(())
            }
        }
    }
}

/// Gives the items, whose rows are at most `max_row`, in order. They end up in `items` or in `spare`.
///
/// # Safety
/// `items` have been written, `spare` is as long, and nothing else uses either during `'a`.
pub unsafe fn by_row<'a>(
    team: Team,
    mut items: Shared<Item>,
    mut spare: Shared<Item>,
    max_row: u32,
) -> Result<&'a [Item]> {
    if items.len() < FEW {
        // SAFETY: the caller's promise.
        let items = unsafe { std::slice::from_raw_parts_mut(items.as_ptr(), items.len()) };
        items.sort_by_key(|item| item.row);
        return Ok(items);
    }
    let bits = max_row.max(1).ilog2() + 1;
    let digit_bits = bits.div_ceil(bits.div_ceil(MAX_DIGIT_BITS));
    let (parts, mask) = (team.size(), (1 << digit_bits) - 1);
    let counts: Vec<_> = (0..parts).map(|_| Mutex::new([0u32; 1 << MAX_DIGIT_BITS])).collect();
    let counts_of = |part: usize| counts[part].lock().expect("a task that panics ends the call");
    for shift in (0..bits).step_by(digit_bits as usize) {
        let digit = move |item: &Item| (item.row >> shift & mask) as usize % (1 << MAX_DIGIT_BITS);
        // SAFETY: the caller or the last pass has written them, and this pass writes only `spare`.
        let items_of = move |part: usize| unsafe { items.part(share(items.len(), parts, part)).get() };
        team.run(parts, &|part| {
            let (counts, digit) = (&mut *counts_of(part), digit);
            counts[..=mask as usize].fill(0);
            items_of(part).iter().for_each(|item| counts[digit(item)] += 1);
        })?;
        let (mut all, mut total): (Vec<_>, u32) = ((0..parts).map(counts_of).collect(), 0);
        for digit in 0..=mask as usize {
            for counts in &mut all {
                total += std::mem::replace(&mut counts[digit], total);
            }
        }
        drop(all);
        team.run(parts, &|part| {
            let (places, digit, spare) = (&mut *counts_of(part), digit, spare);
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
