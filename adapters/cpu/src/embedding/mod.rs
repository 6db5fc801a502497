//! Table-batched embeddings.
//!
//! Every operator first checks its indices into [`Lookups`]. The forward pass then sums table rows bag by bag. The
//! backward pass groups each table's look-ups by row, and sums gradient rows in their original order, so that the
//! result does not depend on the number of threads. Each operator has all its memory before it writes anything.

mod backward;
mod buffer;
mod forward;
mod gradients;
mod grouping;
mod job;
mod lookahead;
mod lookups;
mod rows;
mod sgd;
mod sort;
mod team;
mod terms;
mod tiles;
mod update;

use backward::Backward;
use lookups::Lookups;
use opdock_sdk::embedding::{Batch, GRADIENTS_ARGUMENT, Piece, ROWS_ARGUMENT, Update};
use opdock_sdk::ops::*;
use opdock_sdk::{Call, DType, Registrar, Result, ops, try_filled};
use update::Sink;

pub fn register(registrar: &mut Registrar) -> Result {
    registrar.kernel::<ops::EmbeddingBagsForward>("cpu", |call, args| {
        let batch = Batch::try_from(args)?;
        let lookups = Lookups::of_batch(call, &batch, args.output)?;
        forward::pool(call, &lookups).map(|()| lookups.report_skipped(&batch))
    })?;
    registrar.kernel::<ops::EmbeddingBagsBackward>("cpu", backward)?;
    registrar.kernel::<ops::EmbeddingBagsApply>("cpu", |call, args| {
        let update = Update::from(args);
        let lookups = Lookups::of_pieces(call, update.weights, Piece::all(args))?;
        Backward::new(call, &lookups, 0.0)?.reduce(&|_| Sink::Update(update))
    })?;
    registrar.kernel::<ops::EmbeddingBagsBackwardApply>("cpu", |call, args| {
        let (batch, update) = (Batch::try_from(args)?, Update::from(args));
        let lookups = Lookups::of_batch(call, &batch, args.grad_output)?;
        let backward = Backward::new(call, &lookups, args.max_gradient)?;
        if let Some(gradient) = args.grad_per_sample_weights {
            forward::dot(call, &lookups, args.max_gradient, gradient)?;
        }
        backward.reduce(&|_| Sink::Update(update)).map(|()| lookups.report_skipped(&batch))
    })
}

fn backward(call: &Call, args: &opdock_embedding_bags_backward_args) -> Result {
    let batch = Batch::try_from(args)?;
    let lookups = Lookups::of_batch(call, &batch, args.grad_output)?;
    let backward = Backward::new(call, &lookups, args.max_gradient)?;
    let counts = backward.count_rows()?;
    let mut starts = try_filled((0, 0), counts.len() + 1)?;
    for (table, count) in counts.iter().enumerate() {
        starts[table + 1] = (starts[table].0 + count, starts[table].1 + count * lookups.tables[table].width);
    }
    let (row_total, element_total) = starts[counts.len()];
    let rows = call.allocate_output(ROWS_ARGUMENT, DType::I64, &[row_total as i64])?;
    let gradients = call.allocate_output(GRADIENTS_ARGUMENT, DType::F32, &[element_total as i64])?;
    if let Some(gradient) = args.grad_per_sample_weights {
        forward::dot(call, &lookups, args.max_gradient, gradient)?;
    }
    for (offset, &count) in args.row_counts.offsets().zip(&counts) {
        // SAFETY: this is an element of an i64 output.
        unsafe { args.row_counts.address::<i64>().offset(offset).write(count as i64) };
    }
    lookups.report_skipped(&batch);
    let (rows, gradients) = (&*rows, &*gradients);
    backward.reduce(&|table| Sink::Store {
        rows,
        gradients,
        first_row: starts[table].0,
        first_element: starts[table].1,
    })
}
