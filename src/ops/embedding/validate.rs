//! What makes an embedding call valid.

use crate::ops::expect::{exactly, finite_and_not_negative};
use opdock_sdk::embedding::{Batch, IndexType, Piece, Pooling, Update, ValueType};
use opdock_sdk::ops::*;
use opdock_sdk::{DType, List, Output, Registrar, Result, Tensor, ensure, ops};

/// Limits that let a kernel pack a row and a position into one sort key.
const MAX_COUNT: i64 = i32::MAX as i64;
const MAX_ROWS: i64 = u32::MAX as i64;
const MAX_WIDTH: i64 = (1 << 24) - 1;

fn is_value_type(dtype: DType) -> bool {
    ValueType::new(dtype).is_some()
}

fn is_index_list(tensor: &Tensor) -> bool {
    IndexType::new(tensor.dtype()).is_some() && matches!(tensor.shape(), [..=MAX_COUNT])
}

fn check_tables(weights: &[&Tensor]) -> Result {
    ensure!(!weights.is_empty(), "argument 'weights': expected at least one table");
    for (item, table) in weights.iter().enumerate() {
        ensure!(
            is_value_type(table.dtype()) && matches!(table.shape(), [..=MAX_ROWS, 1..=MAX_WIDTH]),
            "argument 'weights': item {item}: expected f32, f16 or bf16 of shape [rows, width], \
             with up to {MAX_ROWS} rows and a width of 1 to {MAX_WIDTH}, got {table}"
        );
        let first = weights[0].dtype();
        ensure!(table.dtype() == first, "argument 'weights': item {item}: expected {first} like item 0, got {table}");
        ensure!(
            table.strides()[1] == 1 || table.shape()[1] == 1 || table.is_empty(),
            "argument 'weights': item {item}: expected the elements of a row to be adjacent, got strides {:?}",
            table.strides()
        );
    }
    Ok(())
}

fn check_map(name: &str, map: Option<&[i64]>, tables: usize) -> Result {
    for (item, table) in map.unwrap_or_default().iter().enumerate() {
        ensure!(
            (0..tables as i64).contains(table),
            "argument '{name}': item {item}: expected a table from 0 to {}, got {table}",
            tables - 1
        );
    }
    Ok(())
}

fn check_bags(batch: &Batch) -> Result {
    let features = batch.features();
    let given = batch.offsets.len();
    ensure!(features > 0, "argument 'feature_table_map': expected at least one feature");
    let Some(sizes) = batch.batch_sizes else {
        ensure!(
            given > 0 && (given - 1).is_multiple_of(features),
            "argument 'offsets': expected {features} * B + 1 offsets for {features} features, got {given}"
        );
        return Ok(());
    };
    ensure!(
        !sizes.is_empty() && sizes.len().is_multiple_of(features),
        "argument 'batch_sizes': expected one for each of {features} features and each rank, got {}",
        sizes.len()
    );
    for (item, size) in sizes.iter().enumerate() {
        ensure!(
            (0..=MAX_COUNT).contains(size),
            "argument 'batch_sizes': item {item}: expected 0 to {MAX_COUNT}, got {size}"
        );
    }
    let expected = sizes.iter().sum::<i64>() + 1;
    ensure!(
        given as i64 == expected,
        "argument 'offsets': expected {expected} offsets, the sum of batch_sizes plus one, got {given}"
    );
    Ok(())
}

/// `output`, the argument called `name`, is the result or its gradient.
fn check_batch(batch: &Batch, name: &str, output: &Tensor) -> Result {
    check_tables(batch.weights)?;
    check_map("feature_table_map", batch.feature_table_map, batch.weights.len())?;
    for (name, tensor) in [("indices", batch.indices), ("offsets", batch.offsets)] {
        ensure!(
            is_index_list(tensor),
            "argument '{name}': expected i32 or i64 with one dimension of up to {MAX_COUNT}, got {tensor}"
        );
    }
    check_bags(batch)?;
    exactly("per_sample_weights", batch.per_sample_weights, DType::F32, batch.indices.shape())?;
    ensure!(
        batch.per_sample_weights.is_none() || batch.pooling == Pooling::Sum,
        "argument 'per_sample_weights': it needs sum pooling"
    );
    exactly("skipped", batch.skipped, DType::I64, &[1])?;

    let widths = (0..batch.features()).map(|feature| batch.width_of(feature) as i64);
    let shape: &[i64] = match (batch.pooling, batch.batch_sizes) {
        (Pooling::None, sizes) => {
            ensure!(sizes.is_none(), "argument 'batch_sizes': a variable batch needs sum or mean pooling");
            let first = batch.width_of(0) as i64;
            for (feature, width) in widths.enumerate() {
                ensure!(
                    width == first,
                    "argument 'pooling': without pooling, widths must be equal; \
                     feature 0 has {first} and feature {feature} has {width}"
                );
            }
            &[batch.indices.shape()[0], first]
        }
        (_, None) => &[batch.batch_size(0, 0) as i64, widths.sum()],
        (_, Some(sizes)) => {
            &[sizes.chunks(batch.ranks()).zip(widths).map(|(sizes, width)| sizes.iter().sum::<i64>() * width).sum()]
        }
    };
    ensure!(
        is_value_type(output.dtype()) && output.shape() == shape,
        "argument '{name}': expected f32, f16 or bf16 of shape {shape:?}, got {output}"
    );
    Ok(())
}

fn check_gradients(batch: &Batch, max_gradient: f64, grad_per_sample_weights: Option<&Output>) -> Result {
    finite_and_not_negative("max_gradient", max_gradient)?;
    ensure!(
        max_gradient == 0.0 || max_gradient as f32 > 0.0,
        "argument 'max_gradient': {max_gradient:e} is 0 in f32, which would mean no limit"
    );
    ensure!(
        grad_per_sample_weights.is_none() || batch.per_sample_weights.is_some(),
        "argument 'grad_per_sample_weights': it needs per_sample_weights"
    );
    exactly("grad_per_sample_weights", grad_per_sample_weights, DType::F32, batch.indices.shape())
}

fn check_update(update: &Update, optimizer: i64, rounding: i64) -> Result {
    let Update { weights, states, learning_rate, eps, .. } = *update;
    ensure!(
        matches!(optimizer, OPDOCK_OPTIMIZER_SGD | OPDOCK_OPTIMIZER_ROWWISE_ADAGRAD),
        "argument 'optimizer': expected an OPDOCK_OPTIMIZER_* value, got {optimizer}"
    );
    ensure!(
        matches!(rounding, OPDOCK_ROUNDING_NEAREST | OPDOCK_ROUNDING_STOCHASTIC),
        "argument 'rounding': expected an OPDOCK_ROUNDING_* value, got {rounding}"
    );
    finite_and_not_negative("learning_rate", learning_rate.into())?;
    if optimizer == OPDOCK_OPTIMIZER_SGD {
        ensure!(states.is_none(), "argument 'states': SGD has no state, so expected NULL");
        return Ok(());
    }
    ensure!(eps.is_finite() && eps > 0.0, "argument 'eps': expected a finite f32 number above 0, got {eps}");
    let states = states.unwrap_or_default();
    ensure!(
        states.len() == weights.len(),
        "argument 'states': row-wise Adagrad needs one for each of {} tables, got {}",
        weights.len(),
        states.len()
    );
    for (item, (state, table)) in states.iter().zip(weights).enumerate() {
        let shape = &table.shape()[..1];
        ensure!(
            state.dtype() == DType::F32 && state.shape() == shape,
            "argument 'states': item {item}: expected f32{shape:?}, got {state}"
        );
    }
    Ok(())
}

fn check_pieces(args: &opdock_embedding_bags_apply_args, weights: &[&Tensor]) -> Result {
    check_map("piece_table_map", args.piece_table_map.map(List::items), weights.len())?;
    let pieces = args.piece_table_map.map_or(weights.len(), |map| map.len());
    for (name, given) in [("rows", args.rows.len()), ("gradients", args.gradients.len())] {
        ensure!(given == pieces, "argument '{name}': expected one tensor for each of {pieces} pieces, got {given}");
    }
    let mut total = 0;
    let mut first_dtype = None;
    for (item, Piece { table, rows, gradients }) in Piece::all(args).enumerate() {
        ensure!(
            is_index_list(rows),
            "argument 'rows': item {item}: expected i32 or i64 with one dimension of up to {MAX_COUNT}, got {rows}"
        );
        let shape = [rows.shape()[0], weights[table].shape()[1]];
        ensure!(
            is_value_type(gradients.dtype()) && gradients.shape() == shape,
            "argument 'gradients': item {item}: expected f32, f16 or bf16 of shape {shape:?}, got {gradients}"
        );
        let first = *first_dtype.get_or_insert(gradients.dtype());
        ensure!(
            gradients.dtype() == first,
            "argument 'gradients': item {item}: expected {first} like item 0, got {gradients}"
        );
        total += shape[0];
    }
    ensure!(total <= MAX_COUNT, "argument 'rows': expected up to {MAX_COUNT} rows in all, got {total}");
    Ok(())
}

pub fn register(registrar: &mut Registrar) -> Result {
    registrar
        .define::<ops::EmbeddingBagsForward>(|_, args| check_batch(&Batch::try_from(args)?, "output", args.output))?;
    registrar.define::<ops::EmbeddingBagsBackward>(|_, args| {
        let batch = Batch::try_from(args)?;
        check_batch(&batch, "grad_output", args.grad_output)?;
        check_gradients(&batch, args.max_gradient, args.grad_per_sample_weights)?;
        exactly("row_counts", args.row_counts, DType::I64, &[batch.weights.len() as i64])
    })?;
    registrar.define::<ops::EmbeddingBagsApply>(|_, args| {
        let update = Update::from(args);
        check_tables(update.weights)?;
        check_pieces(args, update.weights)?;
        check_update(&update, args.optimizer, args.rounding)
    })?;
    registrar.define::<ops::EmbeddingBagsBackwardApply>(|_, args| {
        let batch = Batch::try_from(args)?;
        check_batch(&batch, "grad_output", args.grad_output)?;
        check_gradients(&batch, args.max_gradient, args.grad_per_sample_weights)?;
        check_update(&Update::from(args), args.optimizer, args.rounding)
    })
}
