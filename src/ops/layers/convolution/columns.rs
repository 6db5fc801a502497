//! Lays a convolution out as a product of matrices, in which each window of the input is a column.

use super::problem::{BATCH, CHANNEL, GROUP, Problem, SPATIAL, is_channels_last};
use crate::ops::layers::unfold::{self, Padder};
use opdock_sdk::compose::{Array, Buffer, Dims, copy};
use opdock_sdk::{Call, Result};

/// A copy that moves runs of more neighbours than this is about as fast as any.
const LONG_RUN: i64 = 32;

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

    /// The one whose columns have their terms in the weight's order.
    pub fn of_weight(weight: &Array) -> Self {
        let innermost = weight.memory_order().iter().copied().rfind(|&dim| weight.size(dim) > 1);
        if innermost >= Some(SPATIAL) { Self::Planes } else { Self::ChannelsLast }
    }

    /// The one that makes the largest copy fast, or spares it.
    fn for_columns(problem: &Problem) -> Self {
        let last = problem.axes.last().expect("there is a spatial dimension");
        if problem.is_direct() || problem.axes.iter().all(|axis| axis.taps == 1) {
            return Self::of(&problem.input);
        }
        if problem.is_mostly_weight() {
            return Self::of_weight(&problem.weight);
        }
        let channel_run = problem.input.size(CHANNEL) * if problem.groups() == 1 { last.taps } else { 1 };
        let row_run = if last.stride == 1 { last.count } else { 1 };
        if channel_run > row_run.min(LONG_RUN) { Self::ChannelsLast } else { Self::Planes }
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
    /// The order of the dimensions that merge into the shape, and the shape.
    fn arrangement(&self, array: &Array) -> (Dims<usize>, Dims) {
        let mut order = Layout::Planes.memory_order(self.taps, array.ndim() - SPATIAL - self.taps);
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

    /// An array in the buffer, of which there is a view.
    pub fn take<'a>(&self, shape: &[i64], buffer: &mut Buffer<'a>) -> Result<Array<'a>> {
        buffer.take_in_order(shape, &self.layout.memory_order(self.taps, shape.len() - SPATIAL - self.taps))
    }

    pub fn view_or_copy<'a>(&self, call: &'a Call, array: &Array<'a>, buffer: &mut Buffer<'a>) -> Result<Array<'a>> {
        if let Some(view) = self.view(array) {
            return Ok(view);
        }
        let dense = self.take(array.shape(), buffer)?;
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
}

/// The weight with its last dimensions in the order of a column's terms, and its shape as matrices.
pub fn arrange_weight<'a>(problem: &Problem<'a>, layout: Layout) -> (Array<'a>, [i64; 3]) {
    let order = Dims::from_iter([0, 1].into_iter().chain(layout.terms(problem.axes.len()).iter().copied()));
    (problem.weight.permute(&order), [problem.groups(), problem.outputs(), problem.depth()])
}
