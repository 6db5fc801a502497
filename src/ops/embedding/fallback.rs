//! Runs the embedding operators on the host, moving little more than the rows that a call uses.
//!
//! Those rows are packed into small host tables and the indices renumbered to match. Renumbering keeps their order, so
//! the CPU kernel adds in the same order and gives the same bits as it would on the whole tables.

use super::host_rows::HostRows;
use super::renumber::renumber;
use crate::dispatch::ValidCall;
use crate::dispatch::fallback::{Contents, Fallback, HostCopy, run_on_host};
use crate::runtime::Context;
use opdock_sdk::embedding::{Batch, Fault, IndexType, Piece, ROWS_ARGUMENT, Update};
use opdock_sdk::ops::*;
use opdock_sdk::{Address, DType, HOST, List, Operator, OutputList, Result, Tensor, View};
use opdock_sdk::{try_collect, try_filled, try_reserve};

pub const FALLBACKS: &[Fallback] = &[
    (EmbeddingBagsForward::NAME, forward),
    (EmbeddingBagsBackward::NAME, backward),
    (EmbeddingBagsApply::NAME, apply),
    (EmbeddingBagsBackwardApply::NAME, backward_apply),
];

/// Copies to the host the tensors of `args`, which are those of `call` without the tables.
fn copy_inputs<'a, O: Operator>(call: ValidCall<'a>, args: &'a O::Args<'_>) -> Result<HostCopy<'a>> {
    HostCopy::read(ValidCall { args: call.args.with_typed::<O>(args), ..call }, Contents::Inputs)
}

fn forward(call: ValidCall) -> Result {
    type Op = EmbeddingBagsForward;
    let args = call.args.typed::<Op>();
    let without_tables = opdock_embedding_bags_forward_args { weights: &List::new(&[]), ..*args };
    let copy = copy_inputs::<Op>(call, &without_tables)?;
    let on_host = copy.args().typed::<Op>();

    let weights = args.weights.items();
    let (indices, rows) = renumber_batch(Batch { weights, ..on_host.try_into()? }, None, on_host.output)?;
    let tables = HostRows::read(&call.context, weights, &rows)?;
    let tables = tables.tensors()?;
    let packed =
        opdock_embedding_bags_forward_args { weights: &List::new(&tables), indices: &indices.view(), ..*on_host };
    run_on_host(call, call.args.with_typed::<Op>(&packed))?;
    copy.write_back()
}

fn backward(call: ValidCall) -> Result {
    type Op = EmbeddingBagsBackward;
    let args = call.args.typed::<Op>();
    let without_tables = opdock_embedding_bags_backward_args { weights: &List::new(&[]), ..*args };
    let copy = copy_inputs::<Op>(call, &without_tables)?;
    let on_host = copy.args().typed::<Op>();

    let weights = args.weights.items();
    let (indices, rows) = renumber_batch(Batch { weights, ..on_host.try_into()? }, None, on_host.grad_output)?;
    let tables = match args.grad_per_sample_weights {
        Some(_) => HostRows::read(&call.context, weights, &rows)?,
        None => HostRows::zeros(weights, &rows)?,
    };
    let tables = tables.tensors()?;
    // The caller's counts are written last, when nothing more can fail.
    let counts = Integers(try_filled(0, weights.len())?);
    let packed = opdock_embedding_bags_backward_args {
        weights: &List::new(&tables),
        indices: &indices.view(),
        row_counts: &counts.view(),
        ..*on_host
    };
    let outputs = run_on_host(call, call.args.with_typed::<Op>(&packed))?;
    if let Some(used) = outputs.tensors.iter().find(|new| new.argument == ROWS_ARGUMENT) {
        restore_row_numbers(&used.view, &counts.0, &rows);
    }
    outputs.deliver(call)?;
    for (offset, &count) in args.row_counts.offsets().zip(&counts.0) {
        // SAFETY: this is an element of an i64 output on the host.
        unsafe { args.row_counts.address::<i64>().offset(offset).write(count) };
    }
    copy.write_back()
}

/// Turns the places in the packed tables that `used` holds, `counts` of them for each table, into true row numbers.
fn restore_row_numbers(used: &View, counts: &[i64], rows: &[Vec<i64>]) {
    assert!(used.is_on_host() && used.dtype() == DType::I64);
    let mut offsets = used.offsets();
    for (rows, &count) in rows.iter().zip(counts) {
        for offset in offsets.by_ref().take(count as usize) {
            // SAFETY: this is an element of an i64 tensor on the host.
            let row = unsafe { &mut *used.address::<i64>().offset(offset) };
            *row = rows[*row as usize];
        }
    }
}

fn apply(call: ValidCall) -> Result {
    type Op = EmbeddingBagsApply;
    let args = call.args.typed::<Op>();
    let without_tables = opdock_embedding_bags_apply_args { weights: &List::new(&[]), states: None, ..*args };
    let copy = copy_inputs::<Op>(call, &without_tables)?;
    let on_host = copy.args().typed::<Op>();

    let update = Update::from(args);
    let mut pieces = Vec::new();
    for (piece, Piece { table, rows: given, .. }) in Piece::all(on_host).enumerate() {
        let indices = Integers::of(given)?;
        let rows = update.weights[table].shape()[0];
        if let Some((position, value)) = first_outside(&indices.0, rows) {
            return Err(Fault::Row { piece, position, value, table, rows }.into());
        }
        try_reserve(&mut pieces, 1)?;
        pieces.push((table, indices));
    }
    let lists = pieces.iter_mut().map(|(table, indices)| (*table, &mut indices.0[..]));
    let rows = renumber(update.weights, update.states, lists)?;
    let views = try_collect(pieces.iter().map(|(_, indices)| indices.view()))?;
    let renumbered: Vec<&Tensor> = try_collect(views.iter().map(|view| view.as_ref()))?;
    update_rows(&call.context, update, &rows, |weights, states| {
        let packed = opdock_embedding_bags_apply_args { weights, states, rows: &List::new(&renumbered), ..*on_host };
        run_on_host(call, call.args.with_typed::<Op>(&packed)).map(drop)
    })
}

fn backward_apply(call: ValidCall) -> Result {
    type Op = EmbeddingBagsBackwardApply;
    let args = call.args.typed::<Op>();
    let without_tables = opdock_embedding_bags_backward_apply_args { weights: &List::new(&[]), states: None, ..*args };
    let copy = copy_inputs::<Op>(call, &without_tables)?;
    let on_host = copy.args().typed::<Op>();

    let update = Update::from(args);
    let batch = Batch { weights: update.weights, ..on_host.try_into()? };
    let (indices, rows) = renumber_batch(batch, update.states, on_host.grad_output)?;
    update_rows(&call.context, update, &rows, |weights, states| {
        let packed =
            opdock_embedding_bags_backward_apply_args { weights, states, indices: &indices.view(), ..*on_host };
        run_on_host(call, call.args.with_typed::<Op>(&packed))?;
        copy.write_back()
    })
}

/// Lets `run` update packed weights and states, and writes them to the device.
fn update_rows(
    context: &Context,
    update: Update,
    rows: &[Vec<i64>],
    run: impl FnOnce(&OutputList, Option<&OutputList>) -> Result,
) -> Result {
    let tables = HostRows::read(context, update.weights, rows)?;
    let states = match update.states {
        Some(states) => Some(HostRows::read(context, states, rows)?),
        None => None,
    };
    let run_on = |tables: &HostRows| match &states {
        Some(states) => run(&List::new(&tables.outputs()?), Some(&List::new(&states.outputs()?))),
        None => run(&List::new(&tables.outputs()?), None),
    };
    match update.noise {
        None => run_on(&tables)?,
        // The noise depends on a row's true number, which the kernel does not see. So it is left to work in f32.
        Some(noise) => {
            let unrounded = tables.widened()?;
            run_on(&unrounded)?;
            tables.round_from(&unrounded, noise);
        }
    }
    tables.write(context)?;
    states.map_or(Ok(()), |states| states.write(context))
}

/// Checks a batch whose indices and offsets are on the host. Gives its new indices and each table's rows to move.
fn renumber_batch(batch: Batch, states: Option<&[&Tensor]>, output: &Tensor) -> Result<(Integers, Vec<Vec<i64>>)> {
    let mut indices = Integers::of(batch.indices)?;
    let offsets = Integers::of(batch.offsets)?.0;
    Fault::check_offsets(offsets.iter().copied(), indices.0.len() as i64)?;
    let mut lists = Vec::new();
    let mut rest = &mut indices.0[..];
    for block in batch.blocks(output)? {
        let (start, end) = (offsets[block.first_bag] as usize, offsets[block.first_bag + block.bags] as usize);
        let table = block.table;
        let rows = batch.weights[table].shape()[0];
        let list = rest.split_off_mut(..end - start).unwrap_or_default();
        if batch.skipped.is_none()
            && let Some((position, value)) = first_outside(list, rows)
        {
            return Err(Fault::Index { feature: block.feature, position: start + position, value, table, rows }.into());
        }
        try_reserve(&mut lists, 1)?;
        lists.push((table, list));
    }
    let rows = renumber(batch.weights, states, lists.into_iter())?;
    Ok((indices, rows))
}

fn first_outside(indices: &[i64], rows: i64) -> Option<(usize, i64)> {
    indices.iter().copied().enumerate().find(|(_, index)| !(0..rows).contains(index))
}

struct Integers(Vec<i64>);

impl Integers {
    /// From an i32 or i64 tensor on the host.
    fn of(tensor: &Tensor) -> Result<Self> {
        let index = IndexType::of(tensor);
        // SAFETY: these are the tensor's own elements.
        let read = |offset| unsafe {
            match index {
                IndexType::I32 => tensor.address::<i32>().offset(offset).read().into(),
                IndexType::I64 => tensor.address::<i64>().offset(offset).read(),
            }
        };
        try_collect(tensor.offsets().map(read)).map(Self)
    }

    fn view(&self) -> View {
        // SAFETY: each view is an argument of one call, which these values outlive.
        unsafe { View::new(HOST, Address::of(self.0.as_ptr()), DType::I64, &[self.0.len() as i64], None) }
    }
}
