//! The passes that read table rows bag by bag: pooling, and the gradient of the per-sample weights.

use super::buffer::{Buffer, FLOATS_PER_LINE};
use super::lookahead::{self, BURST};
use super::lookups::{Lookups, SKIPPED, Span};
use super::rows::{self, Table, Weight, prefetch_row, with_element};
use super::team::{Team, share};
use super::tiles::{Pass, Tile, for_each_tile};
use crate::simd::{self, Kernel, Memory, Simd};
use opdock_sdk::{Call, Result, Tensor};
use std::marker::PhantomData;
use std::ops::Range;

/// Several tasks for each thread even out tables of different widths, and threads that start late.
const TASKS_PER_THREAD: usize = 8;

/// Takes some bags of a span, and a row of scratch as wide as their table.
type Visit<'a> = dyn Fn(&Span, Range<usize>, &mut [f32]) + Sync + 'a;

/// Calls `visit` for all bags, in parallel.
fn for_each_part(call: &Call, lookups: &Lookups, visit: &Visit) -> Result {
    let work_before = |bag: usize| bag + lookups.positions(0..bag).len();
    let work = work_before(lookups.bags());
    let first_bag_from = |work: usize| {
        let (mut low, mut high) = (0, lookups.bags());
        while low < high {
            let middle = low.midpoint(high);
            (low, high) = if work_before(middle) < work { (middle + 1, high) } else { (low, middle) };
        }
        low
    };
    let team = Team::of(call, work);
    let tasks = if team.size() == 1 { 1 } else { team.size() * TASKS_PER_THREAD };
    let widest = lookups.tables.iter().map(|table| table.width).max().unwrap_or(0).next_multiple_of(FLOATS_PER_LINE);
    let rows = Buffer::new(call, team.size() * widest)?;
    team.run(tasks, &|worker, task| {
        let part = share(work, tasks, task);
        let (start, end) = (first_bag_from(part.start), first_bag_from(part.end));
        let later = &lookups.spans[lookups.spans.partition_point(|span| span.bags.end <= start)..];
        // SAFETY: each worker has its own.
        let row = unsafe { rows.values.nth(worker, widest).filled(0.0) };
        for span in later.iter().take_while(|span| span.bags.start < end) {
            visit(
                span,
                span.bags.start.max(start)..span.bags.end.min(end),
                &mut row[..lookups.tables[span.table].width],
            );
        }
    })
}

/// Writes every bag's result.
pub fn pool(call: &Call, lookups: &Lookups) -> Result {
    for_each_part(call, lookups, &|span, bags, sum| {
        with_element!(lookups.tables[span.table].dtype, T => {
            simd::run(Pool { lookups, span, bags, sum, element: PhantomData::<T> });
        });
    })
}

/// Writes to `output` the dot product of each index's row and its bag's gradient.
pub fn dot(call: &Call, lookups: &Lookups, max_gradient: f64, output: &Tensor) -> Result {
    let limit = max_gradient as f32;
    for_each_part(call, lookups, &|span, bags, gradient| {
        with_element!(lookups.tables[span.table].dtype, T => {
            simd::run(Dot { lookups, span, bags, gradient, limit, output, element: PhantomData::<T> });
        });
    })
}

/// Pools some bags into rows of f32.
#[derive(Clone)]
struct Block<'a> {
    lookups: &'a Lookups<'a>,
    table: Table,
    bags: Range<usize>,
    /// Those of this block's bags and of the ones around it, which the same thread pools in order.
    all_positions: Range<usize>,
    results: *mut f32,
    /// Elements from one result to the next.
    stride: isize,
}

impl<T: Weight> Pass<T> for &Block<'_> {
    #[inline(always)]
    unsafe fn run<V: Memory<T> + Memory<f32>, const N: usize>(self, tile: Tile<N>) {
        let Block { lookups, table, bags, all_positions, results: mut result, stride } = self.clone();
        let (rows, is_plain, factors) = (lookups.rows(), lookups.is_plain(), lookups.factors());
        let Range { start: mut next_burst, end: block_end } = lookups.positions(bags.clone());
        for bag in bags {
            let positions = lookups.positions(bag..bag + 1);
            let mut sums = [V::zero(); N];
            // SAFETY: the offsets and rows are checked, and the bag's result is as wide as the table.
            unsafe {
                for position in positions.clone() {
                    if position == next_burst {
                        next_burst = block_end.min(position + BURST);
                        for &row in &rows[lookahead::before(position..next_burst, all_positions.clone())] {
                            tile.prefetch_to_level_2::<V, T>(table.row(row));
                        }
                    }
                    let row = *rows.get_unchecked(position);
                    if is_plain {
                        tile.add::<V, T>(&mut sums, table.row(row), 1.0);
                    } else if row != SKIPPED {
                        tile.add::<V, T>(&mut sums, table.row(row), factors.at(position));
                    }
                }
                let scale = V::splat(lookups.scale(positions));
                for sum in &mut sums {
                    *sum = *sum * scale;
                }
                tile.store_all(result, &sums);
            }
            result = result.wrapping_offset(stride);
        }
    }
}

struct Pool<'a, T> {
    lookups: &'a Lookups<'a>,
    span: &'a Span,
    bags: Range<usize>,
    sum: &'a mut [f32],
    element: PhantomData<T>,
}

impl<T: Weight> Kernel for Pool<'_, T> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self) {
        let Self { lookups, span, bags, sum, .. } = self;
        let (table, all_positions) = (lookups.tables[span.table], lookups.positions(bags.clone()));
        for burst in lookahead::bursts(bags.clone()) {
            span.prefetch(lookahead::before(burst.clone(), bags.clone()), table.width);
            // Results that are not plain f32 pass through `sum`, one by one.
            let is_direct = span.row_of(burst.start).as_floats().is_some();
            let step = if is_direct { burst.len() } else { 1 };
            for bag in burst.step_by(step) {
                let result = span.row_of(bag);
                let block = Block {
                    lookups,
                    table,
                    bags: bag..bag + step,
                    all_positions: all_positions.clone(),
                    results: result.as_floats().unwrap_or(sum.as_mut_ptr()),
                    stride: span.stride,
                };
                // SAFETY: `sum` is as wide as the table and the results are, and only this task has these bags.
                unsafe {
                    for_each_tile::<T::Vector<S>, T>(table.width, &block);
                    if !is_direct {
                        result.store::<S>(sum);
                    }
                }
            }
        }
    }
}

struct Dot<'a, T> {
    lookups: &'a Lookups<'a>,
    span: &'a Span,
    bags: Range<usize>,
    gradient: &'a mut [f32],
    limit: f32,
    output: &'a Tensor,
    element: PhantomData<T>,
}

impl<T: Weight> Kernel for Dot<'_, T> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self) {
        let Self { lookups, span, bags, gradient, limit, output, .. } = self;
        let table = lookups.tables[span.table];
        let (output, stride) = (output.address::<f32>(), output.strides()[0] as isize);
        let all_positions = lookups.positions(bags.clone());
        for bag in bags {
            // SAFETY: the rows are checked and as wide as `gradient`, and the output has an element for each index.
            unsafe {
                span.row_of(bag).load::<S>(gradient.as_mut_ptr(), table.width, limit, 1.0);
                for burst in lookahead::bursts(lookups.positions(bag..bag + 1)) {
                    for &row in &lookups.rows()[lookahead::before(burst.clone(), all_positions.clone())] {
                        prefetch_row::<T>(table.row(row), table.width);
                    }
                    for position in burst {
                        let product = match lookups.rows()[position] {
                            SKIPPED => 0.0,
                            row => rows::dot::<S, T>(table.row(row), gradient),
                        };
                        output.offset(position as isize * stride).write(product);
                    }
                }
            }
        }
    }
}
