//! Tiles for an operator that keeps a few numbers for each row of its data.

use super::scratch::{self, product, wide};
use opdock_sdk::compose::{Array, Dims, Tile, tiles};
use opdock_sdk::{Call, Result};

/// A row is all that lies along `dims`. The tiles' shapes have a size of 1 there, as a row's numbers do.
pub fn row_tiles(
    call: &Call,
    data: &Array,
    dims: &[usize],
    numbers_per_row: i64,
) -> Result<impl Iterator<Item = Tile> + use<>> {
    let most_rows = scratch::limit(call, wide(data))? / numbers_per_row;
    let shape = Dims::from_iter((0..data.ndim()).map(|dim| if dims.contains(&dim) { 1 } else { data.size(dim) }));
    Ok(tiles(&shape, &data.memory_order(), move |shape| product(shape.iter().copied()) <= most_rows))
}
