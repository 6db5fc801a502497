//! Cuts a large call into pieces, so that the temporaries between its steps stay small.

use super::nest::Dims;
use crate::runtime::scratch;
use opdock_sdk::compose::Array;
use opdock_sdk::{Call, Result};

/// Smaller pieces would save little memory, and cost many launches.
const LEAST_CAPACITY: i64 = 1024;

/// How many elements a piece may have, if each needs that much temporary memory.
pub fn capacity(call: &Call, bytes_per_element: usize) -> Result<i64> {
    let count = scratch::limit(call)?.checked_div(bytes_per_element as i64);
    Ok(count.map_or(i64::MAX, |count| count.max(LEAST_CAPACITY)))
}

/// Positions of a shape that follow each other in row-major order, and form a box.
#[derive(Clone, Copy)]
pub struct Piece {
    pub starts: Dims,
    pub sizes: Dims,
}

impl Piece {
    pub fn whole(shape: &[i64]) -> Self {
        Self { starts: shape.iter().map(|_| 0).collect(), sizes: shape.iter().copied().collect() }
    }

    pub fn count(&self) -> i64 {
        self.sizes.iter().product()
    }

    /// Pieces of at most `capacity` positions, in order. The first is the largest.
    pub fn cut(self, capacity: i64) -> impl ExactSizeIterator<Item = Self> + Clone {
        let count_after = |dim: usize| self.sizes[dim + 1..].iter().product::<i64>();
        let cut = (0..self.sizes.len()).find(|&dim| count_after(dim) <= capacity).expect("a piece has a dimension");
        let thickness = (capacity / count_after(cut)).min(self.sizes[cut]);
        let per_line = (self.sizes[cut] - 1) / thickness + 1;
        let lines: i64 = self.sizes[..cut].iter().product();
        (0..(lines * per_line) as usize).map(move |number| {
            let mut piece = self;
            let skipped = number as i64 % per_line * thickness;
            piece.starts[cut] += skipped;
            piece.sizes[cut] = thickness.min(self.sizes[cut] - skipped);
            let mut line = number as i64 / per_line;
            for dim in (0..cut).rev() {
                piece.starts[dim] += line % self.sizes[dim];
                piece.sizes[dim] = 1;
                line /= self.sizes[dim];
            }
            piece
        })
    }

    /// Its part of an array. Where the array repeats one element, the part has a size of 1.
    pub fn part_of<'a>(&self, array: &Array<'a>) -> Array<'a> {
        (0..array.ndim()).fold(array.clone(), |part, dim| match (array.size(dim), array.strides()[dim]) {
            (1, _) | (_, 0) => part.narrow(dim, 0, 1),
            _ => part.narrow(dim, self.starts[dim], self.sizes[dim]),
        })
    }

    /// A call's counters, for a call on this piece alone.
    pub fn counters(&self, counters: &[i64]) -> Vec<i64> {
        let mut moved = counters.to_vec();
        for counter in moved.chunks_mut(1 + self.sizes.len()) {
            let distances = counter[1..].iter().zip(&*self.starts).map(|(step, &start)| step.wrapping_mul(start));
            counter[0] = distances.fold(counter[0], i64::wrapping_add);
        }
        moved
    }
}

/// The first elements of a one-dimensional array, in row-major order under `shape`.
pub fn shaped<'a>(memory: &Array<'a>, shape: &[i64]) -> Array<'a> {
    memory.narrow(0, 0, shape.iter().product()).view(shape).expect("adjacent elements can take any shape")
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::runtime::strategies::seeded(256))]
        #[test]
        fn pieces_cover_the_shape_in_order(shape in prop::collection::vec(1..6i64, 1..5), capacity in 1..200i64) {
            let mut strides = vec![0; shape.len()];
            opdock_sdk::row_major_strides(&shape, &mut strides);
            let numbering = [&[0], &strides[..]].concat();
            let mut next = 0;
            for piece in Piece::whole(&shape).cut(capacity) {
                prop_assert!(piece.count() <= capacity);
                prop_assert_eq!(piece.counters(&numbering)[0], next);
                let to_last: i64 = piece.sizes.iter().zip(&strides).map(|(size, stride)| (size - 1) * stride).sum();
                prop_assert_eq!(to_last + 1, piece.count());
                next += piece.count();
            }
            prop_assert_eq!(next, shape.iter().product::<i64>());
        }
    }
}
