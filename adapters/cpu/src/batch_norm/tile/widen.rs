//! Tiles whose runs are too short to fill vectors, seen as wide rows in which several columns belong to one channel.

use super::bounds::{MASK, Operand, Orientation, Tile, are_adjacent};
use super::channel::{Affine, Sums};
use crate::batch_norm::bundle::{Bundle, WIDTH};
use crate::simd::MAX_LANES;
use opdock_sdk::Float;

/// Planes of at most this many elements are joined into rows.
pub const MAX_JOINED_PLANE: usize = MAX_LANES;
/// With fewer wide rows than this, preparing their columns costs more than it saves.
const MIN_ROWS: usize = 8;
/// A narrower row has too little work for the step from one row to the next.
const MIN_COLUMNS: usize = 64;
/// A wider row loses little to a partial vector at its end.
const MAX_JOINED_CHANNELS: usize = 512;

/// How many rows make a wide one, which is a whole number of pairs of vectors. 1 if they are better left alone.
pub fn joined_rows(channels: usize) -> usize {
    if !(1..MAX_JOINED_CHANNELS).contains(&channels) {
        return 1;
    }
    let for_whole_pairs = (2 * MAX_LANES) >> (channels | (2 * MAX_LANES)).trailing_zeros();
    let rows = MIN_COLUMNS.div_ceil(channels).next_multiple_of(for_whole_pairs);
    if rows * channels <= Orientation::Columns.max_channels() { rows } else { 1 }
}

pub fn has_dense_rows(operands: &[Operand; 5], channels: usize, dtype: Float) -> bool {
    are_adjacent(operands, dtype, channels, |operand| operand.inner)
}

pub struct Widened {
    pub tile: Tile,
    /// Rows that did not make up a wide one.
    pub rest: Option<Tile>,
    channels: usize,
    /// How many adjacent columns share a channel.
    repeat: usize,
}

/// Calls the method of this name with eight columns at a time where they have adjacent channels, and else with one.
macro_rules! for_each_piece {
    ($widened:expr, $visit:expr) => {
        if $widened.repeat == 1 && $widened.channels.is_multiple_of(8) {
            $widened.for_each_piece::<8>($visit)
        } else {
            $widened.for_each_piece::<1>($visit)
        }
    };
}

impl Widened {
    pub fn of(tile: &Tile) -> Option<Self> {
        match tile.orientation {
            Orientation::Planes => Self::join_planes(tile),
            Orientation::Columns => Self::join_rows(tile),
        }
    }

    /// Tiny planes that follow each other, as in `[N, C, 2, 2]`.
    fn join_planes(tile: &Tile) -> Option<Self> {
        let is_tiny = tile.inner <= MAX_JOINED_PLANE && tile.outer >= MIN_ROWS && !tile.operands[MASK].is_present();
        let as_rows = |operand: Operand| match operand.is_present() {
            true => Operand { channel: tile.dtype.size() as isize, inner: operand.outer, ..operand },
            false => operand,
        };
        (is_tiny && tile.has_adjacent_planes()).then(|| Self {
            tile: Tile {
                orientation: Orientation::Columns,
                channels: tile.channels * tile.inner,
                outer: 1,
                inner: tile.outer,
                operands: tile.operands.map(as_rows),
                ..*tile
            },
            rest: None,
            channels: tile.channels,
            repeat: tile.inner,
        })
    }

    /// Rows of few channels that follow each other, as in a channels-last RGB image.
    fn join_rows(tile: &Tile) -> Option<Self> {
        let count = joined_rows(tile.channels);
        if count == 1 || tile.inner < MIN_ROWS * count || !has_dense_rows(&tile.operands, tile.channels, tile.dtype) {
            return None;
        }
        let (rows, left_over) = (tile.inner / count, tile.inner % count);
        let joined = |operand: Operand| Operand { inner: operand.inner * count as isize, ..operand };
        let rest = |operand: Operand| Operand { address: operand.at(0, 0, tile.inner - left_over), ..operand };
        Some(Self {
            tile: Tile { channels: tile.channels * count, inner: rows, operands: tile.operands.map(joined), ..*tile },
            rest: (left_over > 0).then(|| Tile { inner: left_over, operands: tile.operands.map(rest), ..*tile }),
            channels: tile.channels,
            repeat: 1,
        })
    }

    /// Calls `visit` with the places of `N` adjacent columns, and of their channels, until all columns are visited.
    #[inline(always)]
    fn for_each_piece<const N: usize>(&self, mut visit: impl FnMut(Place<N>, Place<N>)) {
        let mut column = 0;
        while column < self.tile.channels / N {
            for channel in 0..self.channels / N {
                for _ in 0..self.repeat {
                    visit(Place(column), Place(channel));
                    column += 1;
                }
            }
        }
    }

    /// Empty sums for the columns, about the centres of their channels.
    pub fn spread_centers(&self, channels: &[Sums]) -> Vec<Sums> {
        let mut columns = vec![Sums::default(); self.tile.channels.div_ceil(WIDTH)];
        for_each_piece!(self, |to, from| {
            *to.lanes_mut(&mut columns[to.bundle()].center) = from.lanes(&channels[from.bundle()].center);
        });
        columns
    }

    pub fn add_columns(&self, columns: &[Sums], channels: &mut [Sums]) {
        for_each_piece!(self, |from, to| {
            let (sums, column) = (&mut channels[to.bundle()], &columns[from.bundle()]);
            for (total, term) in [(&mut sums.linear, &column.linear), (&mut sums.quadratic, &column.quadratic)] {
                to.lanes_mut(total).iter_mut().zip(from.lanes(term)).for_each(|(total, term)| *total += term);
            }
        });
    }

    pub fn spread_affines(&self, channels: &[Affine]) -> Vec<Affine> {
        let mut columns = vec![Affine::default(); self.tile.channels.div_ceil(WIDTH)];
        for_each_piece!(self, |to, from| {
            let (column, channel) = (&mut columns[to.bundle()], &channels[from.bundle()]);
            *to.lanes_mut(&mut column.center) = from.lanes(&channel.center);
            *to.lanes_mut(&mut column.scale) = from.lanes(&channel.scale);
            *to.lanes_mut(&mut column.shift) = from.lanes(&channel.shift);
            *to.lanes_mut(&mut column.gradient_scale) = from.lanes(&channel.gradient_scale);
        });
        columns
    }
}

/// The index of `N` adjacent lanes, in bundles that follow each other.
#[derive(Clone, Copy)]
struct Place<const N: usize>(usize);

impl<const N: usize> Place<N> {
    fn bundle(self) -> usize {
        self.0 / (WIDTH / N)
    }

    fn lanes(self, bundle: &Bundle) -> [f64; N] {
        bundle.0.as_chunks().0[self.0 % (WIDTH / N)]
    }

    fn lanes_mut(self, bundle: &mut Bundle) -> &mut [f64; N] {
        &mut bundle.0.as_chunks_mut().0[self.0 % (WIDTH / N)]
    }
}
