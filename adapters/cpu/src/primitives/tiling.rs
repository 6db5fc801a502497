//! Cuts a shape into tiles, and finds a tile's elements in a tensor.

use opdock_sdk::Tensor;
use opdock_sdk::abi::OPDOCK_MAX_DIMS;
use std::ops::Range;

pub const MAX_DIMS: usize = OPDOCK_MAX_DIMS as usize;

/// The fewest elements that repay a task.
const TASK_ELEMENTS: usize = 1 << 15;

/// A tile spans one dimension with its columns, and at most one other with its rows.
#[derive(Clone, Copy, Debug)]
pub struct Tiling {
    ndim: usize,
    shape: [usize; MAX_DIMS],
    /// Of a whole tile, in each dimension.
    extents: [usize; MAX_DIMS],
    /// How many tiles cover each dimension.
    counts: [usize; MAX_DIMS],
    row_dim: Option<usize>,
    column_dim: usize,
}

impl Tiling {
    /// Tiles of one row of up to `columns` elements. No size is 0.
    pub fn new(shape: &[i64], column_dim: usize, columns: usize) -> Self {
        let mut sizes = [1; MAX_DIMS];
        sizes.iter_mut().zip(shape).for_each(|(size, &given)| *size = given as usize);
        let extents = [1; MAX_DIMS];
        let mut tiling = Self { ndim: shape.len(), shape: sizes, extents, counts: sizes, row_dim: None, column_dim };
        tiling.span(column_dim, columns);
        tiling
    }

    /// With as many rows as keep a tile within `capacity` elements.
    pub fn with_rows(mut self, row_dim: Option<usize>, capacity: usize) -> Self {
        if let Some(dim) = row_dim {
            self.span(dim, capacity / self.extents[self.column_dim]);
        }
        Self { row_dim, ..self }
    }

    /// Tiles whose elements, one tile after another, are in row-major order.
    pub fn row_major(shape: &[i64], capacity: usize) -> Self {
        let last = shape.len() - 1;
        Self::new(shape, last, capacity).with_rows(last.checked_sub(1), capacity)
    }

    fn span(&mut self, dim: usize, extent: usize) {
        self.extents[dim] = extent.min(self.shape[dim]);
        self.counts[dim] = self.shape[dim].div_ceil(self.extents[dim]);
    }

    pub fn row_dim(&self) -> Option<usize> {
        self.row_dim
    }

    pub fn column_dim(&self) -> usize {
        self.column_dim
    }

    /// The elements of a whole tile.
    pub fn capacity(&self) -> usize {
        self.extents[self.column_dim] * self.row_dim.map_or(1, |dim| self.extents[dim])
    }

    pub fn count(&self) -> usize {
        self.count_in(0..self.ndim)
    }

    /// How many tiles cover the dimensions `dims`.
    pub fn count_in(&self, dims: Range<usize>) -> usize {
        self.counts[dims].iter().product()
    }

    /// Tiles are numbered in row-major order.
    pub fn tile(&self, mut number: usize) -> Tile {
        let mut corner = [0; MAX_DIMS];
        for dim in (1..self.ndim).rev() {
            corner[dim] = (number % self.counts[dim] * self.extents[dim]) as i64;
            number /= self.counts[dim];
        }
        corner[0] = (number * self.extents[0]) as i64;
        let extent = |dim: usize| self.extents[dim].min(self.shape[dim] - corner[dim] as usize);
        let (row_dim, column_dim) = (self.row_dim, self.column_dim);
        Tile { corner, rows: row_dim.map_or(1, extent), columns: extent(column_dim), row_dim, column_dim }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Tile {
    /// The position of its first element.
    pub corner: [i64; MAX_DIMS],
    pub rows: usize,
    pub columns: usize,
    row_dim: Option<usize>,
    column_dim: usize,
}

impl Tile {
    pub fn len(&self) -> usize {
        self.rows * self.columns
    }

    /// The values of `start + position · steps` over the tile. They may wrap.
    pub fn ramp(&self, start: i64, steps: &[i64]) -> Ramp {
        let terms = steps.iter().zip(&self.corner).map(|(step, &position)| step.wrapping_mul(position));
        Ramp {
            start: terms.fold(start, i64::wrapping_add),
            rows: self.rows,
            columns: self.columns,
            row_step: self.row_dim.map_or(0, |dim| steps[dim]),
            column_step: steps[self.column_dim],
        }
    }

    /// Its elements in a tensor whose shape starts with the tiling's.
    pub fn of(&self, tensor: &Tensor) -> Matrix {
        Matrix::new(tensor, self.ramp(0, tensor.strides()))
    }
}

/// The integers `start + row * row_step + column * column_step`.
#[derive(Clone, Copy, Debug)]
pub struct Ramp {
    pub start: i64,
    pub rows: usize,
    pub columns: usize,
    pub row_step: i64,
    pub column_step: i64,
}

/// Rows and columns of a tensor's elements. Steps are in elements.
#[derive(Clone, Copy, Debug)]
pub struct Matrix {
    pub start: *mut u8,
    pub rows: usize,
    pub columns: usize,
    pub row_step: isize,
    pub column_step: isize,
}

impl Matrix {
    /// The elements at these distances from the tensor's first.
    pub fn new(tensor: &Tensor, offsets: Ramp) -> Self {
        Self {
            start: tensor.address::<u8>().wrapping_offset(offsets.start as isize * tensor.element_size() as isize),
            rows: offsets.rows,
            columns: offsets.columns,
            row_step: offsets.row_step as isize,
            column_step: offsets.column_step as isize,
        }
    }

    /// In row-major order with no gaps.
    pub fn dense(start: *mut u8, rows: usize, columns: usize) -> Self {
        Self { start, rows, columns, row_step: columns as isize, column_step: 1 }
    }

    pub fn is_dense(&self) -> bool {
        (self.columns == 1 || self.column_step == 1) && (self.rows == 1 || self.row_step == self.columns as isize)
    }

    pub fn transposed(self) -> Self {
        let Self { start, rows, columns, row_step, column_step } = self;
        Self { start, rows: columns, columns: rows, row_step: column_step, column_step: row_step }
    }

    /// The address of an element of type `T`.
    #[inline(always)]
    pub fn at<T>(&self, row: usize, column: usize) -> *mut T {
        self.start.cast::<T>().wrapping_offset(row as isize * self.row_step + column as isize * self.column_step)
    }
}

/// How many tasks `threads` threads should make of `elements` elements. A few each even out their speeds.
pub fn task_count(elements: usize, threads: usize) -> usize {
    if threads == 1 { 1 } else { (elements / TASK_ELEMENTS).clamp(1, 4 * threads) }
}

/// The `part`th of `parts` nearly equal ranges that cover `0..total`.
pub fn share(total: usize, parts: usize, part: usize) -> Range<usize> {
    let start = |part: usize| total / parts * part + part.min(total % parts);
    start(part)..start(part + 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn visits(tiling: &Tiling, steps: &[i64]) -> Vec<i64> {
        let ramps = (0..tiling.count()).map(|number| tiling.tile(number).ramp(0, steps));
        let value = |ramp: Ramp, index: usize| {
            ramp.start
                + (index / ramp.columns) as i64 * ramp.row_step
                + (index % ramp.columns) as i64 * ramp.column_step
        };
        ramps.flat_map(|ramp| (0..ramp.rows * ramp.columns).map(move |index| value(ramp, index))).collect()
    }

    #[test]
    fn tiles_cover_each_element_once() {
        let (shape, steps, all) = ([3, 7, 5], [35, 5, 1], Vec::from_iter(0..105));
        for capacity in 1..40 {
            assert_eq!(visits(&Tiling::row_major(&shape, capacity), &steps), all);
            let tiling = Tiling::new(&shape, 1, capacity.min(3)).with_rows(Some(0), capacity);
            let mut seen = visits(&tiling, &steps);
            seen.sort_unstable();
            assert_eq!(seen, all);
            assert!(tiling.capacity() <= capacity);
        }
    }
}
