//! The passes that read table rows bag by bag: pooling, and the gradient of the per-sample weights.

use super::buffer::share;
use super::lookups::{Factors, Lookups, SKIPPED, Span};
use super::rows::{self, Table, Terms, Weight, prefetch_row, with_element};
use super::threads_for;
use crate::simd::{self, Kernel, Simd};
use opdock_sdk::{Call, Result, Tensor};
use std::marker::PhantomData;
use std::ops::Range;

/// How many look-ups ahead a row is fetched.
const PREFETCH_DISTANCE: usize = 16;
/// Several tasks for each thread even out tables of different widths, and threads that start late.
const TASKS_PER_THREAD: usize = 8;

/// Calls `visit` for all bags, in parallel, with a row of scratch as wide as their table.
fn for_each_part(call: &Call, lookups: &Lookups, visit: &(dyn Fn(&Span, Range<usize>, &mut [f32]) + Sync)) -> Result {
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
    let threads = threads_for(call, work);
    let tasks = if threads.count() == 1 { 1 } else { threads.count() * TASKS_PER_THREAD };
    threads.parallel_for(tasks, &|task| {
        let part = share(work, tasks, task);
        let (start, end) = (first_bag_from(part.start), first_bag_from(part.end));
        let later = &lookups.spans[lookups.spans.partition_point(|span| span.bags.end <= start)..];
        let mut row = Vec::new();
        for span in later.iter().take_while(|span| span.bags.start < end) {
            row.resize(lookups.tables[span.table].width, 0.0);
            visit(span, span.bags.start.max(start)..span.bags.end.min(end), &mut row);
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

#[derive(Clone, Copy)]
struct Bag<'a> {
    table: Table,
    /// All of the call's, so that fetching runs ahead into the next bags.
    rows: &'a [u32],
    factors: Factors,
    first: usize,
    count: usize,
}

impl<'a> Bag<'a> {
    #[inline(always)]
    fn new(lookups: &'a Lookups, table: Table, bag: usize) -> Self {
        let positions = lookups.positions(bag..bag + 1);
        Self { table, rows: lookups.rows(), factors: lookups.factors(), first: positions.start, count: positions.len() }
    }
}

impl<T> Terms<T> for Bag<'_> {
    #[inline(always)]
    fn count(self) -> usize {
        self.count
    }

    #[inline(always)]
    unsafe fn term(self, index: usize) -> Option<(*const T, f32)> {
        // SAFETY: the offsets are checked, so a bag lies within the indices.
        let (row, factor) =
            unsafe { (*self.rows.get_unchecked(self.first + index), self.factors.at(self.first + index)) };
        if row == SKIPPED { None } else { Some((self.table.row(row), factor)) }
    }

    #[inline(always)]
    fn upcoming(self, index: usize) -> *const T {
        self.table.row(*self.rows.get(self.first + index + PREFETCH_DISTANCE).unwrap_or(&0))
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
        let table = lookups.tables[span.table];
        for index in bags {
            let (bag, result) = (Bag::new(lookups, table, index), span.row_of(index));
            result.prefetch(table.width);
            // SAFETY: the rows are checked, `sum` is as wide as they and the result are, and one task has this bag.
            unsafe {
                rows::sum::<S, T>(bag, sum);
                result.store(sum, lookups.scale(bag.first..bag.first + bag.count));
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
        for index in bags {
            let bag = Bag::new(lookups, table, index);
            // SAFETY: as in `Pool`, and the output has an element for each index.
            unsafe {
                span.row_of(index).load(gradient.as_mut_ptr(), table.width, limit, 1.0);
                for term in 0..bag.count {
                    prefetch_row::<T>(bag.upcoming(term), table.width);
                    let product = match bag.term(term) {
                        Some((row, _)) => rows::dot::<S, T>(row, gradient),
                        None => 0.0,
                    };
                    output.offset((bag.first + term) as isize * stride).write(product);
                }
            }
        }
    }
}
