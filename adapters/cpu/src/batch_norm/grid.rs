//! Cuts a pass into tasks.
//!
//! A task is a block of channels over a band of positions, and a band is one or more stripes. Stripes depend only on
//! the layout and are added as one binary tree, and a channel's arithmetic does not depend on its block. So any number
//! of threads gives the same bits.

use super::bundle::{Bundle, WIDTH, bundles, on_bundles};
use super::layout::Layout;
use super::per_channel::Values;
use super::tile::{Affine, Orientation, Sums};
use std::ops::Range;

/// Enough tasks for most machines.
const MAX_STRIPES: usize = 64;
/// Over all stripes and channels. It bounds the memory of a pass whatever the shape.
const MAX_PARTIAL_SUMS: usize = 1 << 17;
/// Less work than this is not worth a thread.
const THREAD_ELEMENTS: usize = 16 << 10;
/// A task or a stripe must start its streams of reads anew. With this much work, that hardly counts.
const TASK_ELEMENTS: usize = 256 << 10;
/// So that a thread that is late or slow leaves the others little to wait for.
const MAX_TASKS_PER_THREAD: usize = 4;
/// Each stripe of rows pays to prepare and finish its columns. With this many rows, that hardly counts.
const STRIPE_ROWS: usize = 192;
/// Fewer rows are not worth a thread of their own.
const THREAD_ROWS: usize = 48;
/// A core fetches well past the end of what it writes. In narrower blocks of columns, it would take most of the next
/// block's lines from the core that is writing those.
const MIN_BLOCK_BYTES: usize = 4096;
/// What a part should read at most, to find it in cache on the second pass.
const CACHED_BYTES: usize = 1 << 20;
/// A part may read up to four times that, to have this much of each sample in one piece.
const PIECE_BYTES: usize = 32 << 10;
/// An output that would push itself out of the cache is better written past it. Each thread brings some cache, but
/// most is shared.
const CACHED_OUTPUT_BYTES_PER_THREAD: usize = 2 << 20;
const MAX_CACHED_OUTPUT_BYTES: usize = 6 << 20;

#[derive(Clone, Copy)]
pub struct Grid<'a> {
    pub layout: &'a Layout<'a>,
    /// Channels in a block.
    block: usize,
    /// A power of two.
    stripes: usize,
    /// A power of two, and no more than the stripes. With one, a task need not wait for others between the passes.
    pub bands: usize,
    is_output_large: bool,
}

impl<'a> Grid<'a> {
    pub fn new(layout: &'a Layout<'a>, threads: usize) -> Self {
        let stripes = stripes(layout);
        // Bands are shared evenly only by a power of two, or if there are many.
        let least = if threads.is_power_of_two() { 1 } else { MAX_TASKS_PER_THREAD };
        let tasks = threads * (layout.elements() / threads / TASK_ELEMENTS).clamp(least, MAX_TASKS_PER_THREAD);
        let most_bands = tasks.next_power_of_two().min(stripes);
        let (bands, blocks) = match layout.orientation {
            _ if layout.is_staged() => (most_bands, 1),
            Orientation::Planes if threads == 1 => (1, 1),
            Orientation::Planes if layout.channels >= MAX_TASKS_PER_THREAD * threads => (1, tasks),
            Orientation::Planes => (most_bands, (MAX_TASKS_PER_THREAD * threads).div_ceil(most_bands)),
            Orientation::Columns => (most_bands, column_blocks(layout, threads.div_ceil(most_bands))),
        };
        let cached_bytes = MAX_CACHED_OUTPUT_BYTES.min(threads * CACHED_OUTPUT_BYTES_PER_THREAD);
        let is_output_large = layout.elements() >= cached_bytes / layout.dtype.size();
        Self { layout, block: block_size(layout, blocks.max(1)), stripes, bands, is_output_large }
    }

    /// How many channels to take through both passes before going on to the next.
    pub fn cached_channels(&self) -> usize {
        if self.layout.orientation == Orientation::Columns || self.layout.is_staged() {
            return self.block;
        }
        let cached = (CACHED_BYTES / self.layout.channel_bytes().max(1)).max(1);
        let channels = (PIECE_BYTES / self.layout.run_bytes()).clamp(cached, 4 * cached);
        if channels > WIDTH { channels.next_multiple_of(WIDTH) } else { channels }
    }

    pub fn blocks(&self) -> usize {
        self.layout.channels.div_ceil(self.block)
    }

    pub fn channels(&self, block: usize) -> Range<usize> {
        block * self.block..((block + 1) * self.block).min(self.layout.channels)
    }

    /// The sums about `center`, or about 0 without one.
    pub fn sum(&self, channels: &Range<usize>, band: usize, center: Option<Values>) -> Vec<Sums> {
        add_as_tree(self.stripes_of(band), &mut |stripe| {
            let mut sums = Vec::with_capacity(channels.len().div_ceil(WIDTH));
            on_bundles! {
                for bundle in bundles(channels.clone()) {
                    let center = if let Some(center) = center { center.get(&bundle) } else { Bundle::default() };
                    sums.push(Sums::about(center));
                }
            }
            self.layout.reduce(channels.clone(), self.positions_of(stripe..stripe + 1), &mut sums);
            sums
        })
    }

    /// # Safety
    /// No other thread has these channels of the band, which are a block or `cached_channels` of one.
    pub unsafe fn map(&self, channels: Range<usize>, band: usize, affines: &[Affine]) {
        // SAFETY: the caller's promise, and bands and blocks are cut where the layout allows.
        unsafe { self.layout.map(channels, self.positions_of(self.stripes_of(band)), affines, self.is_output_large) }
    }

    fn stripes_of(&self, band: usize) -> Range<usize> {
        band * self.stripes / self.bands..(band + 1) * self.stripes / self.bands
    }

    fn positions_of(&self, stripes: Range<usize>) -> Range<usize> {
        let positions = self.layout.positions;
        let [start, end] = [stripes.start, stripes.end].map(|stripe| match stripe == self.stripes {
            true => positions,
            false => self.layout.cut_before(positions / self.stripes * stripe),
        });
        start..end
    }
}

pub fn worthwhile_threads(layout: &Layout) -> usize {
    layout.elements() / THREAD_ELEMENTS
}

/// Adds the sums of `leaves`, whose number is a power of two: first each half, and then the two.
pub fn add_as_tree(leaves: Range<usize>, sums_of: &mut dyn FnMut(usize) -> Vec<Sums>) -> Vec<Sums> {
    if leaves.len() == 1 {
        return sums_of(leaves.start);
    }
    let middle = leaves.start.midpoint(leaves.end);
    let mut total = add_as_tree(leaves.start..middle, sums_of);
    let second_half = add_as_tree(middle..leaves.end, sums_of);
    for (total, sums) in total.iter_mut().zip(&second_half) {
        on_bundles!(total.add(sums));
    }
    total
}

/// Rows that a tile may join are narrower than a block. Cutting them would change the order of the additions.
fn most_column_blocks(layout: &Layout) -> usize {
    layout.channels / (MIN_BLOCK_BYTES / layout.dtype.size())
}

/// How many blocks to make, where `threads` share each band.
fn column_blocks(layout: &Layout, threads: usize) -> usize {
    let most = most_column_blocks(layout);
    if most < threads || layout.positions >= STRIPE_ROWS {
        return threads.min(most);
    }
    // A few rows are read fast enough in pieces, and what a kernel keeps for a piece stays in the first cache.
    (layout.channels * layout.dtype.size()).div_ceil(MIN_BLOCK_BYTES).next_multiple_of(threads)
}

/// How many stripes the layout repays, whatever the number of threads.
fn stripes(layout: &Layout) -> usize {
    let (channels, positions) = (layout.channels.max(1), layout.positions);
    let stripes = match layout.orientation {
        Orientation::Planes => (MAX_STRIPES / channels).min(positions / THREAD_ELEMENTS),
        Orientation::Columns => {
            let cheap = (positions / STRIPE_ROWS).min(layout.elements() / TASK_ELEMENTS);
            // A second thread gains the most, so it is worth a stripe that is not cheap.
            let needs_two =
                most_column_blocks(layout) < 2 && positions >= 2 * THREAD_ROWS && worthwhile_threads(layout) > 1;
            cheap.max(if needs_two { 2 } else { 1 }).min(MAX_PARTIAL_SUMS / channels)
        }
    };
    1 << stripes.clamp(1, MAX_STRIPES).ilog2()
}

/// The channels in each of about `blocks` equal blocks, or of more if those would be too large.
fn block_size(layout: &Layout, blocks: usize) -> usize {
    if layout.is_staged() {
        return layout.max_channels();
    }
    let blocks = layout.channels.div_ceil(layout.max_channels()).max(1).next_multiple_of(blocks);
    let size = layout.channels.div_ceil(blocks).max(1);
    match layout.orientation {
        // Whole pairs of vectors, and so whole bytes of a mask.
        Orientation::Columns => size.next_multiple_of(2 * WIDTH),
        Orientation::Planes if size > 4 * WIDTH => size.next_multiple_of(WIDTH),
        Orientation::Planes => size,
    }
}
