//! Kernels whose vectors run across channels. A row is all the channels at one position.
//!
//! What belongs to a channel is kept in a [`Table`]. Rows are taken several at a time, to share the trip there.

use super::{Affine, INPUT, Orientation, Run, Sums, Tile};
use crate::simd::{Element, Memory, Real};

const ROWS: usize = 4;

/// `N` values for each channel, in the order of the lanes that the channel is loaded into.
#[repr(align(64))]
struct Table<R, const N: usize>([[R; Orientation::Columns.max_channels()]; N]);

impl<R: Real, const N: usize> Table<R, N> {
    #[inline(always)]
    fn new() -> Self {
        Self([[R::default(); _]; N])
    }

    /// # Safety
    /// `slot` is a multiple of the lanes, and below the most channels.
    #[inline(always)]
    unsafe fn load<V: Memory<R>>(&self, slot: usize) -> [V; N] {
        let mut vectors = [V::zero(); N];
        for (vector, values) in vectors.iter_mut().zip(&self.0) {
            // SAFETY: the most channels is a multiple of the lanes too.
            *vector = unsafe { V::load(values.as_ptr().add(slot)) };
        }
        vectors
    }

    /// # Safety
    /// As for `load`.
    #[inline(always)]
    unsafe fn store<V: Memory<R>>(&mut self, slot: usize, vectors: [V; N]) {
        for (vector, values) in vectors.iter().zip(&mut self.0) {
            // SAFETY: as in `load`.
            unsafe { vector.store(values.as_mut_ptr().add(slot)) };
        }
    }
}

/// How many channels are loaded as whole pairs of vectors.
#[inline(always)]
fn paired<T: Element, V: Memory<T>>(channels: usize) -> usize {
    channels - channels % (2 * V::LANES)
}

/// A channel's place in a [`Table`].
#[inline(always)]
fn slot<T: Element, V: Memory<T>>(channel: usize, channels: usize) -> usize {
    let within = channel % (2 * V::LANES);
    let is_shuffled = V::PAIR_IS_EVEN_ODD && channel < paired::<T, V>(channels);
    if is_shuffled { channel - within + within / 2 + within % 2 * V::LANES } else { channel }
}

#[inline(always)]
fn rows<T: Element, const BACKWARD: bool, const N: usize>(
    tile: &Tile,
    outer: usize,
    inner: usize,
) -> [Run<T, BACKWARD>; N] {
    std::array::from_fn(|row| Run::at(tile, 0, outer, inner + row))
}

/// # Safety
/// As for [`super::reduce`].
#[inline(always)]
pub unsafe fn reduce<T: Element, V: Memory<T> + Memory<T::Scalar>, const BACKWARD: bool>(
    tile: &Tile,
    sums: &mut [Sums],
) {
    let channels = tile.channels;
    let sums = &mut sums[..channels];
    let (mut centers, mut totals) = (Table::new(), Table::new());
    for (channel, sums) in sums.iter().enumerate() {
        centers.0[0][slot::<T, V>(channel, channels)] = if BACKWARD {
            Real::from_f64(sums.center)
        } else {
            // SAFETY: this is in the tile's first row.
            unsafe { tile.operands[INPUT].at::<T>(channel, 0, 0).read() }.widen()
        };
    }
    let grouped = tile.inner - tile.inner % ROWS;
    for outer in 0..tile.outer {
        // SAFETY: the rows lie in the tile.
        unsafe {
            for inner in (0..grouped).step_by(ROWS) {
                reduce_rows::<T, V, BACKWARD, ROWS>(rows(tile, outer, inner), channels, &centers, &mut totals);
            }
            for inner in grouped..tile.inner {
                reduce_rows::<T, V, BACKWARD, 1>(rows(tile, outer, inner), channels, &centers, &mut totals);
            }
        }
    }
    for (channel, sums) in sums.iter_mut().enumerate() {
        let slot = slot::<T, V>(channel, channels);
        let [center, linear, quadratic] = [centers.0[0][slot], totals.0[0][slot], totals.0[1][slot]].map(Into::into);
        let own = Sums { center, linear, quadratic };
        if BACKWARD { sums.add(own) } else { sums.add_recentered(own, (tile.outer * tile.inner) as f64) }
    }
}

/// # Safety
/// Each row has `channels` elements, which the tables have room for.
#[inline(always)]
unsafe fn reduce_rows<T: Element, V: Memory<T> + Memory<T::Scalar>, const BACKWARD: bool, const N: usize>(
    rows: [Run<T, BACKWARD>; N],
    channels: usize,
    centers: &Table<T::Scalar, 1>,
    totals: &mut Table<T::Scalar, 2>,
) {
    let paired = paired::<T, V>(channels);
    let mut start = 0;
    // SAFETY: every access to a row ends within its channels.
    unsafe {
        while start < paired {
            let ([first_center], [second_center]) = (centers.load::<V>(start), centers.load::<V>(start + V::LANES));
            let (mut first, mut second) = (totals.load(start), totals.load(start + V::LANES));
            for row in &rows {
                let pair = row.load_pair(start);
                pair[0].accumulate(first_center, &mut first);
                pair[1].accumulate(second_center, &mut second);
            }
            totals.store(start, first);
            totals.store(start + V::LANES, second);
            start += 2 * V::LANES;
        }
        while start < channels {
            let ([center], mut total) = (centers.load::<V>(start), totals.load(start));
            for row in &rows {
                row.load(start, channels - start).accumulate(center, &mut total);
            }
            totals.store(start, total);
            start += V::LANES;
        }
    }
}

/// # Safety
/// As for [`super::map`].
#[inline(always)]
pub unsafe fn map<T: Element, V: Memory<T> + Memory<T::Scalar>, const BACKWARD: bool>(tile: &Tile, affines: &[Affine]) {
    let channels = tile.channels;
    let mut table = Table::new();
    for (channel, affine) in affines[..channels].iter().enumerate() {
        let slot = slot::<T, V>(channel, channels);
        for (values, value) in
            table.0.iter_mut().zip([affine.center, affine.scale, affine.shift, affine.gradient_scale])
        {
            values[slot] = Real::from_f64(value);
        }
    }
    let grouped = tile.inner - tile.inner % ROWS;
    for outer in 0..tile.outer {
        // SAFETY: the rows lie in the tile.
        unsafe {
            for inner in (0..grouped).step_by(ROWS) {
                map_rows::<T, V, BACKWARD, ROWS>(rows(tile, outer, inner), channels, &table);
            }
            for inner in grouped..tile.inner {
                map_rows::<T, V, BACKWARD, 1>(rows(tile, outer, inner), channels, &table);
            }
        }
    }
}

/// # Safety
/// As for `reduce_rows`.
#[inline(always)]
unsafe fn map_rows<T: Element, V: Memory<T> + Memory<T::Scalar>, const BACKWARD: bool, const N: usize>(
    rows: [Run<T, BACKWARD>; N],
    channels: usize,
    affines: &Table<T::Scalar, 4>,
) {
    let paired = paired::<T, V>(channels);
    let mut start = 0;
    // SAFETY: every access to a row ends within its channels.
    unsafe {
        while start < paired {
            let (first, second) = (affines.load::<V>(start), affines.load::<V>(start + V::LANES));
            for row in &rows {
                let pair = row.load_pair(start);
                V::store_pair([pair[0].apply(first), pair[1].apply(second)], row.output.add(start));
            }
            start += 2 * V::LANES;
        }
        while start < channels {
            let affine = affines.load::<V>(start);
            for row in &rows {
                row.store(start, channels - start, row.load(start, channels - start).apply(affine));
            }
            start += V::LANES;
        }
    }
}
