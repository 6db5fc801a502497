//! `gather` and `scatter`. Each has a table, which is the tensor that is indexed, and values at the indices' positions.
//!
//! If no index changes along the last dimension, that is one run, which is looked up once. Otherwise each element is.

mod runs;

use super::buffer::Buffer;
use super::tiling::{Tile, Tiling, share, task_count};
use super::transfer;
use crate::simd;
use crate::threads::Threads;
use opdock_sdk::compose::Combine;
use opdock_sdk::index::OutOfRange;
use opdock_sdk::ops::*;
use opdock_sdk::program::Element;
use opdock_sdk::{Call, Result, Tensor};
use runs::{Apply, LookUp, NOWHERE, Runs, Side};
use std::ops::Range;
use std::sync::Mutex;

/// The most runs that are looked up at once.
const TILE: usize = 512;
/// A tile of long runs has no more elements than this, or else one run.
const TILE_ELEMENTS: usize = 1 << 14;
/// From this length on, reading a run's index costs little beside applying it.
const LONG_RUN: usize = 32;

pub fn gather(call: &Call, args: &opdock_gather_args) -> Result {
    let apply = runs::gather(Element::of(args.input));
    let job = Job::new(args.input, args.output, args.indices, args.flags, apply);
    let threads = Threads::of(call);
    let tiling = job.tiling(job.shape);
    let tasks = task_count(args.output.len(), threads.count()).min(tiling.count());
    threads.parallel_for(tasks, &|task| {
        let tiles = share(tiling.count(), tasks, task).map(|number| tiling.tile(number));
        // SAFETY: each tile of the output is in one task.
        unsafe { job.apply(task, tiles, None) };
    })?;
    job.finish()
}

/// Every element of the table is updated by one task, in row-major order, so the result is that of a single thread.
pub fn scatter(call: &Call, args: &opdock_scatter_args) -> Result {
    let apply = runs::scatter(Element::of(args.input), Combine::new(args.reduction));
    let job = Job::new(args.output, args.input, args.indices, args.flags, apply);
    let threads = Threads::of(call);
    let tasks = task_count(args.input.len(), threads.count()).min(threads.count());
    let table_shape = &args.output.shape()[args.indices.len()..];
    let parallel_dim = (0..job.shape.len()).find(|&dim| table_shape[dim] >= tasks.max(2) as i64);
    if let Some(dim) = parallel_dim {
        threads.parallel_for(tasks, &|task| {
            // SAFETY: elements that differ in this dimension never meet.
            unsafe { job.apply_slab(task, dim, share(job.shape[dim] as usize, tasks, task), None) };
        })?;
    } else {
        let tasks = if job.run_length >= LONG_RUN { tasks } else { 1 };
        threads.parallel_for(tasks, &|task| {
            // SAFETY: two runs in the table are the same or apart, and each has one owner.
            unsafe { job.apply_slab(task, 0, 0..job.shape[0] as usize, (tasks > 1).then_some(tasks)) };
        })?;
    }
    job.finish()
}

struct Job<'a> {
    table: &'a Tensor,
    values: &'a Tensor,
    indices: &'a [&'a Tensor],
    flags: i64,
    apply_runs: Apply,
    /// Without the dimension of the runs, if there is one.
    shape: &'a [i64],
    run_length: usize,
    /// The first of the lowest task that has found any.
    fault: Mutex<Option<(usize, OutOfRange)>>,
}

impl<'a> Job<'a> {
    fn new(table: &'a Tensor, values: &'a Tensor, indices: &'a [&'a Tensor], flags: i64, apply_runs: Apply) -> Self {
        let shape = values.shape();
        let last = shape.len() - 1;
        let has_runs = indices.iter().all(|index| index.strides()[last] == 0);
        let (shape, run_length) = match (has_runs, last) {
            (false, _) => (shape, 1),
            (true, 0) => (&[1][..], shape[0] as usize),
            (true, _) => (&shape[..last], shape[last] as usize),
        };
        Self { table, values, indices, flags, apply_runs, shape, run_length, fault: Mutex::new(None) }
    }

    fn tiling(&self, shape: &[i64]) -> Tiling {
        let capacity = (TILE_ELEMENTS / self.run_length).clamp(1, TILE);
        // A scatter's last dimension in which elements meet may go inside the others, since they keep their order.
        let meeting_dims = self.table.shape()[self.indices.len()..].iter().take_while(|&&size| size == 1).count();
        let step = |dim: usize| self.values.strides()[dim].unsigned_abs();
        let last = shape.len() - 1;
        match meeting_dims.checked_sub(1) {
            Some(dim) if dim < last && step(dim) < step(last) => {
                Tiling::new(shape, dim, capacity).with_rows(Some(last), capacity)
            }
            _ => Tiling::row_major(shape, capacity),
        }
    }

    /// Applies the elements whose position in `dim` is in `range`.
    ///
    /// # Safety
    /// As for `apply`.
    unsafe fn apply_slab(&self, task: usize, dim: usize, range: Range<usize>, owners: Option<usize>) {
        let mut shape = self.shape.to_vec();
        shape[dim] = range.len() as i64;
        let tiling = self.tiling(&shape);
        let tiles = (0..tiling.count()).map(|number| {
            let mut tile = tiling.tile(number);
            tile.corner[dim] += range.start as i64;
            tile
        });
        // SAFETY: the tiles lie in the slab, which no other thread writes.
        unsafe { self.apply(task, tiles, owners) };
    }

    /// Looks up each tile's indices, and applies its runs.
    /// With `owners`, the table's runs are dealt among that many tasks, and only this task's are applied.
    ///
    /// # Safety
    /// The tiles lie in `shape`, and no other thread uses the elements that they write.
    unsafe fn apply(&self, task: usize, tiles: impl Iterator<Item = Tile>, owners: Option<usize>) {
        let memory = Buffer::new(3, TILE * size_of::<i64>());
        let [table_offsets, value_offsets, loaded] = [0, 1, 2].map(|slot| memory.slot(slot).cast::<i64>());
        let table_steps = &self.table.strides()[self.indices.len()..];
        let mut fault = None;
        for tile in tiles {
            // SAFETY: a tile fits each slot, and `count` fills them.
            let (table_offsets, value_offsets) = unsafe {
                transfer::count(tile.ramp(0, table_steps), table_offsets);
                transfer::count(tile.ramp(0, self.values.strides()), value_offsets);
                let slice = |start| std::slice::from_raw_parts_mut(start, tile.len());
                (slice(table_offsets), slice(value_offsets))
            };
            for (item, index) in self.indices.iter().enumerate() {
                // SAFETY: the tile lies in the index, and `load` fills the slot with its type.
                let found = unsafe {
                    transfer::load(Element::of(index), tile.of(index), loaded.cast());
                    match Element::of(index) {
                        Element::I32 => self.look_up(item, loaded.cast::<i32>(), table_offsets),
                        _ => self.look_up(item, loaded, table_offsets),
                    }
                };
                fault = fault.or(found);
            }
            if let Some(owners) = owners {
                table_offsets.iter_mut().filter(|offset| owner(**offset, owners) != task).for_each(|it| *it = NOWHERE);
            }
            let (table, values) = (side(self.table, table_offsets), side(self.values, value_offsets));
            // SAFETY: every offset that is left has its indices in range; the rest is the caller's promise.
            unsafe { (self.apply_runs)(Runs { table, values, length: self.run_length }) };
        }
        if let Some(fault) = fault {
            let mut first = self.fault.lock().expect("nothing panics with the lock");
            if first.is_none_or(|(other, _)| task < other) {
                *first = Some((task, fault));
            }
        }
    }

    /// Moves each offset by its index, or to `NOWHERE`. Gives the first index that is out of range.
    ///
    /// # Safety
    /// `indices` has an element for each offset.
    unsafe fn look_up<I: Copy + Into<i64>>(
        &self,
        item: usize,
        indices: *const I,
        offsets: &mut [i64],
    ) -> Option<OutOfRange> {
        let (size, stride) = (self.table.shape()[item], self.table.strides()[item]);
        let wrap = if self.flags & OPDOCK_INDEX_FROM_END != 0 { size } else { 0 };
        // SAFETY: there is an index for each offset.
        let indices = unsafe { std::slice::from_raw_parts(indices, offsets.len()) };
        let value = simd::run(LookUp { indices, offsets, size, stride, wrap })?;
        Some(OutOfRange { item, value, size })
    }

    fn finish(self) -> Result {
        match self.fault.into_inner().expect("nothing panics with the lock") {
            Some((_, fault)) if self.flags & OPDOCK_INDEX_SKIP == 0 => Err(fault.into()),
            _ => Ok(()),
        }
    }
}

fn side<'a>(tensor: &Tensor, offsets: &'a [i64]) -> Side<'a> {
    let step = *tensor.strides().last().expect("the simple form has a dimension") as isize;
    Side { base: tensor.address(), offsets, step }
}

/// The task that owns the run at `offset`. It spreads offsets evenly, even if all are multiples of a row's length.
fn owner(offset: i64, owners: usize) -> usize {
    let hash = (offset as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
    ((hash * owners as u64) >> 32) as usize
}
