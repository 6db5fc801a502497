//! Tiles whose runs are too short to fill vectors, seen as wide rows in which several columns belong to one channel.

use super::bounds::{MASK, Operand, Orientation, Tile, are_adjacent};
use super::channel::{Affine, Sums};
use crate::batch_norm::bundle::WIDTH;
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

    /// Calls `visit` with the bundle and lane of each column, and those of its channel.
    #[inline(always)]
    fn for_each_column(&self, mut visit: impl FnMut((usize, usize), (usize, usize))) {
        let place = |index: usize| (index / WIDTH, index % WIDTH);
        let mut column = 0;
        while column < self.tile.channels {
            for channel in 0..self.channels {
                for _ in 0..self.repeat {
                    visit(place(column), place(channel));
                    column += 1;
                }
            }
        }
    }

    /// Empty sums for the columns, about the centres of their channels.
    pub fn spread_centers(&self, channels: &[Sums]) -> Vec<Sums> {
        let mut columns = vec![Sums::default(); self.tile.channels.div_ceil(WIDTH)];
        self.for_each_column(|(to, to_lane), (from, lane)| {
            columns[to].center.0[to_lane] = channels[from].center.0[lane]
        });
        columns
    }

    pub fn add_columns(&self, columns: &[Sums], channels: &mut [Sums]) {
        self.for_each_column(|(from, lane), (to, to_lane)| {
            channels[to].linear.0[to_lane] += columns[from].linear.0[lane];
            channels[to].quadratic.0[to_lane] += columns[from].quadratic.0[lane];
        });
    }

    pub fn spread_affines(&self, channels: &[Affine]) -> Vec<Affine> {
        let mut columns = vec![Affine::default(); self.tile.channels.div_ceil(WIDTH)];
        self.for_each_column(|(to, to_lane), (from, lane)| {
            let Affine { center, scale, shift, gradient_scale } = &mut columns[to];
            for (column, channel) in [center, scale, shift, gradient_scale].into_iter().zip(channels[from].fields()) {
                column.0[to_lane] = channel.0[lane];
            }
        });
        columns
    }
}
