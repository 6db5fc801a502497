//! Runs the tasks of a pass on a call's threads.

use super::bundle::bundles;
use super::grid::{Grid, add_in_order, worthwhile_tasks};
use super::layout::Layout;
use super::per_channel::Values;
use super::tile::{Affine, Sums};
use crate::threads::Threads;
use opdock_sdk::{Call, Result};
use std::ops::Range;
use std::sync::OnceLock;

/// Takes the sums of a bundle of channels, on any thread.
pub type Finish<'a, R> = &'a (dyn Fn(&Range<usize>, &Sums) -> R + Sync);

#[derive(Clone, Copy)]
pub struct Schedule<'a> {
    grid: Grid<'a>,
    threads: Threads<'a>,
}

impl<'a> Schedule<'a> {
    pub fn new(call: &'a Call, layout: &'a Layout<'a>) -> Self {
        let threads = Threads::of(call).at_most(worthwhile_tasks(layout));
        Self { grid: Grid::new(layout, threads.count()), threads }
    }

    /// Calls `finish` once for each bundle of channels, with its sums about `center`, or about 0 without one.
    pub fn reduce(self, center: Option<Values>, finish: Finish<()>) -> Result {
        let Self { grid, threads } = self;
        if grid.shares_stripes {
            return self.reduce_stripes(center, &mut |channels, sums| finish(channels, sums));
        }
        threads.parallel_for(grid.blocks(), &|block| {
            let sums = grid.sum_all_stripes(grid.channels(block), center);
            bundles(grid.channels(block)).zip(&sums).for_each(|(channels, sums)| finish(&channels, sums));
        })
    }

    /// Writes the outputs from the `affine` of each bundle of channels.
    pub fn map(self, affine: &(dyn Fn(&Range<usize>) -> Affine + Sync)) -> Result {
        let Self { grid, threads } = self;
        let of_block = |block| bundles(grid.channels(block)).map(|channels| affine(&channels));
        if grid.shares_stripes {
            let mut affines = grid.room_for_affines()?;
            affines.extend((0..grid.blocks()).flat_map(of_block));
            return self.map_stripes(&affines);
        }
        threads.last_first().parallel_for(grid.blocks(), &|block| {
            // SAFETY: blocks cover separate elements.
            unsafe { grid.map_all_stripes(grid.channels(block), &Vec::from_iter(of_block(block))) };
        })
    }

    /// `reduce` and then `map`. Where the layout allows, both run on a part of a block while it is in cache, so that
    /// memory is read once.
    pub fn reduce_and_map(self, center: Option<Values>, finish: Finish<Affine>) -> Result {
        let Self { grid, threads } = self;
        if grid.shares_stripes {
            // Reserved first, so that running out of memory leaves the running statistics as they were.
            let mut affines = grid.room_for_affines()?;
            self.reduce_stripes(center, &mut |channels, sums| affines.push(finish(channels, sums)))?;
            return self.map_stripes(&affines);
        }
        let part = grid.cached_channels();
        threads.parallel_for(grid.blocks(), &|block| {
            let block = grid.channels(block);
            for channels in block.clone().step_by(part).map(|first| first..block.end.min(first + part)) {
                let sums = grid.sum_all_stripes(channels.clone(), center);
                let affines = bundles(channels.clone()).zip(&sums).map(|(bundle, sums)| finish(&bundle, sums));
                // SAFETY: blocks cover separate elements.
                unsafe { grid.map_all_stripes(channels, &Vec::from_iter(affines)) };
            }
        })
    }

    /// Calls `finish` on this thread, in the order of the channels.
    fn reduce_stripes(self, center: Option<Values>, finish: &mut dyn FnMut(&Range<usize>, &Sums)) -> Result {
        let Self { grid, threads } = self;
        let blocks = grid.blocks();
        let mut parts = vec![OnceLock::new(); blocks * grid.stripes];
        threads.parallel_for(parts.len(), &|task| {
            parts[task].get_or_init(|| grid.sum(grid.channels(task % blocks), task / blocks, center));
        })?;
        for block in 0..blocks {
            let stripes = parts[block..].iter_mut().step_by(blocks);
            let sums = add_in_order(stripes.map(|part| part.take().expect("parallel_for runs every task")));
            bundles(grid.channels(block)).zip(&sums).for_each(|(channels, sums)| finish(&channels, sums));
        }
        Ok(())
    }

    fn map_stripes(self, affines: &[Affine]) -> Result {
        let Self { grid, threads } = self;
        let blocks = grid.blocks();
        threads.last_first().parallel_for(blocks * grid.stripes, &|task| {
            let (block, stripe) = (task % blocks, task / blocks);
            // SAFETY: tasks cover separate elements.
            unsafe { grid.layout.map(grid.channels(block), grid.positions(stripe), grid.affines_of(block, affines)) };
        })
    }
}
