//! Groups each table's look-ups by row, and shares that work among threads.

use super::buffer::{Buffer, Shared, share};
use super::lookups::{Lookups, Span};
use super::sort::{self, Item, Team};
use super::update::{self, Sink};
use super::{LOOKUPS_PER_THREAD, threads_for};
use crate::threads::Threads;
use opdock_sdk::{Call, Result};
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// How many bags ahead a gradient is fetched.
const PREFETCH_DISTANCE: usize = 4;
/// Keeps each worker's rows aligned, and off its neighbour's cache lines.
const FLOATS_PER_LINE: usize = 16;

/// All that a call asks of one table.
struct Job<'a> {
    table: usize,
    width: usize,
    spans: Vec<&'a Span>,
    bags: usize,
    lookups: usize,
}

impl Job<'_> {
    fn cost(&self) -> usize {
        (self.lookups + self.bags) * (self.width + FLOATS_PER_LINE)
    }
}

/// The most that any of some jobs needs.
#[derive(Clone, Copy)]
struct Needs {
    items: usize,
    floats: usize,
}

impl Needs {
    fn of(jobs: &[Job]) -> Self {
        let items = jobs.iter().map(|job| 2 * job.lookups).max().unwrap_or(0);
        let floats = jobs.iter().map(|job| job.bags * job.width).max().unwrap_or(0);
        Self { items, floats: floats.next_multiple_of(FLOATS_PER_LINE) }
    }
}

/// The memory of one job.
#[derive(Clone, Copy)]
struct Workspace {
    items: Shared<Item>,
    gradients: Shared<f32>,
}

/// Holds all the memory that grows with the batch, so that a lack of it is found before any weight changes.
pub struct Backward<'a> {
    lookups: &'a Lookups<'a>,
    max_gradient: f32,
    threads: Threads<'a>,
    /// Jobs that all threads do together, one after another.
    large: Vec<Job<'a>>,
    /// Jobs that one thread does alone, in its own cache. The costliest come first.
    small: Vec<Job<'a>>,
    items: Buffer<'a, Item>,
    gradients: Buffer<'a, f32>,
}

impl<'a> Backward<'a> {
    pub fn new(call: &'a Call, lookups: &'a Lookups<'a>, max_gradient: f64) -> Result<Self> {
        let job = |table| Job { table, width: lookups.tables[table].width, spans: Vec::new(), bags: 0, lookups: 0 };
        let mut jobs: Vec<_> = (0..lookups.tables.len()).map(job).collect();
        for span in &lookups.spans {
            let job = &mut jobs[span.table];
            job.spans.push(span);
            job.bags += span.bags.len();
            job.lookups += lookups.positions(span.bags.clone()).len();
        }
        jobs.retain(|job| job.lookups > 0);
        jobs.sort_by_key(|job| std::cmp::Reverse(job.cost()));
        let threads = threads_for(call, lookups.count());
        let half_a_share = jobs.iter().map(Job::cost).sum::<usize>() / (2 * threads.count());
        let is_large = |job: &Job| job.cost() > half_a_share && job.lookups >= 2 * LOOKUPS_PER_THREAD;
        let (large, small): (Vec<_>, Vec<_>) = jobs.into_iter().partition(is_large);
        let (together, alone, workers) = (Needs::of(&large), Needs::of(&small), threads.count().min(small.len()));
        let items = Buffer::new(call, together.items.max(workers * alone.items))?;
        let gradients = Buffer::new(call, together.floats.max(workers * alone.floats))?;
        Ok(Self { lookups, max_gradient: max_gradient as f32, threads, large, small, items, gradients })
    }

    /// How many distinct rows of each table were looked up.
    pub fn count_rows(&self) -> Result<Vec<usize>> {
        let lookups = self.lookups;
        let counts: Vec<_> = lookups.tables.iter().map(|_| AtomicUsize::new(0)).collect();
        self.for_each_job(&|job, team, workspace| {
            counts[job.table].store(distinct_rows(sort(lookups, job, team, &workspace)?), Relaxed);
            Ok(())
        })?;
        Ok(counts.into_iter().map(AtomicUsize::into_inner).collect())
    }

    /// Sums the gradients of each row that was looked up, and passes the sum to its table's sink.
    pub fn reduce<'s>(&self, sink_of: &(dyn Fn(usize) -> Sink<'s> + Sync)) -> Result {
        let (lookups, max_gradient) = (self.lookups, self.max_gradient);
        self.for_each_job(&|job, team, workspace| {
            let items = sort(lookups, job, team, &workspace)?;
            let gradients = gather_gradients(lookups, job, team, &workspace, max_gradient)?;
            let (tasks, mut sink) = (if team.size() == 1 { 1 } else { 4 * team.size() }, sink_of(job.table));
            let row_start =
                |at: usize| items.get(at).map_or(at, |it| items.partition_point(|other| other.row < it.row));
            let mut parts = Vec::new();
            for part in (0..tasks).map(|task| share(items.len(), tasks, task)) {
                let items = &items[row_start(part.start)..row_start(part.end)];
                parts.push((items, sink));
                if let Sink::Store { first_row, first_element, .. } = &mut sink {
                    let rows = distinct_rows(items);
                    (*first_row, *first_element) = (*first_row + rows, *first_element + rows * job.width);
                }
            }
            team.run(tasks, &|task| {
                let (items, sink) = parts[task];
                // SAFETY: the items' rows are checked, and no two tasks share one.
                unsafe { update::reduce(job.table, lookups.tables[job.table], items, gradients, sink) }
            })
        })
    }

    fn for_each_job(&self, run: &(dyn Fn(&Job, Team, Workspace) -> Result + Sync)) -> Result {
        let (items, gradients) = (self.items.values, self.gradients.values);
        for job in &self.large {
            let team = Team(Some(self.threads.at_most(job.lookups / LOOKUPS_PER_THREAD)));
            run(job, team, Workspace { items, gradients })?;
        }
        let (small, needs) = (&self.small, Needs::of(&self.small));
        let (next, failure) = (AtomicUsize::new(0), OnceLock::new());
        self.threads.parallel_for(self.threads.count().min(small.len()), &|worker| {
            let part = |size: usize| worker * size..(worker + 1) * size;
            let workspace =
                Workspace { items: items.part(part(needs.items)), gradients: gradients.part(part(needs.floats)) };
            while let Some(job) = small.get(next.fetch_add(1, Relaxed)) {
                if let Err(error) = run(job, Team(None), workspace) {
                    failure.get_or_init(|| error);
                }
            }
        })?;
        failure.into_inner().map_or(Ok(()), Err)
    }
}

fn distinct_rows(items: &[Item]) -> usize {
    items.chunk_by(|one, next| one.row == next.row).count()
}

/// Some bags of one span, and how many of the job's bags and look-ups come before them.
struct Part<'a> {
    span: &'a Span,
    bags: Range<usize>,
    bags_before: usize,
    lookups_before: usize,
}

fn for_each_part(lookups: &Lookups, job: &Job, team: Team, visit: &(dyn Fn(Part) + Sync)) -> Result {
    let tasks = team.size();
    team.run(tasks, &|task| {
        let (mut bags_before, mut lookups_before) = (0, 0);
        for &span in &job.spans {
            let (first, part) = (span.bags.start, share(span.bags.len(), tasks, task));
            visit(Part {
                span,
                bags: first + part.start..first + part.end,
                bags_before: bags_before + part.start,
                lookups_before: lookups_before + lookups.positions(first..first + part.start).len(),
            });
            bags_before += span.bags.len();
            lookups_before += lookups.positions(span.bags.clone()).len();
        }
    })
}

/// The job's look-ups in order of row and then of position, without the skipped ones.
fn sort<'w>(lookups: &Lookups, job: &Job, team: Team, workspace: &'w Workspace) -> Result<&'w [Item]> {
    let (items, spare) = (workspace.items.part(0..job.lookups), workspace.items.part(job.lookups..2 * job.lookups));
    let past_the_rows = lookups.tables[job.table].rows;
    for_each_part(lookups, job, team, &|part| {
        let (rows, factors, items, past_the_rows) = (lookups.rows(), lookups.factors(), items, past_the_rows);
        let mut place = part.lookups_before;
        for (bag, index) in (part.bags_before as u32..).zip(part.bags) {
            let positions = lookups.positions(index..index + 1);
            for (position, row) in positions.clone().zip(&rows[positions]) {
                // SAFETY: each of the job's look-ups has a place of its own.
                unsafe { items.set(place, Item { row: past_the_rows.min(*row), bag, factor: factors.at(position) }) };
                place += 1;
            }
        }
    })?;
    // SAFETY: the items were all written just now, and the workspace is this job's.
    let sorted = unsafe { sort::by_row(team, items, spare, past_the_rows) }?;
    Ok(&sorted[..sorted.partition_point(|item| item.row < past_the_rows)])
}

/// The gradients of the job's bags as dense f32 rows. In the caller's tensor they often lie a power of two apart,
/// where they would evict each other from the cache.
fn gather_gradients<'w>(
    lookups: &Lookups,
    job: &Job,
    team: Team,
    workspace: &'w Workspace,
    max_gradient: f32,
) -> Result<&'w [f32]> {
    let gradients = workspace.gradients.part(0..job.bags * job.width);
    for_each_part(lookups, job, team, &|part| {
        for (slot, bag) in (part.bags_before..).zip(part.bags) {
            let to = gradients.part(slot * job.width..(slot + 1) * job.width).as_ptr();
            let scale = lookups.scale(lookups.positions(bag..bag + 1));
            part.span.row_of(bag + PREFETCH_DISTANCE).prefetch(job.width);
            // SAFETY: a bag's gradient is as wide as its table, and each has a slot of its own.
            unsafe { part.span.row_of(bag).load(to, job.width, max_gradient, scale) };
        }
    })?;
    // SAFETY: they were all written just now, and the workspace is this job's.
    Ok(unsafe { gradients.get() })
}
