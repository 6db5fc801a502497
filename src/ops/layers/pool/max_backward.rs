//! The gradient of the maximum pool: a scatter, which sums in a fixed order where windows overlap.

use super::ranges::Ranges;
use super::reader::SPATIAL;
use super::validate;
use crate::ops::layers::scratch::{self, is_wide, product, wide};
use opdock_sdk::compose::{Array, Buffer, Combine, Dims, Pass, copy, fill, scatter, tiles};
use opdock_sdk::ops::{OPDOCK_INDEX_ANY_ORDER, OPDOCK_INDEX_SKIP, opdock_max_pool_backward_args};
use opdock_sdk::program::Number;
use opdock_sdk::{Call, DType, Result};

pub fn run(call: &Call, args: &opdock_max_pool_backward_args) -> Result {
    let (grad_output, grad_input) = (Array::of(args.grad_output), Array::of_output(args.grad_input));
    if grad_output.is_empty() {
        return fill(call, &grad_input, 0.0);
    }
    let ranges = Ranges::of_pool(&validate::max_backward(args)?, grad_input.shape(), grad_output.shape());
    let is_disjoint = ranges.iter().all(Ranges::is_disjoint);
    let flags = OPDOCK_INDEX_SKIP | if is_disjoint { OPDOCK_INDEX_ANY_ORDER } else { 0 };
    let gradients = Gradients { call, values: grad_output, positions: Array::of(args.positions), flags };
    match as_table(&grad_input) {
        Some(table) if is_disjoint || is_wide(&grad_input) => gradients.sum_into(&table),
        _ => gradients.sum_in_tiles(&grad_input, &ranges),
    }
}

/// `[positions, N, C, 1...]`, if the spatial dimensions merge.
fn as_table<'a>(data: &Array<'a>) -> Option<Array<'a>> {
    let (planes, sizes) = data.shape().split_at(SPATIAL);
    let flat = data.view(&[planes[0], planes[1], sizes.iter().product()])?;
    Some(flat.move_dim(SPATIAL, 0).unsqueeze_many(SPATIAL + 1, sizes.len()))
}

struct Gradients<'a> {
    call: &'a Call,
    values: Array<'a>,
    positions: Array<'a>,
    flags: i64,
}

impl<'a> Gradients<'a> {
    fn sum_into(&self, table: &Array<'a>) -> Result {
        fill(self.call, table, 0.0)?;
        scatter(self.call, table, &self.values, &[&self.positions], Some(Combine::Sum), self.flags)
    }

    /// Sums each tile of the input in scratch of the widened type. A tile is a run of consecutive positions.
    fn sum_in_tiles(&self, grad_input: &Array<'a>, ranges: &[Ranges]) -> Result {
        let (call, dtype) = (self.call, wide(grad_input));
        let reversed = Vec::from_iter(ranges.iter().map(Ranges::reversed));
        let limit = scratch::limit(call, DType::U8)?;
        let fits = |shape: &[i64]| {
            let windows = reversed.iter().zip(&shape[SPATIAL..]).map(|(it, &size)| it.size.min(it.reach(size)));
            let window_bytes = product(windows.chain([(dtype.size() + size_of::<i64>()) as i64]));
            let sum_bytes = product(shape[SPATIAL..].iter().copied().chain([dtype.size() as i64]));
            product([shape[0], shape[1], window_bytes.saturating_add(sum_bytes)]) <= limit
        };
        let row_major = Dims::from_iter(0..grad_input.ndim());
        let mut order = row_major;
        if grad_input.memory_order().last() == Some(&1) {
            order[1..].rotate_left(1);
        }
        let [mut sums, mut values, mut positions] = [dtype, dtype, DType::I64].map(|dtype| Buffer::new(call, dtype));
        for tile in tiles(grad_input.shape(), &row_major, fits) {
            let [tile_values, tile_positions] = [&self.values, &self.positions].map(|array| {
                (0..array.ndim()).fold(array.clone(), |part, dim| {
                    let (first, last) = (tile.start[dim], tile.start[dim] + tile.shape[dim] - 1);
                    let (start, end) = match dim.checked_sub(SPATIAL) {
                        Some(spatial) => (reversed[spatial].start(first), reversed[spatial].end(last)),
                        None => (first, last + 1),
                    };
                    let [start, end] = [start, end].map(|bound| bound.clamp(0, array.size(dim)));
                    part.narrow(dim, start, end - start)
                })
            });
            let first =
                (SPATIAL..grad_input.ndim()).fold(0, |first, dim| first * grad_input.size(dim) + tile.start[dim]);
            let local = Self {
                values: values.take_in_order(tile_values.shape(), &order)?,
                positions: positions.take_in_order(tile_values.shape(), &order)?,
                ..*self
            };
            let pass = Pass::new(call);
            pass.store(&local.values, pass.load(&tile_values));
            pass.store(&local.positions, pass.load(&tile_positions) - pass.integer(Number::I64, first));
            pass.map()?;
            let sums = sums.take_in_order(&tile.shape, &order)?;
            local.sum_into(&as_table(&sums).expect("the order keeps the spatial dimensions together"))?;
            copy(call, &tile.of(grad_input), &sums)?;
        }
        Ok(())
    }
}
