//! The three operators that sum each row's gradients, and then update the row or store the sum.

use super::bags::{Bags, Wait};
use super::chunks::{Buffers, as_rows, gather_rows, gather_windows};
use super::lookups::Lookups;
use super::optimizer::Optimizer;
use super::row_sums::{RowSums, Targets, Terms};
use super::verdict::{PIECES, Verdict, read_words};
use opdock_sdk::compose::{Array, Combine, Pass, copy, gather, reshape, scan, scatter};
use opdock_sdk::embedding::{Batch, GRADIENTS_ARGUMENT, Piece, ROWS_ARGUMENT, Update};
use opdock_sdk::ops::*;
use opdock_sdk::program::Number;
use opdock_sdk::{Call, DType, Output, Result, Tensor};
use std::ops::Range;

const EACH_ONCE: i64 = OPDOCK_INDEX_SKIP | OPDOCK_INDEX_ANY_ORDER;

/// Ranges of these lengths, end to end.
fn end_to_end(lengths: &[i64]) -> Vec<Range<i64>> {
    let mut end = 0;
    let next = |length: &i64| {
        end += length;
        end - length..end
    };
    lengths.iter().map(next).collect()
}

/// For each table, sorted positions that include its look-ups.
fn sorted_positions(bags: &Bags) -> Vec<Range<i64>> {
    let mut counts = vec![0; bags.batch.weights.len()];
    for span in &bags.spans {
        counts[span.table] += span.positions.end - span.positions.start;
    }
    if bags.are_spans_exact {
        return end_to_end(&counts);
    }
    counts.into_iter().map(|count| 0..count.min(bags.lookups.len())).collect()
}

/// The arguments about gradients that the two operators with bags share.
struct BagGradients<'a> {
    grad_output: &'a Tensor,
    max_gradient: f64,
    grad_per_sample_weights: Option<&'a Output>,
}

impl<'a> BagGradients<'a> {
    /// Prepares the sum of each row's gradients, and writes `grad_per_sample_weights`.
    fn row_sums(&self, call: &'a Call, bags: &Bags<'a>, buffers: &Buffers<'a>) -> Result<RowSums<'a>> {
        let terms = Terms { gradients: self.clamped(call)?, factors: factors(call, bags)? };
        if let Some(output) = self.grad_per_sample_weights {
            dot_products(call, bags, buffers, &terms.gradients, &Array::of_output(output))?;
        }
        RowSums::new(call, &bags.lookups, &bags.verdict, terms, buffers)
    }

    /// The output's gradient within `max_gradient`: in f32 and in row-major order, with one dimension.
    fn clamped(&self, call: &'a Call) -> Result<Array<'a>> {
        let mut gradients = Array::of(self.grad_output);
        if gradients.dtype() != DType::F32 || self.max_gradient != 0.0 {
            let clamped = Array::scratch(call, DType::F32, gradients.shape())?;
            let pass = Pass::new(call);
            let limit =
                pass.real(Number::F32, if self.max_gradient == 0.0 { f64::INFINITY } else { self.max_gradient });
            pass.store(&clamped, pass.load(&gradients).minimum(limit).maximum(-limit));
            pass.map()?;
            gradients = clamped;
        }
        reshape(call, &gradients, &[gradients.len()])
    }
}

/// What each look-up's row was multiplied by in the forward call, unless that is 1.
fn factors<'a>(call: &'a Call, bags: &Bags<'a>) -> Result<Option<Array<'a>>> {
    let Some(divisors) = bags.divisors()? else { return Ok(bags.batch.per_sample_weights.map(Array::of)) };
    let of_bags = Array::scratch(call, DType::F32, divisors.shape())?;
    let pass = Pass::new(call);
    pass.store(&of_bags, 1.0 / pass.load(&divisors).cast(Number::F32));
    pass.map()?;
    let factors = Array::scratch(call, DType::F32, &[bags.lookups.len()])?;
    gather(call, &factors, &of_bags.unsqueeze(1), &[&bags.bag_of], OPDOCK_INDEX_SKIP)?;
    Ok(Some(factors))
}

/// Writes the dot product of each look-up's row and its bag's gradient.
fn dot_products<'a>(
    call: &'a Call,
    bags: &Bags<'a>,
    buffers: &Buffers<'a>,
    gradients: &Array<'a>,
    output: &Array<'a>,
) -> Result {
    let row_buffer = buffers.for_rows(bags.batch.weights[0].dtype(), 0)?;
    let gradient_buffer = buffers.for_rows(DType::F32, 0)?;
    let product_buffer = buffers.for_column(DType::F32)?;
    for span in &bags.spans {
        for chunk in span.chunks() {
            let [rows, of_bags] = [&row_buffer, &gradient_buffer].map(|buffer| chunk.rows_in(buffer));
            gather_rows(call, &rows, &span.weights, &chunk.of(&bags.lookups.indices))?;
            gather_windows(call, &of_bags, gradients, &chunk.of(&bags.lookups.origins.starts))?;
            let products = chunk.column_in(&product_buffer);
            let pass = Pass::new(call);
            pass.store(&products, pass.load(&rows) * pass.load(&of_bags));
            pass.reduce(Combine::Sum, &[1])?;

            let pass = Pass::new(call);
            let product = bags.load_is_valid(&pass, chunk).select(pass.load(&products), 0.0);
            bags.store_own(&pass, span, chunk, &chunk.of(output), product);
            pass.map()?;
        }
    }
    Ok(())
}

/// Takes the optimizer's step on each table. `positions` says where its look-ups are in the sorted order.
fn update_tables<'a>(
    optimizer: &Optimizer<'a>,
    tables: &[&Tensor],
    lookups: &Lookups,
    sums: &RowSums<'a>,
    positions: &[Range<i64>],
) -> Result {
    for (table, positions) in positions.iter().enumerate() {
        let keys = &lookups.keys;
        let rows = Targets { numbers: sums.last_keys.clone(), first: keys.first(table), count: keys.rows(table) };
        let step = |chunk, sums: &Array<'a>, rows: &Array<'a>| optimizer.step(table, chunk, sums, rows);
        sums.for_each_chunk(positions, tables[table].shape()[1], &rows, step)?;
    }
    Ok(())
}

pub fn backward_apply(call: &Call, args: &opdock_embedding_bags_backward_apply_args) -> Result {
    let opdock_embedding_bags_backward_apply_args { grad_output, max_gradient, grad_per_sample_weights, .. } = *args;
    let tables = args.weights.tensors();
    let bags = Bags::new(call, Batch::try_from(args)?, grad_output, Wait::IfCheaper)?;
    let buffers = Buffers::new(call, tables, bags.lookups.len());
    let sums = BagGradients { grad_output, max_gradient, grad_per_sample_weights }.row_sums(call, &bags, &buffers)?;
    let optimizer = Optimizer::new(call, Update::from(args), args.weights, args.states, &buffers)?;
    update_tables(&optimizer, tables, &bags.lookups, &sums, &sorted_positions(&bags))
}

pub fn apply(call: &Call, args: &opdock_embedding_bags_apply_args) -> Result {
    let tables = args.weights.tensors();
    let lookups = Lookups::new(call, tables, args.rows.iter().map(|rows| rows.len() as i64).sum())?;
    let elements = args.gradients.iter().fold(0_i64, |sum, gradients| sum.saturating_add(gradients.len() as i64));
    let gradients = Array::scratch(call, DType::F32, &[elements])?;
    let mut counts = vec![0; tables.len()];
    let (mut first_lookup, mut first_element) = (0, 0);
    for (number, piece) in Piece::all(args).enumerate().filter(|(_, piece)| !piece.rows.is_empty()) {
        let (count, width) = (piece.gradients.shape()[0], piece.gradients.shape()[1]);
        let pass = Pass::new(call);
        lookups.store_indices(&pass, first_lookup, &Array::of(piece.rows));
        let start = pass.counter(first_element, &[width]);
        lookups.origins.narrow(first_lookup, count).store(&pass, &lookups.keys, piece.table, number, start);
        pass.map()?;
        copy(call, &as_rows(&gradients, first_element, count, width), &Array::of(piece.gradients))?;
        counts[piece.table] += count;
        first_lookup += count;
        first_element += count * width;
    }
    let verdict = Verdict::new(call, PIECES)?;
    verdict.check_indices(&lookups)?;
    verdict.report()?;

    let buffers = Buffers::new(call, tables, lookups.len());
    let sums = RowSums::new(call, &lookups, &verdict, Terms { gradients, factors: None }, &buffers)?;
    let optimizer = Optimizer::new(call, Update::from(args), args.weights, args.states, &buffers)?;
    update_tables(&optimizer, tables, &lookups, &sums, &end_to_end(&counts))
}

/// Numbers the distinct rows from 0, as `Targets` needs, and waits for the count of each table's.
fn number_rows<'a>(
    call: &'a Call,
    lookups: &Lookups<'a>,
    sums: &RowSums<'a>,
    positions: &[Range<i64>],
) -> Result<(Array<'a>, Vec<i64>)> {
    let is_valid = Array::scratch(call, DType::Bool, &[lookups.len()])?;
    let pass = Pass::new(call);
    pass.store(&is_valid, lookups.load_is_valid(&pass));
    pass.map()?;
    let ends_row = sums.sorted(&is_valid)?;
    let pass = Pass::new(call);
    pass.store(&ends_row, pass.load(&ends_row) & pass.load(&sums.last_keys).greater_equal(0_i64));
    pass.map()?;

    let counts = Array::scratch(call, DType::I64, &[positions.len() as i64])?;
    for (table, positions) in (0..).zip(positions) {
        let pass = Pass::new(call);
        let ends_own_row = ends_row.narrow(0, positions.start, positions.end - positions.start);
        pass.store(&counts.narrow(0, table, 1), pass.load(&ends_own_row));
        pass.reduce(Combine::Sum, &[0])?;
    }
    let numbers = Array::scratch(call, DType::I64, &[lookups.len()])?;
    scan(call, &numbers, &ends_row, 0, Combine::Sum)?;
    let pass = Pass::new(call);
    pass.store(&numbers, pass.load(&ends_row).select(pass.load(&numbers) - 1_i64, -1_i64));
    pass.map()?;
    Ok((numbers, read_words(call, &[counts])?))
}

pub fn sparse_gradients(call: &Call, args: &opdock_embedding_bags_backward_args) -> Result {
    let opdock_embedding_bags_backward_args { grad_output, max_gradient, grad_per_sample_weights, .. } = *args;
    let bags = Bags::new(call, Batch::try_from(args)?, grad_output, Wait::Always)?;
    let buffers = Buffers::new(call, args.weights, bags.lookups.len());
    let sums = BagGradients { grad_output, max_gradient, grad_per_sample_weights }.row_sums(call, &bags, &buffers)?;
    let positions = sorted_positions(&bags);
    let (numbers, counts) = number_rows(call, &bags.lookups, &sums, &positions)?;
    call.write(args.row_counts, &Vec::from_iter(counts.iter().map(|&count| count as f64)))?;

    let widths = Vec::from_iter(args.weights.iter().map(|table| table.shape()[1]));
    let elements = Vec::from_iter(counts.iter().zip(&widths).map(|(count, width)| count * width));
    let rows = call.allocate_output(ROWS_ARGUMENT, DType::I64, &[counts.iter().sum()])?;
    let gradients = call.allocate_output(GRADIENTS_ARGUMENT, DType::F32, &[elements.iter().sum()])?;
    let indices = sums.sorted(&bags.lookups.indices)?;
    scatter(call, &Array::of_output(&rows).unsqueeze(1), &indices, &[&numbers], None, EACH_ONCE)?;
    for (table, (rows, elements)) in end_to_end(&counts).into_iter().zip(end_to_end(&elements)).enumerate() {
        let targets = Targets { numbers: numbers.clone(), first: rows.start, count: counts[table] };
        let output = as_rows(&Array::of_output(&gradients), elements.start, counts[table], widths[table]).unsqueeze(1);
        sums.for_each_chunk(&positions[table], widths[table], &targets, |_, sums, targets| {
            scatter(call, &output, sums, &[targets], None, EACH_ONCE)
        })?;
    }
    Ok(())
}
