//! `map`: chooses tiles that suit the layouts, and shares them among threads.

use super::interpreter::{Machine, Operands};
use super::tiling::{TILE, Tiling, share, task_count};
use crate::threads::Threads;
use opdock_sdk::ops::opdock_map_args;
use opdock_sdk::{Call, Result, Tensor};

/// The columns of a tile of a transposed tensor. With its 16 rows, that uses whole cache lines of f32 on both sides.
const TRANSPOSED_COLUMNS: usize = 32;

pub fn run(call: &Call, args: &opdock_map_args) -> Result {
    let operands = Operands::new(args);
    let tiling = tiling(args);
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

fn tiling(args: &opdock_map_args) -> Tiling {
    let shape = args.outputs[0].shape();
    let last = shape.len() - 1;
    let mut tensors = args.inputs.iter().chain(args.outputs.tensors());
    if let Some(row_dim) = tensors.find_map(|tensor| transposed_dim(tensor)) {
        let columns = TRANSPOSED_COLUMNS.max(TILE / shape[row_dim] as usize);
        return Tiling::new(shape, last, columns).with_rows(Some(row_dim), TILE);
    }
    // The innermost dimension that makes a tile large enough to repay its setup.
    let row_dim = (0..last).rev().find(|&dim| shape[dim] * shape[last] >= TILE as i64 / 8);
    Tiling::new(shape, last, TILE).with_rows(row_dim.or(last.checked_sub(1)), TILE)
}

/// The dimension along which the tensor is nearly contiguous, if a step along the last one skips a cache line.
fn transposed_dim(tensor: &Tensor) -> Option<usize> {
    let (last, others) = tensor.strides().split_last()?;
    let is_near = |stride: &i64| stride.unsigned_abs() < (crate::simd::CACHE_LINE / tensor.element_size()) as u64;
    if is_near(last) {
        return None;
    }
    (0..others.len()).filter(|&dim| others[dim] != 0 && is_near(&others[dim])).min_by_key(|&dim| others[dim].abs())
}
