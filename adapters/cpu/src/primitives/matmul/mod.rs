//! `matmul`: cuts the output into blocks for the threads, and widens f16 and bf16 one block at a time.

mod multiply;
mod product;
mod vector;

use super::buffer::Buffer;
use super::tiling::{Matrix, Ramp, Tile, Tiling, share};
use super::transfer;
use crate::threads::Threads;
use opdock_sdk::ops::opdock_matmul_args;
use opdock_sdk::program::Element;
use opdock_sdk::{Call, Result, Tensor};
use product::Product;

/// The most rows and columns of a block, and the most depth that is widened at once. They bound a task's memory.
const BLOCK: usize = 512;
const WIDENED_DEPTH: usize = 256;
/// Blocks are not halved below this for the sake of threads, since each packs its operands again.
const LEAST_BLOCK: usize = 32;
/// The fewest multiplications that repay a task, and the fewest elements read.
const TASK_PRODUCTS: usize = 1 << 19;
const TASK_READS: usize = 1 << 16;

pub fn run(call: &Call, args: &opdock_matmul_args) -> Result {
    let depth = args.a.shape()[3] as usize;
    // With few rows or columns, reading the operands takes longer than multiplying them.
    let reads = args.a.len() + args.b.len();
    let threads = Threads::of(call).at_most((args.output.len() * depth / TASK_PRODUCTS).max(reads / TASK_READS));
    let tiling = blocks(args.output.shape(), threads.count());
    let tasks = if threads.count() == 1 { 1 } else { tiling.count().min(4 * threads.count()) };
    threads.parallel_for(tasks, &|task| {
        let worker = Worker::new(args, &tiling.tile(0));
        for number in share(tiling.count(), tasks, task) {
            // SAFETY: no block is larger than the first, and each is in one task.
            unsafe { worker.multiply(&tiling.tile(number)) };
        }
    })
}

/// Nearly equal blocks of the output, enough to keep the threads evenly busy.
fn blocks(shape: &[i64], threads: usize) -> Tiling {
    let batch = (shape[0] * shape[1]) as usize;
    let sizes = [shape[2] as usize, shape[3] as usize];
    let mut cuts = sizes.map(|size| size.div_ceil(BLOCK));
    let extent = |cuts: [usize; 2], side: usize| sizes[side].div_ceil(cuts[side]);
    loop {
        let count = batch * cuts[0] * cuts[1];
        let longer = usize::from(extent(cuts, 1) > extent(cuts, 0));
        if count.is_multiple_of(threads) || count >= 4 * threads || extent(cuts, longer) < 2 * LEAST_BLOCK {
            break;
        }
        cuts[longer] += 1;
    }
    // Whole vectors, so that only the last block has a ragged edge.
    let [rows, columns] = [0, 1].map(|side| extent(cuts, side).next_multiple_of(16).min(sizes[side]));
    Tiling::new(shape, 3, columns).with_rows(Some(2), rows * columns)
}

struct Worker<'a> {
    args: &'a opdock_matmul_args<'a>,
    /// A block's sums, and parts of `a` and `b`, where the tensors themselves will not do. It may have no slots.
    memory: Buffer,
    widens: bool,
    sums_in_output: bool,
}

impl<'a> Worker<'a> {
    fn new(args: &'a opdock_matmul_args<'a>, largest: &Tile) -> Self {
        let number = Element::of(args.a).widened();
        let widens = args.a.dtype() != number.dtype();
        let holds_c = args.c.is_none_or(|c| c.address::<u8>() == args.output.address());
        let sums_in_output = holds_c && args.output.dtype() == number.dtype();
        let operand = if widens { WIDENED_DEPTH * largest.rows.max(largest.columns) } else { 0 };
        let slots = if widens { 3 } else { usize::from(!sums_in_output) };
        let memory = Buffer::new(slots, largest.len().max(operand) * number.size());
        Self { args, memory, widens, sums_in_output }
    }

    /// # Safety
    /// The block lies in the output, is no larger than the one given to `new`, and is this thread's.
    unsafe fn multiply(&self, block: &Tile) {
        let opdock_matmul_args { a, b, c, alpha, beta, output, .. } = *self.args;
        let elements = block.of(output);
        let sums =
            if self.sums_in_output { elements } else { Matrix::dense(self.memory.slot(0), block.rows, block.columns) };
        let depth = a.shape()[3] as usize;
        let step = if self.widens { WIDENED_DEPTH } else { depth };
        let [first, second, row, column, ..] = block.corner;
        // SAFETY: the caller's promise, and the validator's that the sizes agree.
        unsafe {
            if let (Some(c), false) = (c, self.sums_in_output) {
                transfer::load(Element::of(c), block.of(c), sums.start);
            }
            for done in (0..depth).step_by(step) {
                let part = step.min(depth - done);
                let a = self.operand(1, a, [first, second, row, done as i64], block.rows, part);
                let b = self.operand(2, b, [first, second, done as i64, column], part, block.columns);
                let beta = if done == 0 { beta } else { 1.0 };
                multiply::run(Product { a, b, sums, alpha, beta }, Element::of(output).widened());
            }
            if !self.sums_in_output {
                transfer::store(Element::of(output), sums.start, elements);
            }
        }
    }

    /// Part of `a` or `b` in the widened type.
    ///
    /// # Safety
    /// The part lies in the tensor, and fits a slot if it must be widened.
    unsafe fn operand(&self, slot: usize, tensor: &Tensor, corner: [i64; 4], rows: usize, columns: usize) -> Matrix {
        let strides = tensor.strides();
        let start = corner.iter().zip(strides).map(|(position, stride)| position * stride).sum();
        let part = Matrix::new(tensor, Ramp { start, rows, columns, row_step: strides[2], column_step: strides[3] });
        if !self.widens {
            return part;
        }
        // The copy keeps the order of the tensor's memory.
        let by_columns = part.row_step == 1 && part.column_step != 1;
        let source = if by_columns { part.transposed() } else { part };
        // SAFETY: the part lies in the tensor, and fits the slot, which is this worker's.
        unsafe { transfer::load(Element::of(tensor), source, self.memory.slot(slot)) };
        let copy = Matrix::dense(self.memory.slot(slot), source.rows, source.columns);
        if by_columns { copy.transposed() } else { copy }
    }
}
