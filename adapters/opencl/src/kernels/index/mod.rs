//! `gather` and `scatter`. Elements that can meet in the table go to one work item, in their order, so a `scatter`
//! needs no atomics and has one result. Where that would leave a GPU idle, they are sorted by their places first.

mod walk;

use super::grid::{Shares, groups_wanted};
use super::target::Target;
use crate::settings::Style;
use opdock_sdk::compose::{Array, Combine, sort};
use opdock_sdk::ops::{OPDOCK_INDEX_ANY_ORDER, opdock_gather_args, opdock_scatter_args};
use opdock_sdk::{Call, DType, Result};
use walk::{Action, Indexing, Stage, Walk, Workers};

/// A GPU's work item applies up to this many elements in less time than a sort's launches take.
const SHORT_SEQUENCE: u64 = 512;
/// The most places that are sorted at once. They may all go to one work item, which must not outlast the watchdog.
const MOST_SORTED: u64 = 1 << 18;
/// Narrower windows would have a CPU's threads share cache lines.
const LEAST_WINDOW: u64 = 64;
/// An element's cost, in the loads and stores by which work is counted.
const WORK_OF_AN_ELEMENT: u64 = 3;

pub fn gather(call: &Call, args: &opdock_gather_args) -> Result {
    let opdock_gather_args { input, indices, flags, output, .. } = *args;
    let target = Target::of(call)?;
    let indexing = Indexing { target, action: Action::Read, table: input, values: output, indices, flags };
    indexing.check()?;
    // SAFETY: a gather only reads its table.
    unsafe { in_sequences(&indexing, &Vec::from_iter(0..output.shape().len()), 1) }
}

pub fn scatter(call: &Call, args: &opdock_scatter_args) -> Result {
    let opdock_scatter_args { input, indices, reduction, flags, output, .. } = *args;
    let target = Target::of(call)?;
    let action = Combine::new(reduction).map_or(Action::Write, Action::Combine);
    let indexing = Indexing { target, action, table: output, values: input, indices, flags };
    indexing.check()?;

    let mut order = Vec::from_iter(0..input.shape().len());
    let meeting_dims = output.shape()[indices.len()..].iter().take_while(|&&size| size == 1).count();
    let sequence: u64 = (0..meeting_dims).map(|dim| indexing.size(dim)).product();
    if sequence == 1 || (action == Action::Write && flags & OPDOCK_INDEX_ANY_ORDER != 0) {
        // SAFETY: no two elements meet, or else any one may win.
        return unsafe { in_sequences(&indexing, &order, 1) };
    }
    let properties = target.properties;
    let last = order.len() - 1;
    let step = |dim: usize| input.strides()[dim].unsigned_abs();
    let is_last_parallel = last >= meeting_dims;
    let sequences = input.len() as u64 / sequence;
    let fills_gpu = sequences >= (properties.compute_units * properties.group_size) as u64;
    match properties.style {
        // A broadcast value leaves the choice to the table, which the last dimension follows.
        Style::Cpu if is_last_parallel && (step(last) <= step(meeting_dims - 1) || step(meeting_dims - 1) == 0) => {
            // SAFETY: elements that differ in the last dimension never meet.
            unsafe { in_windows(&indexing, &order) }
        }
        Style::Gpu if sequence > SHORT_SEQUENCE && !fills_gpu => after_sorting(&indexing, order, is_last_parallel),
        Style::Cpu | Style::Gpu => {
            order.rotate_left(meeting_dims);
            // SAFETY: the dimensions in which elements can meet are now the innermost, and make one sequence.
            unsafe { in_sequences(&indexing, &order, sequence) }
        }
    }
}

fn groups_for(indexing: &Indexing) -> u64 {
    groups_wanted(indexing.target.properties, indexing.values.len() as u64 * WORK_OF_AN_ELEMENT)
}

/// Launches a walk in which one work item applies each `sequence` consecutive elements, in their order.
///
/// # Safety
/// `order` has each dimension once. Elements of different sequences of that length may be applied at the same time.
unsafe fn in_sequences(indexing: &Indexing, order: &[usize], sequence: u64) -> Result {
    let count = indexing.values.len() as u64;
    let (span, workers) = match indexing.target.properties.style {
        Style::Cpu => {
            let shares = Shares::new(count / sequence, groups_for(indexing));
            (shares.each * sequence, Workers::Threads { spans: shares.groups, windows: 1 })
        }
        Style::Gpu => (sequence, Workers::Items(count / sequence)),
    };
    let window = indexing.size(order[order.len() - 1]);
    // SAFETY: the caller's promise, and a span is of whole sequences.
    unsafe { launch_walk(indexing, &Walk { order, positions: 0..count, span, window, run_dim: None }, workers) }
}

/// Launches a walk in which each of a CPU's threads takes some of every row.
///
/// # Safety
/// `order` has each dimension once. Elements that differ in its last may be applied at the same time.
unsafe fn in_windows(indexing: &Indexing, order: &[usize]) -> Result {
    let count = indexing.values.len() as u64;
    let width = indexing.size(order[order.len() - 1]);
    let threads = groups_for(indexing).min(indexing.target.properties.compute_units as u64);
    let shares = Shares::new(width.div_ceil(LEAST_WINDOW), threads);
    let walk = Walk { order, positions: 0..count, span: count, window: shares.each * LEAST_WINDOW, run_dim: None };
    // SAFETY: threads differ only in their windows of the last dimension, where elements do not meet.
    unsafe { launch_walk(indexing, &walk, Workers::Threads { spans: 1, windows: shares.groups }) }
}

/// # Safety
/// As for `Indexing::launch`.
unsafe fn launch_walk(indexing: &Indexing, walk: &Walk, workers: Workers) -> Result {
    let buffers = [indexing.table.start().base, indexing.values.start().base];
    // SAFETY: `Stage::Walk` takes these two buffers, and the caller vouches for the walk.
    unsafe { indexing.launch(Stage::Walk, &buffers, walk, workers) }
}

/// Scatters after a stable sort has brought the elements for each place together.
/// A row with one index is sorted as one.
fn after_sorting(indexing: &Indexing, mut order: Vec<usize>, is_last_parallel: bool) -> Result {
    let call = indexing.target.call;
    let last = order.len() - 1;
    let has_runs = is_last_parallel && indexing.indices.iter().all(|index| index.strides()[last] == 0);
    let run_dim = if has_runs { order.pop() } else { None };
    let run = run_dim.map_or(1, |dim| indexing.size(dim));
    let entries = indexing.values.len() as u64 / run;
    for first in (0..entries).step_by(MOST_SORTED as usize) {
        let count = MOST_SORTED.min(entries - first);
        let scratch = || Array::scratch(call, DType::I64, &[count as i64]);
        let (unsorted, places, origins) = (scratch()?, scratch()?, scratch()?);
        let buffer = |array: &Array| array.input().start().base;
        let walk = Walk { order: &order, positions: first..first + count, span: 1, window: 0, run_dim };
        // SAFETY: the buffer has an element for each position.
        unsafe { indexing.launch(Stage::Locate, &[buffer(&unsorted)], &walk, Workers::Items(count)) }?;
        sort(call, &places, &origins, &unsorted, 0)?;
        let buffers = [indexing.table.start().base, indexing.values.start().base, buffer(&places), buffer(&origins)];
        // SAFETY: equal places are together, and one work item takes them all.
        unsafe { indexing.launch(Stage::ApplySorted, &buffers, &walk, Workers::Items(count * run)) }?;
    }
    Ok(())
}
