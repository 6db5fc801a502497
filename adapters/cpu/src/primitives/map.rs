//! `map`: chooses tiles that suit the layouts, and shares them among threads.

use super::interpreter::{Machine, Operands};
use super::tiling::{Tiling, share, task_count};
use crate::simd::CACHE_LINE;
use crate::threads::Threads;
use opdock_sdk::ops::opdock_map_args;
use opdock_sdk::{Call, Result, Tensor};

/// The columns of a tile of a transposed tensor. With 16 rows or more, that uses whole cache lines of f32 on both
/// sides.
const TRANSPOSED_COLUMNS: usize = 32;
/// A tile with fewer elements does not repay its setup.
const SMALL_TILE: i64 = 128;

pub fn run(call: &Call, args: &opdock_map_args) -> Result {
    let operands = Operands::new(args);
    let tiling = tiling(args, operands.plan.tile_size());
    let threads = Threads::of(call);
    let tiles = tiling.count();
    let tasks = task_count(args.outputs[0].len(), threads.count()).min(tiles);
    threads.parallel_for(tasks, &|task| {
        let mut machine = Machine::new(operands, tiling.capacity());
        for number in share(tiles, tasks, task) {
            // SAFETY: the tiling is of the call's shape, and each tile is in one task.
            unsafe { machine.evaluate_and_store(&tiling.tile(number)) };
        }
    })
}

fn tiling(args: &opdock_map_args, tile_size: usize) -> Tiling {
    let shape = args.outputs[0].shape();
    let last = shape.len() - 1;
    let mut tensors = args.inputs.iter().chain(args.outputs.tensors());
    if let Some(row_dim) = tensors.find_map(|tensor| transposed_dim(tensor)) {
        let columns = TRANSPOSED_COLUMNS.max(tile_size / shape[row_dim] as usize);
        return Tiling::new(shape, last, columns).with_rows(Some(row_dim), tile_size);
    }
    // The innermost dimension that makes a tile large enough.
    let row_dim = (0..last).rev().find(|&dim| shape[dim] * shape[last] >= SMALL_TILE);
    Tiling::new(shape, last, tile_size).with_rows(row_dim.or(last.checked_sub(1)), tile_size)
}

/// The dimension along which the tensor is nearly contiguous, if a step along the last one skips a cache line.
fn transposed_dim(tensor: &Tensor) -> Option<usize> {
    let (last, others) = tensor.strides().split_last()?;
    let is_near = |stride: &i64| stride.unsigned_abs() < (CACHE_LINE / tensor.element_size()) as u64;
    if is_near(last) {
        return None;
    }
    (0..others.len()).filter(|&dim| others[dim] != 0 && is_near(&others[dim])).min_by_key(|&dim| others[dim].abs())
}
