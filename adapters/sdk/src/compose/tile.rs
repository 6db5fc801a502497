//! Cuts work into tiles, so that its scratch memory is bounded.

use super::array::Array;
use super::dims::Dims;

/// A box within a shape.
#[derive(Clone, Copy)]
pub struct Tile {
    whole: Dims,
    pub start: Dims,
    pub shape: Dims,
}

impl Tile {
    /// The part of an array that lies in the tile. Its first dimensions are the tile's. Where it has a size of 1, or
    /// the tile is not cut, it stays whole.
    pub fn of<'a>(&self, array: &Array<'a>) -> Array<'a> {
        let cut = (0..self.whole.len()).filter(|&dim| self.shape[dim] != self.whole[dim] && array.size(dim) != 1);
        cut.fold(array.clone(), |part, dim| part.narrow(dim, self.start[dim], self.shape[dim]))
    }
}

/// The fewest tiles of about one size that cover `whole` and whose shapes `fit`, or have single positions if none do.
///
/// Only the dimensions in `order` are cut, and each only when those before it are down to one position. If a shape
/// fits, every smaller one must. An empty shape has no tiles.
pub fn tiles<F: Fn(&[i64]) -> bool>(whole: &[i64], order: &[usize], fits: F) -> impl Iterator<Item = Tile> + use<F> {
    let whole = Dims::from(whole);
    let full = if whole.contains(&0) { Dims::from_iter(whole.iter().map(|_| 1)) } else { largest(whole, order, fits) };
    let counts = Dims::from_iter(whole.iter().zip(&*full).map(|(&size, &step)| parts(size, step)));
    let count = if whole.contains(&0) { 0 } else { counts.iter().product() };
    (0..count).map(move |mut number| {
        let mut tile = Tile { whole, start: whole, shape: full };
        for dim in (0..whole.len()).rev() {
            tile.start[dim] = number % counts[dim] * full[dim];
            tile.shape[dim] = full[dim].min(whole[dim] - tile.start[dim]);
            number /= counts[dim];
        }
        tile
    })
}

/// How many parts of `step` positions cover `size` of them.
pub fn parts(size: i64, step: i64) -> i64 {
    size / step + i64::from(size % step > 0)
}

/// The shape of a whole tile. It bisects one dimension after another, and then evens out the tiles along it.
fn largest(whole: Dims, order: &[usize], fits: impl Fn(&[i64]) -> bool) -> Dims {
    let mut shape = whole;
    for &dim in order {
        if fits(&shape) {
            break;
        }
        let (mut fitting, mut too_many) = (1, whole[dim]);
        while too_many - fitting > 1 {
            shape[dim] = fitting + (too_many - fitting) / 2;
            if fits(&shape) { fitting = shape[dim] } else { too_many = shape[dim] }
        }
        shape[dim] = parts(whole[dim], parts(whole[dim], fitting));
    }
    shape
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tiles_fit_and_cover_each_position_once() {
        for limit in 0..80 {
            let mut visits = [[[0; 7]; 2]; 5];
            for Tile { start, shape, .. } in tiles(&[5, 2, 7], &[2, 0], |it| it.iter().product::<i64>() <= limit) {
                assert!(shape.iter().product::<i64>() <= limit.max(2) && shape[1] == 2);
                let range = |dim: usize| start[dim] as usize..(start[dim] + shape[dim]) as usize;
                visits[range(0)].iter_mut().flatten().flat_map(|row| &mut row[range(2)]).for_each(|it| *it += 1);
            }
            assert_eq!(visits, [[[1; 7]; 2]; 5], "{limit}");
        }
    }

    #[test]
    fn tiles_are_few_and_even() {
        let sizes = |whole, limit| Vec::from_iter(tiles(&[whole], &[0], |it| it[0] <= limit).map(|it| it.shape[0]));
        assert_eq!([sizes(10, 9), sizes(10, 4), sizes(10, 10), sizes(0, 3)], [&[5, 5][..], &[4, 4, 2], &[10], &[]]);
    }
}
