//! One convolution's arrays, and the tiles in which it is computed.

use crate::ops::layers::scratch::{self, product};
use crate::ops::layers::unfold::copied_len;
use crate::ops::layers::window::Axis;
use opdock_sdk::compose::{Array, Dims, tiles};
use opdock_sdk::{Call, Result};

// The dimensions of data, and of its windows `[N, G, channels, taps..., count...]`.
pub const BATCH: usize = 0;
pub const GROUP: usize = 1;
pub const CHANNEL: usize = 2;
pub const SPATIAL: usize = 3;

/// With no more outputs in a group than this, copying the windows for a matrix product costs more than the product.
const MOST_DIRECT_OUTPUTS: i64 = 2;

/// In a backward operator, each array may be a gradient.
#[derive(Clone)]
pub struct Problem<'a> {
    pub input: Array<'a>,
    pub weight: Array<'a>,
    pub output: Array<'a>,
    pub axes: Vec<Axis>,
}

impl<'a> Problem<'a> {
    pub fn grouped([input, weight, output]: [Array<'a>; 3], groups: i64, axes: Vec<Axis>) -> Self {
        Self { input: input.split(1, groups), weight: weight.split(0, groups), output: output.split(1, groups), axes }
    }

    pub fn groups(&self) -> i64 {
        self.weight.size(0)
    }

    /// Of one group.
    pub fn outputs(&self) -> i64 {
        self.weight.size(1)
    }

    /// The terms of one output.
    pub fn depth(&self) -> i64 {
        product(self.weight.shape()[2..].iter().copied())
    }

    pub fn images(&self) -> i64 {
        self.output.size(BATCH)
    }

    /// Of one image of the output.
    pub fn pixels(&self) -> i64 {
        product(self.axes.iter().map(|axis| axis.count))
    }

    /// Without the first and last taps that read nothing but padding, as most do in a very small image.
    /// Unlike `Axis::trimmed`, it finds them exactly, with a loop over the taps.
    pub fn without_idle_taps(&self) -> Self {
        let mut problem = self.clone();
        for (dim, axis) in (SPATIAL..).zip(&mut problem.axes) {
            let pieces = axis.inside_pieces();
            let (Some(first), Some(last)) = (pieces.first(), pieces.last()) else { continue };
            axis.taps = last.first_tap + last.axis.taps - first.first_tap;
            axis.padding -= first.first_tap * axis.dilation;
            problem.weight = problem.weight.narrow(dim, first.first_tap, axis.taps);
        }
        problem
    }

    /// Whether the weight is larger than all of the windows, and so the worse thing to copy.
    pub fn is_mostly_weight(&self) -> bool {
        self.outputs() > product([self.images(), self.pixels()])
    }

    pub fn is_pointwise(&self) -> bool {
        self.axes.iter().all(|axis| (axis.taps, axis.stride) == (1, 1))
    }

    /// Whether to sum over the windows where they lie, as suits a depthwise convolution.
    pub fn is_direct(&self) -> bool {
        self.outputs() <= MOST_DIRECT_OUTPUTS
    }

    /// Tiles of whole images, or else of rows. Each keeps within the limit on scratch a padded copy of its input, and
    /// `per_pixel` elements for each of its output's pixels.
    pub fn tiles(&self, call: &Call, per_pixel: i64, most_images: i64) -> Result<impl Iterator<Item = Self>> {
        let limit = scratch::limit(call, self.input.dtype())?;
        let channels = self.groups() * self.input.size(CHANNEL);
        let fits = move |shape: &[i64]| {
            let counts = &shape[SPATIAL..];
            let padded = copied_len(self.axes.iter().zip(counts).map(|(axis, &count)| axis.part(0, count)));
            let per_image = product([channels, padded]).saturating_add(product([per_pixel, product(counts.to_vec())]));
            shape[BATCH] <= most_images && product([shape[BATCH], per_image]) <= limit
        };
        let order = Dims::from_iter([BATCH].into_iter().chain(SPATIAL..self.output.ndim()));
        Ok(tiles(self.output.shape(), &order, fits).map(|tile| {
            let part = |(dim, axis): (usize, &Axis)| axis.part(tile.start[SPATIAL + dim], tile.shape[SPATIAL + dim]);
            Self {
                input: self.input.narrow(BATCH, tile.start[BATCH], tile.shape[BATCH]),
                weight: self.weight.clone(),
                output: tile.of(&self.output),
                axes: self.axes.iter().enumerate().map(part).collect(),
            }
        }))
    }

    /// The windows, weight and output, broadcast to `[N, G, outputs, channels, taps..., count...]`.
    pub fn broadcast(&self, windows: &Array<'a>) -> [Array<'a>; 3] {
        let spatial = self.axes.len();
        let weight = self.weight.unsqueeze_many(self.weight.ndim(), spatial).unsqueeze(0);
        [windows.unsqueeze(CHANNEL), weight, self.output.unsqueeze_many(SPATIAL, 1 + spatial)]
    }
}

/// Whether a pixel's channels are nearer to each other than a channel's pixels are.
pub fn is_channels_last(data: &Array) -> bool {
    let innermost = data.memory_order().iter().copied().rfind(|&dim| data.size(dim) > 1);
    matches!(innermost, Some(GROUP | CHANNEL))
}
