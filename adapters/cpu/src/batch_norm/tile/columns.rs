//! Kernels whose vectors run across channels. A row is all the channels at one position.
//!
//! What belongs to the channels is kept in a table, with an entry for each pair of vectors in a row. Several rows share
//! each trip there. They come from distant parts of the tile, so that each part is read in order.

use super::bounds::{INPUT, Orientation, STREAMS, Tile};
use super::channel::{Affine, Sums};
use super::form::{Form, Pair};
use super::run::{Run, TwoRuns, two_at_a_time};
use super::table::{Room, bundle_from_pairs, pair_from_bundles};
use crate::batch_norm::bundle::WIDTH;
use crate::simd::{Real, Vector};

const MAX_CHANNELS: usize = Orientation::Columns.max_channels();
const PAGE: usize = 4096;

/// The rows in each of `streams` parts. If that leaves few over, the parts are kept from being whole pages apart, where
/// they would compete for the same places in the cache.
#[inline(always)]
fn rows_per_stream(tile: &Tile, streams: usize) -> usize {
    let (most, row_bytes) = (tile.inner / streams, tile.operands[INPUT].inner.unsigned_abs());
    let is_whole_pages = |rows: usize| rows.wrapping_mul(row_bytes).is_multiple_of(PAGE);
    if most >= 32 && is_whole_pages(most) && !is_whole_pages(1) { most - 1 } else { most }
}

/// # Safety
/// As for [`super::reduce`].
#[inline(always)]
pub unsafe fn reduce<F: Form>(tile: &Tile, sums: &mut [Sums]) {
    let channels = tile.channels;
    let sums = &mut sums[..channels.div_ceil(WIDTH)];
    let part = rows_per_stream(tile, STREAMS);
    let mut room = Room::<F::Scalar, { 3 * MAX_CHANNELS }>::new();
    let table = room.entries(channels.div_ceil(F::PAIR));
    for (index, entry) in table.iter_mut().enumerate() {
        let first = index * F::PAIR;
        let center = match F::BACKWARD {
            true => pair_from_bundles::<F, _>(sums, |sums| &sums.center, first),
            // SAFETY: these channels and rows lie in the tile.
            false => unsafe { sample::<F>(tile, first, part.max(1)) },
        };
        entry.write([center, [F::Vector::zero(); 2], [F::Vector::zero(); 2]]);
    }
    // SAFETY: every entry is written.
    let table = unsafe { table.assume_init_mut() };
    for outer in 0..tile.outer {
        // SAFETY: the rows lie in the tile.
        unsafe {
            for inner in 0..part {
                let rows: [_; STREAMS] = std::array::from_fn(|stream| Run::at(tile, 0, outer, inner + stream * part));
                reduce_rows::<F>(&rows, channels, table);
            }
            for inner in STREAMS * part..tile.inner {
                reduce_rows::<F>(&[Run::at(tile, 0, outer, inner)], channels, table);
            }
        }
    }
    for (index, sums) in sums.iter_mut().enumerate() {
        let own = Sums {
            center: bundle_from_pairs::<F, 3>(table, 0, index),
            linear: bundle_from_pairs::<F, 3>(table, 1, index),
            quadratic: bundle_from_pairs::<F, 3>(table, 2, index),
        };
        if F::BACKWARD { sums.add(&own) } else { sums.add_recentered(&own, (tile.outer * tile.inner) as f64) }
    }
}

/// The mean of a few rows that are `step` apart, for the pair of channels from `first` on.
///
/// # Safety
/// The tile has the channel `first`. `step` is 1, or leaves room for a row in each stream.
#[inline(always)]
unsafe fn sample<F: Form>(tile: &Tile, first: usize, step: usize) -> Pair<F> {
    let rows = tile.inner.min(STREAMS);
    let mut sum = [F::Vector::zero(); 2];
    for row in 0..rows {
        // SAFETY: the caller's promise.
        let pair =
            unsafe { Run::<F>::at(tile, 0, 0, row * step).load(first, F::PAIR.min(tile.channels - first)) }.input;
        sum = [sum[0] + pair[0], sum[1] + pair[1]];
    }
    let weight = F::Vector::splat(Real::from_f64(1.0 / rows as f64));
    [sum[0] * weight, sum[1] * weight]
}

/// An entry of `table` is the centre, and then the terms of `Sums`.
///
/// # Safety
/// Each row has `channels` elements.
#[inline(always)]
unsafe fn reduce_rows<F: Form>(rows: &[Run<F>], channels: usize, table: &mut [[Pair<F>; 3]]) {
    let (whole, partial) = table.split_at_mut(channels / F::PAIR);
    // SAFETY: every access to a row ends within its channels.
    unsafe {
        for (index, entry) in whole.iter_mut().enumerate() {
            reduce_pair(rows, index * F::PAIR, F::PAIR, entry);
        }
        if let [entry] = partial {
            reduce_pair(rows, whole.len() * F::PAIR, channels % F::PAIR, entry);
        }
    }
}

/// # Safety
/// Each row has `count` elements from `start` on.
#[inline(always)]
unsafe fn reduce_pair<F: Form>(rows: &[Run<F>], start: usize, count: usize, entry: &mut [Pair<F>; 3]) {
    let [center, linear, quadratic] = entry;
    let mut terms = [*linear, *quadratic];
    for row in rows {
        // SAFETY: the caller's promise.
        unsafe { row.load(start, count) }.accumulate(*center, &mut terms);
    }
    [*linear, *quadratic] = terms;
}

/// # Safety
/// As for [`super::map`], and the thread finishes the streaming afterwards.
#[inline(always)]
pub unsafe fn map<F: Form>(tile: &Tile, affines: &[Affine]) {
    let channels = tile.channels;
    let mut room = Room::<F::Scalar, { 4 * MAX_CHANNELS }>::new();
    let table = room.entries(channels.div_ceil(F::PAIR));
    for (index, entry) in table.iter_mut().enumerate() {
        entry.write([
            pair_from_bundles::<F, _>(affines, |affine| &affine.center, index * F::PAIR),
            pair_from_bundles::<F, _>(affines, |affine| &affine.scale, index * F::PAIR),
            pair_from_bundles::<F, _>(affines, |affine| &affine.shift, index * F::PAIR),
            pair_from_bundles::<F, _>(affines, |affine| &affine.gradient_scale, index * F::PAIR),
        ]);
    }
    // SAFETY: every entry is written.
    let (whole, partial) = unsafe { table.assume_init_ref() }.split_at(channels / F::PAIR);
    let bypass_cache_from = (tile.bypass_cache && partial.is_empty()).then_some(0);
    for outer in 0..tile.outer {
        for [first, second] in two_at_a_time(tile.inner, rows_per_stream(tile, 2)) {
            let rows = [Run::<F>::at(tile, 0, outer, first), Run::at(tile, 0, outer, second)];
            let rows = TwoRuns::new(rows, first == second, bypass_cache_from);
            // SAFETY: the rows lie in the tile, and every access ends within their channels.
            unsafe {
                for (index, &affine) in whole.iter().enumerate() {
                    rows.map(index * F::PAIR, F::PAIR, &affine);
                }
                if let [affine] = partial {
                    rows.map(whole.len() * F::PAIR, channels % F::PAIR, affine);
                }
            }
        }
    }
}
