//! Table-batched embeddings.
//!
//! Every operator first checks its indices into [`Lookups`]. The forward pass then sums table rows bag by bag. The
//! backward pass sorts each table's look-ups by row, and sums gradient rows in their original order, so that the
//! result does not depend on the number of threads.

mod backward;
mod buffer;
mod forward;
mod lookups;
mod rows;
mod sort;
mod tiles;
mod update;

use crate::threads::Threads;
use backward::Backward;
use lookups::Lookups;
use opdock_sdk::abi::*;
use opdock_sdk::embedding::{Batch, GRADIENTS_ARGUMENT, Piece, ROWS_ARGUMENT, Update};
use opdock_sdk::{Call, DType, Registrar, Result, ops};
use update::Sink;

/// Fewer look-ups than this do not repay waking another thread.
const LOOKUPS_PER_THREAD: usize = 2048;

fn threads_for(call: &Call, lookups: usize) -> Threads<'_> {
    Threads::of(call).at_most(lookups / LOOKUPS_PER_THREAD)
}

pub fn register(registrar: &mut Registrar) -> Result {
    registrar.kernel::<ops::EmbeddingBagsForward>("cpu", |call, args| {
        forward::pool(call, &Lookups::of_batch(call, &args.into(), args.output)?)
    })?;
    registrar.kernel::<ops::EmbeddingBagsBackward>("cpu", backward)?;
    registrar.kernel::<ops::EmbeddingBagsApply>("cpu", |call, args| {
        let update = Update::from(args);
        let lookups = Lookups::of_pieces(call, update.weights, &Piece::all(args).collect::<Vec<_>>())?;
        Backward::new(call, &lookups, 0.0)?.reduce(&|_| Sink::Update(update))
    })?;
    registrar.kernel::<ops::EmbeddingBagsBackwardApply>("cpu", |call, args| {
        let lookups = Lookups::of_batch(call, &args.into(), args.grad_output)?;
        if let Some(gradient) = args.grad_per_sample_weights {
            forward::dot(call, &lookups, args.max_gradient, gradient)?;
        }
        let update = Update::from(args);
        Backward::new(call, &lookups, args.max_gradient)?.reduce(&|_| Sink::Update(update))
    })
}

fn backward(call: &Call, args: &opdock_embedding_bags_backward_args) -> Result {
    let batch = Batch::from(args);
    let lookups = Lookups::of_batch(call, &batch, args.grad_output)?;
    let backward = Backward::new(call, &lookups, args.max_gradient)?;
    let counts = backward.count_rows()?;
    let mut starts = vec![(0, 0)];
    for (table, count) in counts.iter().enumerate() {
        starts.push((starts[table].0 + count, starts[table].1 + count * lookups.tables[table].width));
    }
    let (row_total, element_total) = starts[counts.len()];
    let rows = call.allocate_output(ROWS_ARGUMENT, DType::I64, &[row_total as i64])?;
    let gradients = call.allocate_output(GRADIENTS_ARGUMENT, DType::F32, &[element_total as i64])?;
    for (offset, &count) in args.row_counts.offsets().zip(&counts) {
        // SAFETY: this is an element of an i64 output.
        unsafe { args.row_counts.address::<i64>().offset(offset).write(count as i64) };
    }
    if let Some(gradient) = args.grad_per_sample_weights {
        forward::dot(call, &lookups, args.max_gradient, gradient)?;
    }
    let (rows, gradients) = (&*rows, &*gradients);
    backward.reduce(&|table| Sink::Store {
        rows,
        gradients,
        first_row: starts[table].0,
        first_element: starts[table].1,
    })
}
