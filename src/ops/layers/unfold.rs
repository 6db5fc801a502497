//! Shows each window of an array as dimensions of its own, by strides.
//!
//! An input `[lead..., size...]` has the windows `[lead..., taps..., count...]`.

use super::scratch::product;
use super::window::{Axis, TapRectangle, combinations};
use opdock_sdk::compose::{Array, Buffer, Dims, copy, fill};
use opdock_sdk::{Call, DType, Result};

/// The windows as a view of the input, if none reaches into the padding.
pub fn view<'a>(input: &Array<'a>, axes: &[Axis]) -> Option<Array<'a>> {
    if !axes.iter().all(Axis::is_inside) {
        return None;
    }
    let lead = input.ndim() - axes.len();
    Some(axes.iter().enumerate().fold(input.clone(), |array, (dim, axis)| {
        let place = lead + 2 * dim;
        slide(&array.narrow(place, -axis.padding, axis.reach()), place, axis).move_dim(place, lead + dim)
    }))
}

/// With a piece of each axis: that part of some windows, and the input's elements that it stands for.
pub fn pieces_of<'a>(windows: &Array<'a>, input: &Array<'a>, pieces: &[TapRectangle]) -> [Array<'a>; 2] {
    let first_tap = input.ndim() - pieces.len();
    let part = (first_tap..).zip(pieces).fold(windows.clone(), |part, (dim, piece)| {
        let taps = part.narrow(dim, piece.first_tap, piece.axis.taps);
        taps.narrow(dim + pieces.len(), piece.first_window, piece.axis.count)
    });
    [part, view(input, &Vec::from_iter(pieces.iter().map(|piece| piece.axis))).expect("a piece is inside")]
}

fn slide<'a>(array: &Array<'a>, dim: usize, axis: &Axis) -> Array<'a> {
    array.windows(dim, [axis.taps, axis.count], [axis.dilation, axis.stride])
}

/// How an axis is copied. Windows that overlap share one padded line; those that lie far apart are copied tap by tap.
fn as_copied(axis: &Axis) -> Axis {
    if axis.reach() <= axis.taps.saturating_mul(axis.count) {
        Axis { count: axis.reach(), taps: 1, stride: 1, dilation: 1, ..*axis }
    } else {
        *axis
    }
}

/// The elements that `Padder::copy` holds for each of the leading positions: never more than the windows have.
pub fn copied_len(axes: impl IntoIterator<Item = Axis>) -> i64 {
    product(axes.into_iter().map(|axis| as_copied(&axis)).flat_map(|axis| [axis.taps, axis.count]))
}

/// Makes windows from a padded copy of what they read.
pub struct Padder<'a> {
    call: &'a Call,
    buffer: Buffer<'a>,
    padding: f64,
    /// Of the windows' dimensions in memory.
    order: Dims<usize>,
    /// The last copy's shape and axes. The next one finds its padding in place if it has the same.
    last: (Dims, Vec<Axis>),
}

impl<'a> Padder<'a> {
    pub fn new(call: &'a Call, dtype: DType, padding: f64, order: Dims<usize>) -> Self {
        Self { call, buffer: Buffer::new(call, dtype), padding, order, last: Default::default() }
    }

    /// The windows, with a copy only if they need padding.
    pub fn view_or_copy(&mut self, input: &Array<'a>, axes: &[Axis]) -> Result<Array<'a>> {
        view(input, axes).map_or_else(|| self.copy(input, axes), Ok)
    }

    pub fn copy(&mut self, input: &Array<'a>, axes: &[Axis]) -> Result<Array<'a>> {
        let lead = input.ndim() - axes.len();
        let copied = Vec::from_iter(axes.iter().map(as_copied));
        let sizes = copied.iter().map(|axis| axis.taps).chain(copied.iter().map(|axis| axis.count));
        let shape = Dims::from_iter(input.shape()[..lead].iter().copied().chain(sizes));
        let mut windows = self.buffer.take_in_order(&shape, &self.order)?;
        let has_padding_in_place = *self.last.0 == *shape && self.last.1 == copied;
        if !has_padding_in_place && !copied.iter().all(Axis::is_inside) {
            fill(self.call, &windows, self.padding)?;
        }
        let (first_tap, first_window) = (lead, lead + axes.len());
        for pieces in combinations(&Vec::from_iter(copied.iter().map(Axis::inside_pieces))) {
            let [target, source] = pieces_of(&windows, input, &pieces);
            copy(self.call, &target, &source)?;
        }
        for (dim, axis) in axes.iter().enumerate().filter(|&(dim, axis)| copied[dim] != *axis) {
            let line = first_window + dim - 1;
            windows = slide(&windows.select(first_tap + dim, 0), line, axis).move_dim(line, first_tap + dim);
        }
        self.last = (shape, copied);
        Ok(windows)
    }
}
