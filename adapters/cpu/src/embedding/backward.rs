//! Shares the tables of a backward call among threads, and takes each from its look-ups to its sink.

use super::buffer::{Buffer, FLOATS_PER_LINE};
use super::gradients::Gradients;
use super::grouping;
use super::job::{Job, Workspace};
use super::lookups::Lookups;
use super::sort::{self, Item};
use super::team::{LOOKUPS_PER_THREAD, Team, share};
use super::terms::Terms;
use super::update::{self, Sink};
use opdock_sdk::{Call, Result, try_collect};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// Several tasks for each thread even out rows that have many look-ups.
const TASKS_PER_THREAD: usize = 4;

fn cost(job: &Job) -> usize {
    (job.len + job.bags) * (job.table.width + FLOATS_PER_LINE)
}

/// The most that any of some jobs needs. `rows` is for one thread.
#[derive(Clone, Copy)]
struct Needs {
    items: usize,
    gradients: usize,
    rows: usize,
}

impl Needs {
    fn of(jobs: &[Job]) -> Self {
        let most = |need: fn(&Job) -> usize| jobs.iter().map(need).max().unwrap_or(0).next_multiple_of(FLOATS_PER_LINE);
        let rows = most(|job| update::floats_needed(job.table));
        Self { items: most(grouping::items_needed), gradients: most(grouping::gradients_needed), rows }
    }
}

/// Holds all the memory that grows with the input, so that a lack of it is found before any weight changes.
pub struct Backward<'a> {
    lookups: &'a Lookups<'a>,
    max_gradient: f32,
    call: &'a Call,
    jobs: Vec<Job<'a>>,
    /// This many jobs come first, and all threads do each together. One thread does any other alone, in its own cache.
    large: usize,
    items: Buffer<'a, Item>,
    gradients: Buffer<'a, f32>,
    counts: Buffer<'a, u32>,
    rows: Buffer<'a, f32>,
}

impl<'a> Backward<'a> {
    pub fn new(call: &'a Call, lookups: &'a Lookups<'a>, max_gradient: f64) -> Result<Self> {
        let mut jobs = Job::all(lookups)?;
        let team = Team::of(call, lookups.count());
        let half_a_share = jobs.iter().map(cost).sum::<usize>() / (2 * team.size());
        let is_large = |job: &Job| cost(job) > half_a_share && job.len >= 2 * LOOKUPS_PER_THREAD;
        // Among equals, the table that the forward pass read last is the likeliest to be in the cache.
        jobs.sort_unstable_by_key(|job| std::cmp::Reverse((is_large(job), cost(job), job.index)));
        let large = jobs.partition_point(is_large);
        let (together, alone) = (Needs::of(&jobs[..large]), Needs::of(&jobs[large..]));
        let workers = team.size().min(jobs.len() - large);
        Ok(Self {
            items: Buffer::new(call, together.items.max(workers * alone.items))?,
            gradients: Buffer::new(call, together.gradients.max(workers * alone.gradients))?,
            counts: Buffer::new(call, team.size() * sort::COUNTS_PER_THREAD)?,
            rows: Buffer::new(call, (team.size() * together.rows).max(workers * alone.rows))?,
            lookups,
            max_gradient: max_gradient as f32,
            call,
            jobs,
            large,
        })
    }

    /// How many distinct rows of each table were looked up.
    pub fn count_rows(&self) -> Result<Vec<usize>> {
        let counts = try_collect(self.lookups.tables.iter().map(|_| AtomicUsize::new(0)))?;
        self.for_each_job(&|job, team, workspace| {
            counts[job.index].store(distinct_rows(grouping::sorted(job, team, &workspace)?), Relaxed);
            Ok(())
        })?;
        try_collect(counts.into_iter().map(AtomicUsize::into_inner))
    }

    /// Sums the gradients of each row that was looked up, and passes the sum to its table's sink.
    pub fn reduce<'s>(&self, sink_of: &(dyn Fn(usize) -> Sink<'s> + Sync)) -> Result {
        let max_gradient = self.max_gradient;
        self.for_each_job(&|job, team, workspace| {
            let (sink, width) = (sink_of(job.index), job.table.width);
            let reduce = |worker, terms, repeats, sink| {
                let rows = workspace.rows.nth(worker, update::floats_needed(job.table));
                // SAFETY: the items' rows are checked, no two calls share one, and their gradients are in place.
                unsafe { update::reduce(job, terms, repeats, rows, sink) }
            };
            if team.size() == 1 && matches!(sink, Sink::Update(_)) {
                let groups = grouping::grouped(job, &workspace)?;
                let gradients = Gradients::of(job, team, &workspace, max_gradient)?;
                let sums = workspace.gradients.part(job.bags * width..(job.bags + groups.hot_rows.len()) * width);
                // SAFETY: the gradients are in place, and the workspace is this job's.
                unsafe { Terms::new(groups.hot, gradients, width).sum_by_row(sums) };
                reduce(0, Terms::new(groups.hot_rows, Gradients::in_scratch(sums, width), width), false, sink);
                reduce(0, Terms::new(groups.repeated, gradients, width), true, sink);
                reduce(0, Terms::new(groups.single, gradients, width), false, sink);
                return Ok(());
            }
            let items = grouping::sorted(job, team, &workspace)?;
            let gradients = Gradients::of(job, team, &workspace, max_gradient)?;
            let tasks = TASKS_PER_THREAD * team.size();
            // No row is split between tasks.
            let row_start =
                |at: usize| items.get(at).map_or(at, |it| items.partition_point(|other| other.row < it.row));
            let items_of = |task| {
                let part = share(items.len(), tasks, task);
                &items[row_start(part.start)..row_start(part.end)]
            };
            let mut rows_before = vec![0; tasks];
            if matches!(sink, Sink::Store { .. }) {
                for task in 1..tasks {
                    rows_before[task] = rows_before[task - 1] + distinct_rows(items_of(task - 1));
                }
            }
            team.run(tasks, &|worker, task| {
                let terms = Terms::new(items_of(task), gradients, width);
                reduce(worker, terms, true, sink.after(rows_before[task], width));
            })
        })
    }

    fn for_each_job(&self, run: &(dyn Fn(&Job, Team, Workspace) -> Result + Sync)) -> Result {
        let (items, gradients) = (self.items.values, self.gradients.values);
        let (counts, rows) = (self.counts.values, self.rows.values);
        let (large, small) = self.jobs.split_at(self.large);
        for job in large {
            run(job, Team::of(self.call, job.len), Workspace { items, gradients, counts, rows })?;
        }
        let (needs, failure) = (Needs::of(small), OnceLock::new());
        Team::of(self.call, self.lookups.count()).run(small.len(), &|worker, job| {
            let workspace = Workspace {
                items: items.nth(worker, needs.items),
                gradients: gradients.nth(worker, needs.gradients),
                counts: counts.nth(worker, sort::COUNTS_PER_THREAD),
                rows: rows.nth(worker, needs.rows),
            };
            if let Err(error) = run(&small[job], Team::ALONE, workspace) {
                failure.get_or_init(|| error);
            }
        })?;
        failure.into_inner().map_or(Ok(()), Err)
    }
}

fn distinct_rows(items: &[Item]) -> usize {
    items.chunk_by(|one, next| one.row == next.row).count()
}
