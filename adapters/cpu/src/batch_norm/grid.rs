//! Cuts a pass into tasks.
//!
//! A task is a block of channels over a stripe of positions, or over all stripes in turn. Stripes depend only on the
//! layout and are added in order, and a channel's arithmetic does not depend on its block. So any number of threads
//! gives the same bits.

use super::bundle::{Bundle, WIDTH, bundles, on_bundles};
use super::layout::Layout;
use super::per_channel::Values;
use super::tile::{Affine, Orientation, Sums};
use opdock_sdk::{Result, try_reserve};
use std::ops::Range;

/// Enough tasks for most machines.
const MAX_STRIPES: usize = 64;
/// Over all stripes and channels. It bounds the memory of a pass whatever the shape.
const MAX_PARTIAL_SUMS: usize = 1 << 17;
/// So that a thread that is late or slow leaves the others little to wait for.
const TASKS_PER_THREAD: usize = 4;
/// Less work than this is not worth a task.
const MIN_TASK_ELEMENTS: usize = 16 << 10;
/// The arithmetic between the passes takes about as long as this many elements of a channel.
const CHANNEL_ELEMENTS: usize = 16;
/// Each stripe of rows pays to prepare and finish its columns.
const MIN_STRIPE_ROWS: usize = 96;
/// Narrower blocks of columns would read memory in pieces that are too short.
const MIN_BLOCK_COLUMNS: usize = 128;
/// What a part should read at most, to find it in cache on the second pass.
const CACHED_BYTES: usize = 512 << 10;

#[derive(Clone, Copy)]
pub struct Grid<'a> {
    pub layout: &'a Layout<'a>,
    /// Channels in a block.
    block: usize,
    pub stripes: usize,
    /// Whether each stripe is a task. Otherwise one thread has all of a block, and need not wait between the passes.
    pub shares_stripes: bool,
}

impl<'a> Grid<'a> {
    pub fn new(layout: &'a Layout<'a>, threads: usize) -> Self {
        let channels = layout.channels;
        let stripes = stripes(layout).min(worthwhile_tasks(layout)).clamp(1, MAX_STRIPES);
        // A power of two divides evenly among most numbers of threads.
        let stripes = 1 << stripes.ilog2();
        let (tasks, max_blocks) = match layout.orientation {
            _ if layout.is_staged() || threads == 1 => (threads, 1),
            Orientation::Planes => (TASKS_PER_THREAD * threads, channels),
            // Joining changes the order of the additions, and needs whole rows.
            Orientation::Columns if layout.joined_rows() > 1 => (threads, 1),
            Orientation::Columns => (threads, channels / MIN_BLOCK_COLUMNS),
        };
        let has_enough_planes = layout.orientation == Orientation::Planes && max_blocks >= tasks;
        let shares_stripes = stripes > 1 && tasks > 1 && !has_enough_planes;
        let blocks = if shares_stripes { tasks.div_ceil(stripes) } else { tasks };
        Self { layout, block: block_size(layout, blocks.min(max_blocks)), stripes, shares_stripes }
    }

    /// How many channels to take through both passes before going on to the next.
    pub fn cached_channels(&self) -> usize {
        if self.layout.orientation == Orientation::Columns || self.layout.is_staged() {
            return self.block;
        }
        let channels = (CACHED_BYTES / self.layout.channel_bytes().max(1)).max(1);
        if channels > WIDTH { channels.next_multiple_of(WIDTH) } else { channels }
    }

    pub fn blocks(&self) -> usize {
        self.layout.channels.div_ceil(self.block)
    }

    pub fn channels(&self, block: usize) -> Range<usize> {
        block * self.block..((block + 1) * self.block).min(self.layout.channels)
    }

    pub fn positions(&self, stripe: usize) -> Range<usize> {
        let start = |stripe| self.layout.cut_before(self.layout.positions / self.stripes * stripe);
        start(stripe)..if stripe + 1 == self.stripes { self.layout.positions } else { start(stripe + 1) }
    }

    pub fn sum(&self, channels: Range<usize>, stripe: usize, center: Option<Values>) -> Vec<Sums> {
        let mut sums = Vec::with_capacity(channels.len().div_ceil(WIDTH));
        on_bundles! {
            for bundle in bundles(channels.clone()) {
                sums.push(Sums::about(if let Some(center) = center { center.get(&bundle) } else { Bundle::default() }));
            }
        }
        self.layout.reduce(channels, self.positions(stripe), &mut sums);
        sums
    }

    pub fn sum_all_stripes(&self, channels: Range<usize>, center: Option<Values>) -> Vec<Sums> {
        add_in_order((0..self.stripes).map(|stripe| self.sum(channels.clone(), stripe, center)))
    }

    /// Room for the affines of all blocks, each of which starts a bundle.
    pub fn room_for_affines(&self) -> Result<Vec<Affine>> {
        let mut affines = Vec::new();
        try_reserve(&mut affines, self.blocks() * self.block.div_ceil(WIDTH))?;
        Ok(affines)
    }

    pub fn affines_of<'b>(&self, block: usize, all: &'b [Affine]) -> &'b [Affine] {
        &all[block * self.block.div_ceil(WIDTH)..][..self.channels(block).len().div_ceil(WIDTH)]
    }

    /// # Safety
    /// No other thread has these channels.
    pub unsafe fn map_all_stripes(&self, channels: Range<usize>, affines: &[Affine]) {
        // Last first: that is what the reduction left in cache.
        for stripe in (0..self.stripes).rev() {
            // SAFETY: the caller's promise.
            unsafe { self.layout.map(channels.clone(), self.positions(stripe), affines) };
        }
    }
}

pub fn worthwhile_tasks(layout: &Layout) -> usize {
    (layout.channels.saturating_mul(layout.positions.saturating_add(CHANNEL_ELEMENTS)) / MIN_TASK_ELEMENTS).max(1)
}

/// How many stripes the layout repays, whatever the number of threads.
fn stripes(layout: &Layout) -> usize {
    let (channels, positions) = (layout.channels.max(1), layout.positions);
    match layout.orientation {
        Orientation::Planes => (MAX_STRIPES / channels).min(positions / MIN_TASK_ELEMENTS),
        // One thread adds up the stripes, so their number grows only as a root.
        Orientation::Columns => {
            (MAX_PARTIAL_SUMS / channels).min(positions / MIN_STRIPE_ROWS).min(positions.isqrt() / 4)
        }
    }
}

/// The channels in each of about `blocks` equal blocks, or of more if those would be too large.
fn block_size(layout: &Layout, blocks: usize) -> usize {
    if layout.is_staged() {
        return layout.max_channels();
    }
    let blocks = blocks.max(1);
    let blocks = layout.channels.div_ceil(layout.max_channels()).max(1).next_multiple_of(blocks);
    let size = layout.channels.div_ceil(blocks).max(1);
    match layout.orientation {
        // Whole pairs of vectors, and so whole bytes of a mask.
        Orientation::Columns => size.next_multiple_of(2 * WIDTH),
        Orientation::Planes if size > 4 * WIDTH => size.next_multiple_of(WIDTH),
        Orientation::Planes => size,
    }
}

pub fn add_in_order(stripes: impl Iterator<Item = Vec<Sums>>) -> Vec<Sums> {
    fn add(mut total: Vec<Sums>, stripe: Vec<Sums>) -> Vec<Sums> {
        on_bundles! {
            for (total, sums) in total.iter_mut().zip(&stripe) {
                total.add(sums);
            }
        }
        total
    }
    stripes.reduce(add).expect("there is always a stripe")
}
