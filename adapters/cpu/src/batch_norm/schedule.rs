//! Runs the tasks of a pass on a call's threads.
//!
//! Little passes between threads, since a line from another core can take as long as one from memory. A thread has the
//! same elements in every pass, adds up its own stripes, and works out its own affines.

use super::bundle::{WIDTH, bundles};
use super::grid::{Grid, add_as_tree, worthwhile_threads};
use super::layout::Layout;
use super::per_channel::Values;
use super::tile::{Affine, Sums};
use crate::threads::Threads;
use opdock_sdk::{Call, Result};
use std::ops::Range;
use std::sync::OnceLock;

/// Takes the sums of a bundle of channels, on any thread.
pub type FromSums<'a, R> = &'a (dyn Fn(&Range<usize>, &Sums) -> R + Sync);

#[derive(Clone, Copy)]
pub struct Schedule<'a> {
    grid: Grid<'a>,
    threads: Threads<'a>,
}

impl<'a> Schedule<'a> {
    pub fn new(call: &'a Call, layout: &'a Layout<'a>) -> Self {
        let threads = Threads::of(call).at_most(worthwhile_threads(layout));
        Self { grid: Grid::new(layout, threads.count()), threads }
    }

    /// Calls `finish` once for each bundle of channels, with its sums about `center`, or about 0 without one.
    pub fn reduce(self, center: Option<Values>, finish: FromSums<()>) -> Result {
        let Self { grid, threads } = self;
        if grid.bands > 1 {
            return self.reduce_bands(center, finish).map(drop);
        }
        threads.parallel_for(grid.blocks(), &|block| {
            let channels = grid.channels(block);
            finish_all(&channels, &grid.sum(&channels, 0, center), finish);
        })
    }

    /// Writes the outputs from the `affine` of each bundle of channels.
    pub fn map(self, affine: &(dyn Fn(&Range<usize>) -> Affine + Sync)) -> Result {
        self.map_blocks(&|_, channels| affine(channels))
    }

    /// `reduce` and then `map`. Where the layout allows, both run on a part of a block while it is in cache, so that
    /// memory is read once. `affine` may read what `finish` has written.
    pub fn reduce_and_map(self, center: Option<Values>, finish: FromSums<()>, affine: FromSums<Affine>) -> Result {
        let Self { grid, threads } = self;
        if grid.bands > 1 {
            let sums = self.reduce_bands(center, finish)?;
            return self.map_blocks(&|block, channels| {
                affine(channels, &sums[block][(channels.start - grid.channels(block).start) / WIDTH])
            });
        }
        let part = grid.cached_channels();
        threads.parallel_for(grid.blocks(), &|block| {
            let block = grid.channels(block);
            for channels in block.clone().step_by(part).map(|first| first..block.end.min(first + part)) {
                let sums = grid.sum(&channels, 0, center);
                finish_all(&channels, &sums, finish);
                let affines = bundles(channels.clone()).zip(&sums).map(|(bundle, sums)| affine(&bundle, sums));
                // SAFETY: blocks cover separate elements.
                unsafe { grid.map(channels, 0, &Vec::from_iter(affines)) };
            }
        })
    }

    /// Calls `finish` on this thread, and gives each block's sums.
    fn reduce_bands(self, center: Option<Values>, finish: FromSums<()>) -> Result<Vec<Vec<Sums>>> {
        let Self { grid, threads } = self;
        let blocks = grid.blocks();
        let mut parts = vec![OnceLock::new(); blocks * grid.bands];
        threads.parallel_for(parts.len(), &|task| {
            parts[task].get_or_init(|| grid.sum(&grid.channels(task % blocks), task / blocks, center));
        })?;
        let finish_block = |block: usize| {
            let mut of_band = |band: usize| parts[band * blocks + block].take().expect("parallel_for runs every task");
            let sums = add_as_tree(0..grid.bands, &mut of_band);
            finish_all(&grid.channels(block), &sums, finish);
            sums
        };
        Ok((0..blocks).map(finish_block).collect())
    }

    /// `affine` takes a block, and a bundle of its channels.
    fn map_blocks(self, affine: &(dyn Fn(usize, &Range<usize>) -> Affine + Sync)) -> Result {
        let Self { grid, threads } = self;
        let blocks = grid.blocks();
        threads.last_first().parallel_for(blocks * grid.bands, &|task| {
            let (block, band) = (task % blocks, task / blocks);
            let affines = Vec::from_iter(bundles(grid.channels(block)).map(|channels| affine(block, &channels)));
            // SAFETY: tasks cover separate elements.
            unsafe { grid.map(grid.channels(block), band, &affines) };
        })
    }
}

fn finish_all(channels: &Range<usize>, sums: &[Sums], finish: FromSums<()>) {
    bundles(channels.clone()).zip(sums).for_each(|(bundle, sums)| finish(&bundle, sums));
}
