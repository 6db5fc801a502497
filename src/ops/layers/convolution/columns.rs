//! Lays a convolution out as a product of matrices, in which each window of the input is a column.

use super::problem::{BATCH, CHANNEL, GROUP, Problem, SPATIAL, is_channels_last};
use crate::ops::layers::unfold::{self, Padder};
use opdock_sdk::compose::{Array, Buffer, Dims, copy};
use opdock_sdk::{Call, Result};

/// A copy is slow unless it moves runs of at least this many neighbours.
const SHORTEST_GOOD_RUN: i64 = 16;

/// How copies of data lie in memory, and with that the order of the terms in a column.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Layout {
    Planes,
    ChannelsLast,
}

impl Layout {
    pub fn of(data: &Array) -> Self {
        if is_channels_last(data) { Self::ChannelsLast } else { Self::Planes }
    }

    /// The input's own layout, unless the other one gives the copy of the windows much longer runs.
    fn for_columns(problem: &Problem) -> Self {
        let last = problem.axes.last().expect("there is a spatial dimension");
        let row = last.count;
        let channels = problem.input.size(CHANNEL) * if problem.groups() == 1 { last.taps } else { 1 };
        match Self::of(&problem.input) {
            own if problem.is_direct() || problem.is_pointwise() => own,
            Self::Planes if row < SHORTEST_GOOD_RUN && channels > row => Self::ChannelsLast,
            Self::ChannelsLast if channels < SHORTEST_GOOD_RUN && row > channels => Self::Planes,
            own => own,
        }
    }

    /// The dimensions that a column runs over, in windows or in a weight with `taps` dimensions of taps.
    pub fn terms(self, taps: usize) -> Dims<usize> {
        let mut terms = Dims::from_iter(SPATIAL..SPATIAL + taps);
        terms.insert(if self == Self::Planes { 0 } else { taps }, CHANNEL);
        terms
    }

    /// The order in memory of `[N, G, channels, taps..., count...]`, with that many dimensions of each.
    fn memory_order(self, taps: usize, counts: usize) -> Dims<usize> {
        let terms = self.terms(taps);
        let rows = [GROUP].into_iter().chain(terms.iter().copied());
        let columns = [BATCH].into_iter().chain(SPATIAL + taps..SPATIAL + taps + counts);
        match self {
            Self::Planes => rows.chain(columns).collect(),
            Self::ChannelsLast => columns.chain(rows).collect(),
        }
    }
}

/// Sees windows or data as `[G, rows, columns]`, or as `[G, rows, N, pixels]` if each image has its own matrix.
#[derive(Clone, Copy)]
pub struct Matrices {
    pub layout: Layout,
    /// The dimensions of taps that the array has: none for data.
    pub taps: usize,
    pub per_image: bool,
}

impl Matrices {
    fn counts(&self, array: &Array) -> usize {
        array.ndim() - SPATIAL - self.taps
    }

    /// The order of the dimensions that merge into the shape, and the shape.
    fn arrangement(&self, array: &Array) -> (Dims<usize>, Dims) {
        let mut order = Layout::Planes.memory_order(self.taps, self.counts(array));
        order[1..2 + self.taps].copy_from_slice(&self.layout.terms(self.taps));
        let (rows, pixels) = array.shape()[CHANNEL..].split_at(1 + self.taps);
        let mut shape = Dims::from_iter([array.size(GROUP), rows.iter().product(), pixels.iter().product()]);
        if self.per_image {
            shape.insert(2, array.size(BATCH))
        } else {
            shape[2] *= array.size(BATCH)
        }
        (order, shape)
    }

    pub fn view<'a>(&self, array: &Array<'a>) -> Option<Array<'a>> {
        let (order, shape) = self.arrangement(array);
        array.permute(&order).view(&shape)
    }

    /// Room in the buffer for an array like this one, of which there is a view.
    pub fn take<'a>(&self, array: &Array<'a>, buffer: &mut Buffer<'a>) -> Result<Array<'a>> {
        buffer.take_in_order(array.shape(), &self.layout.memory_order(self.taps, self.counts(array)))
    }

    pub fn view_or_copy<'a>(&self, call: &'a Call, array: &Array<'a>, buffer: &mut Buffer<'a>) -> Result<Array<'a>> {
        if let Some(view) = self.view(array) {
            return Ok(view);
        }
        let dense = self.take(array, buffer)?;
        copy(call, &dense, array)?;
        Ok(self.view(&dense).expect("the layout keeps rows and columns apart"))
    }
}

/// Gives the windows of one tile after another.
pub struct Columns<'a> {
    call: &'a Call,
    pub matrices: Matrices,
    padder: Padder<'a>,
    buffer: Buffer<'a>,
}

impl<'a> Columns<'a> {
    pub fn new(call: &'a Call, problem: &Problem<'a>, per_image: bool) -> Self {
        let (layout, spatial, dtype) = (Layout::for_columns(problem), problem.axes.len(), problem.input.dtype());
        Self {
            call,
            matrices: Matrices { layout, taps: spatial, per_image },
            padder: Padder::new(call, dtype, 0.0, layout.memory_order(spatial, spatial)),
            buffer: Buffer::new(call, dtype),
        }
    }

    /// Whether the input is the matrices already, as in a 1x1 convolution.
    pub fn are_in_place(&self, problem: &Problem<'a>) -> bool {
        unfold::view(&problem.input, &problem.axes).is_some_and(|windows| self.matrices.view(&windows).is_some())
    }

    pub fn windows(&mut self, tile: &Problem<'a>) -> Result<Array<'a>> {
        // An element is best transposed once, not once for each window that it is in.
        let overlap = tile.axes.iter().any(|axis| axis.span() > axis.stride && axis.count > 1);
        if overlap && self.matrices.layout != Layout::of(&tile.input) {
            return self.padder.copy(&tile.input, &tile.axes);
        }
        self.padder.view_or_copy(&tile.input, &tile.axes)
    }

    pub fn of(&mut self, tile: &Problem<'a>) -> Result<Array<'a>> {
        let windows = self.windows(tile)?;
        self.matrices.view_or_copy(self.call, &windows, &mut self.buffer)
    }

    /// The weight with its last dimensions in the order of a column's terms, and its shape as matrices.
    pub fn arrange_weight(&self, problem: &Problem<'a>) -> (Array<'a>, [i64; 3]) {
        let terms = self.matrices.layout.terms(problem.axes.len());
        let order = Dims::from_iter([0, 1].into_iter().chain(terms.iter().copied()));
        (problem.weight.permute(&order), [problem.groups(), problem.outputs(), problem.depth()])
    }
}
