//! Reads the windows `[N, C, taps..., count...]` of one tile of a pool after another.

use super::ranges::Ranges;
use crate::ops::layers::scratch::{self, product};
use crate::ops::layers::unfold::{Padder, copied_len};
use crate::ops::layers::window::Axis;
use opdock_sdk::compose::{Array, Buffer, Combine, Dims, Pass, Tile, gather, tiles};
use opdock_sdk::ops::OPDOCK_INDEX_SKIP;
use opdock_sdk::program::{Expr, Number};
use opdock_sdk::{Call, DType, Result};

/// The first spatial dimension of data.
pub const SPATIAL: usize = 2;

pub struct Windows<'a> {
    pub values: Array<'a>,
    pub places: Places<'a>,
}

/// Where each tap of each window is in the input, for each spatial dimension.
pub enum Places<'a> {
    Strided(Vec<Axis>),
    /// Coordinates, which are broadcast to the windows.
    Listed(Vec<Array<'a>>),
}

impl<'a> Windows<'a> {
    pub fn spatial(&self) -> usize {
        (self.values.ndim() - SPATIAL) / 2
    }

    pub fn tap_dims(&self) -> Dims<usize> {
        (SPATIAL..SPATIAL + self.spatial()).collect()
    }

    /// An array with an element for each window, given the windows' dimensions.
    pub fn per_window(&self, array: &Array<'a>) -> Array<'a> {
        array.unsqueeze_many(SPATIAL, self.spatial())
    }

    /// The sum of a tap's coordinates, each times its factor.
    pub fn weighted_coordinates<'p>(&self, pass: &'p Pass<'a>, factors: &[(usize, i64)]) -> Expr<'p> {
        match &self.places {
            Places::Strided(axes) => {
                let mut steps = Dims::from_iter(self.values.shape().iter().map(|_| 0));
                let mut start = 0i64;
                for &(dim, factor) in factors {
                    // As the counter wraps, only the sums for taps inside the input need to fit.
                    start = start.wrapping_sub(axes[dim].padding.wrapping_mul(factor));
                    steps[SPATIAL + dim] = axes[dim].dilation.wrapping_mul(factor);
                    steps[SPATIAL + axes.len() + dim] = axes[dim].stride.wrapping_mul(factor);
                }
                pass.counter(start, &steps)
            }
            Places::Listed(lists) => {
                let term = |&(dim, factor): &(usize, i64)| pass.load(&lists[dim]) * pass.integer(Number::I64, factor);
                factors.iter().map(term).reduce(|sum, term| sum + term).expect("there is a dimension")
            }
        }
    }
}

pub struct Reader<'a> {
    call: &'a Call,
    input: Array<'a>,
    ranges: Vec<Ranges>,
    /// What the windows are for. Padding leaves that result alone.
    combine: Combine,
    order: Dims<usize>,
    padder: Padder<'a>,
    gathered: Buffer<'a>,
    lists: Vec<Buffer<'a>>,
}

impl<'a> Reader<'a> {
    pub fn new(call: &'a Call, input: Array<'a>, ranges: Vec<Ranges>, combine: Combine) -> Self {
        // A copy has the taps outermost, and the rest in the input's order.
        let spatial = ranges.len();
        let mut order = Dims::from_iter(SPATIAL..SPATIAL + spatial);
        input.memory_order().iter().for_each(|&dim| order.push(if dim < SPATIAL { dim } else { dim + spatial }));
        let padding = if combine == Combine::Max { f64::NEG_INFINITY } else { 0.0 };
        Self {
            call,
            padder: Padder::new(call, input.dtype(), padding, order),
            gathered: Buffer::new(call, input.dtype()),
            lists: ranges.iter().map(|_| Buffer::new(call, DType::I64)).collect(),
            input,
            ranges,
            combine,
            order,
        }
    }

    /// Tiles of the output. Each keeps within the limit on scratch what it reads, and `extra_bytes` for each window.
    pub fn tiles(&self, output: &Array, extra_bytes: i64) -> Result<impl Iterator<Item = Tile> + use<>> {
        let limit = scratch::limit(self.call, DType::U8)?;
        let mut order = self.input.memory_order();
        if !self.ranges.iter().all(Ranges::is_regular) {
            // A tile of one position needs no list, however large its window is.
            order.sort_by_key(|&dim| dim < SPATIAL);
        }
        let (ranges, element) = (self.ranges.clone(), self.input.dtype().size() as i64);
        Ok(tiles(output.shape(), &order, move |shape| {
            let extra = product(shape.iter().copied().chain([extra_bytes]));
            bytes_read(&ranges, shape, element).saturating_add(extra) <= limit
        }))
    }

    pub fn read(&mut self, tile: &Tile) -> Result<Windows<'a>> {
        let input = (0..SPATIAL).fold(self.input.clone(), |it, dim| it.narrow(dim, tile.start[dim], tile.shape[dim]));
        // A window may be far larger than the input.
        let as_axis =
            |(dim, ranges): (usize, &Ranges)| Some(ranges.as_axis(tile.start[dim], tile.shape[dim])?.trimmed());
        if let Some(axes) = (SPATIAL..).zip(&self.ranges).map(as_axis).collect::<Option<Vec<_>>>() {
            return Ok(Windows { values: self.padder.view_or_copy(&input, &axes)?, places: Places::Strided(axes) });
        }
        let spatial = self.ranges.len();
        let mut shape = tile.shape;
        self.ranges.iter().enumerate().for_each(|(dim, ranges)| shape.insert(SPATIAL + dim, ranges.taps()));
        let lists = (0..spatial).map(|dim| self.list(tile, dim)).collect::<Result<Vec<_>>>()?;
        let values = self.gathered.take_in_order(&shape, &self.order)?;
        let last = input.ndim() - 1;
        let table = input.move_dim(0, last).move_dim(0, last).unsqueeze_many(last + 1, 2 * spatial);
        gather(self.call, &values, &table, &Vec::from_iter(&lists), OPDOCK_INDEX_SKIP)?;
        Ok(Windows { values, places: Places::Listed(lists) })
    }

    /// The coordinates in one dimension. A short window repeats its last element for a maximum, and reads 0 for a sum.
    fn list(&mut self, tile: &Tile, dim: usize) -> Result<Array<'a>> {
        let (ranges, spatial) = (&self.ranges[dim], self.ranges.len());
        let list = self.lists[dim].take(&[ranges.taps(), tile.shape[SPATIAL + dim]])?;
        let pass = Pass::new(self.call);
        let [start, end] = ranges.bounds(&pass, pass.counter(tile.start[SPATIAL + dim], &[0, 1]), false);
        let coordinate = start + pass.position(0, 2);
        let surplus = if self.combine == Combine::Max { end - 1 } else { end.like(-1) };
        pass.store(&list, coordinate.less(end).select(coordinate, surplus));
        pass.map()?;
        Ok(list.unsqueeze_many(2, spatial - 1 - dim).unsqueeze_many(1, spatial - 1).unsqueeze_many(0, SPATIAL + dim))
    }
}

/// The scratch that `read` needs for any tile of this shape.
fn bytes_read(ranges: &[Ranges], shape: &[i64], element: i64) -> i64 {
    let counts = || ranges.iter().zip(shape[SPATIAL..].iter().copied());
    let per_plane = |elements| product([shape[0], shape[1], elements, element]);
    let longest = |(ranges, count): (&Ranges, i64)| Some(Axis { taps: ranges.taps(), ..ranges.as_axis(0, count)? });
    match counts().map(longest).collect::<Option<Vec<_>>>() {
        Some(_) if ranges.iter().all(|ranges| ranges.is_within(0)) => 0,
        Some(axes) => per_plane(copied_len(axes)),
        None => {
            let lists = || counts().map(|(ranges, count)| product([ranges.taps(), count]));
            let bytes = lists().map(|list| product([list, size_of::<i64>() as i64]));
            bytes.fold(per_plane(product(lists())), i64::saturating_add)
        }
    }
}
