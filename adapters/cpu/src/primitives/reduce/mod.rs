//! `map_reduce`. The tiles that share their kept positions make a block. They are combined lane by lane, and then the
//! one tile that is left is folded along its reduced axes.
//!
//! Where there are too few blocks to share among threads, each is split into parts. The split depends only on the
//! shape, so the bits of a sum depend neither on timing nor on the number of threads.

mod cascade;
mod combiner;

use super::buffer::Buffer;
use super::interpreter::{Machine, Operands};
use super::tiling::{MAX_DIMS, Tile, Tiling, share, task_count};
use super::transfer;
use crate::threads::Threads;
use cascade::Cascade;
use combiner::{Combiner, Partials};
use opdock_sdk::compose::Combine;
use opdock_sdk::ops::opdock_map_reduce_args;
use opdock_sdk::program::Element;
use opdock_sdk::{Call, Output, Result, Tensor, row_major_strides};

/// Blocks are split until there are about this many parts in all.
const MOST_PARTS: usize = 128;
const LEAST_TILES_IN_PART: usize = 32;
/// A row shorter than this is slow to fold.
const SHORT_ROW: i64 = 8;

struct Reduction<'a> {
    operands: Operands<'a>,
    positions: Option<&'a Output>,
    /// For each output.
    combiners: Vec<Combiner>,
    tiling: Tiling,
    /// How many dimensions are kept.
    kept: usize,
    /// What a step along each dimension adds to an element's position among the reduced ones.
    position_steps: [i64; MAX_DIMS],
    tiles_in_block: usize,
    parts_in_block: usize,
}

pub fn run(call: &Call, args: &opdock_map_reduce_args) -> Result {
    let reduction = Reduction::new(args);
    let blocks = reduction.tiling.count_in(0..reduction.kept);
    let parts = blocks * reduction.parts_in_block;
    let threads = Threads::of(call);
    let tasks = task_count(args.inputs[0].len(), threads.count()).min(parts);
    if parts == blocks {
        return threads.parallel_for(tasks, &|task| {
            let mut worker = Worker::new(&reduction);
            for block in share(blocks, tasks, task) {
                // SAFETY: the results are the block's, and it is in this task alone.
                worker.reduce(block, &|output, results| unsafe { reduction.store(block, output, results) });
            }
        });
    }

    let outputs = args.outputs.len();
    let saved = Buffer::new(2 * parts * outputs, reduction.results_in(0) * size_of::<i64>());
    let saved = |part: usize, output: usize| {
        let slot = 2 * (part * outputs + output);
        Partials { values: saved.slot(slot), positions: saved.slot(slot + 1).cast() }
    };
    threads.parallel_for(tasks, &|task| {
        let mut worker = Worker::new(&reduction);
        for part in share(parts, tasks, task) {
            let count = reduction.results_in(part / reduction.parts_in_block);
            // SAFETY: no block has more results than the first, and the part is in this task alone.
            let save = |output: usize, results| unsafe {
                reduction.combiners[output].copy(saved(part, output), results, count)
            };
            worker.reduce(part, &save);
        }
    })?;
    for (output, &combiner) in reduction.combiners.iter().enumerate() {
        let mut cascade = Cascade::new(combiner, reduction.parts_in_block, reduction.results_in(0));
        for block in 0..blocks {
            let count = reduction.results_in(block);
            // SAFETY: each part of the block has saved that many results.
            unsafe {
                share(parts, blocks, block).for_each(|part| cascade.add(saved(part, output), count));
                reduction.store(block, output, cascade.finish());
            }
        }
    }
    Ok(())
}

impl<'a> Reduction<'a> {
    fn new(args: &opdock_map_reduce_args<'a>) -> Self {
        let operands = Operands::new(&args.as_map());
        let combine = Combine::new(args.reduction).expect("the validator accepts no other reduction");
        let stores = operands.plan.stores.iter();
        let combiners = stores.map(|store| Combiner::new(combine, store.number(), args.positions.is_some())).collect();
        let shape = args.inputs[0].shape();
        let kept = args.dimensions.trailing_zeros() as usize;
        let mut position_steps = [0; MAX_DIMS];
        row_major_strides(&shape[kept..], &mut position_steps[kept..shape.len()]);
        let tiling = tiling(args.inputs, kept, operands.plan.tile_size());
        let tiles_in_block = tiling.count_in(kept..shape.len());
        let parts_in_block = (MOST_PARTS / tiling.count_in(0..kept)).min(tiles_in_block / LEAST_TILES_IN_PART).max(1);
        let positions = args.positions;
        Self { operands, positions, combiners, tiling, kept, position_steps, tiles_in_block, parts_in_block }
    }

    fn reduces_columns(&self) -> bool {
        self.tiling.column_dim() >= self.kept
    }

    fn reduces_rows(&self) -> bool {
        self.tiling.row_dim().is_some_and(|dim| dim >= self.kept)
    }

    /// A block's first tile, with one row or column where those are reduced. So it covers the block's results.
    fn result_tile(&self, block: usize) -> Tile {
        let mut tile = self.tiling.tile(block * self.tiles_in_block);
        tile.rows = if self.reduces_rows() { 1 } else { tile.rows };
        tile.columns = if self.reduces_columns() { 1 } else { tile.columns };
        tile
    }

    fn results_in(&self, block: usize) -> usize {
        self.result_tile(block).len()
    }

    /// # Safety
    /// `results` has an element for each of the block's, and no other thread stores this block.
    unsafe fn store(&self, block: usize, output: usize, results: Partials) {
        let tile = self.result_tile(block);
        let element = self.operands.plan.stores[output].element;
        let elements = tile.of(self.operands.outputs[output]);
        // SAFETY: the caller's promise. The tile is at 0 in the reduced dimensions, so it lies in the outputs.
        unsafe {
            transfer::store(element, results.values, elements);
            if let Some(positions) = self.positions {
                transfer::store(Element::I64, results.positions.cast(), tile.of(positions));
            }
        }
    }
}

/// Columns run along the last kept dimension or the last reduced one, whichever the inputs are closer to contiguous in.
///
/// A tile has several rows only if it spans all the columns. So in a block, each tile's lanes start the whole one's.
fn tiling(inputs: &[&Tensor], kept: usize, tile_size: usize) -> Tiling {
    let shape = inputs[0].shape();
    let (last_kept, last) = (kept - 1, shape.len() - 1);
    let cost = |dim: usize| {
        let strided = inputs.iter().filter(|input| input.strides()[dim].unsigned_abs() > 1).count();
        (shape[dim] < SHORT_ROW, strided, -shape[dim].min(tile_size as i64))
    };
    let (column_dim, row_dim) = if cost(last_kept) < cost(last) {
        (last_kept, last)
    } else {
        // This is the last kept dimension if only one is reduced.
        (last, last - 1)
    };
    Tiling::new(shape, column_dim, tile_size).with_rows(Some(row_dim), tile_size)
}

/// What one task reduces its parts with.
struct Worker<'a> {
    reduction: &'a Reduction<'a>,
    machine: Machine<'a>,
    /// For each output.
    cascades: Vec<Cascade>,
    /// A tile's positions, and the values and positions of its folded rows.
    memory: Buffer,
}

impl<'a> Worker<'a> {
    fn new(reduction: &'a Reduction<'a>) -> Self {
        let capacity = reduction.tiling.capacity();
        let cascade = |&combiner| Cascade::new(combiner, reduction.tiles_in_block, capacity);
        Self {
            reduction,
            machine: Machine::new(reduction.operands, capacity),
            cascades: reduction.combiners.iter().map(cascade).collect(),
            memory: Buffer::new(3, capacity * size_of::<i64>()),
        }
    }

    /// Gives `finish` each output's results for a part. Parts are numbered block by block.
    fn reduce(&mut self, part: usize, finish: &dyn Fn(usize, Partials)) {
        let Reduction { tiling, tiles_in_block, parts_in_block, .. } = self.reduction;
        let first = part / parts_in_block * tiles_in_block;
        // The tiles are combined at the size of this one. A part is long enough to have one as large.
        let whole = tiling.tile(first);
        for number in share(*tiles_in_block, *parts_in_block, part % parts_in_block) {
            let tile = if number == 0 { whole } else { tiling.tile(first + number) };
            self.add(&tile);
        }
        let Tile { rows, columns, .. } = whole;
        let folded = Partials { values: self.memory.slot(1), positions: self.memory.slot(2).cast() };
        for (output, (cascade, combiner)) in self.cascades.iter_mut().zip(&self.reduction.combiners).enumerate() {
            let combined = cascade.finish();
            // SAFETY: the cascade's result has a whole tile's elements, and `folded` has room for as many.
            unsafe {
                match (self.reduction.reduces_rows(), self.reduction.reduces_columns()) {
                    (true, true) => combiner.fold_rows(folded, combined, 1, rows * columns),
                    (false, _) => combiner.fold_rows(folded, combined, rows, columns),
                    (true, false) => combiner.fold_columns(combined, rows, columns),
                }
            }
            finish(output, if self.reduction.reduces_columns() { folded } else { combined });
        }
    }

    fn add(&mut self, tile: &Tile) {
        let positions = self.memory.slot(0).cast();
        // SAFETY: the tile is the tiling's, whose capacity everything here has.
        unsafe {
            self.machine.evaluate(tile);
            if self.reduction.positions.is_some() {
                transfer::count(tile.ramp(0, &self.reduction.position_steps), positions);
            }
            for (output, cascade) in self.cascades.iter_mut().enumerate() {
                cascade.add(Partials { values: self.machine.stored(output).cast_mut(), positions }, tile.len());
            }
        }
    }
}
