//! All that a backward call asks of one table, and the memory for it.

use super::buffer::Shared;
use super::lookups::{Lookups, Span};
use super::rows::Table;
use super::sort::Item;
use super::team::{Team, share};
use opdock_sdk::{Result, try_collect, try_reserve};
use std::ops::Range;

pub struct Job<'a> {
    pub lookups: &'a Lookups<'a>,
    /// The table's place in `weights`.
    pub index: usize,
    pub table: Table,
    pub spans: Vec<&'a Span>,
    pub bags: usize,
    /// How many look-ups it has.
    pub len: usize,
}

/// The memory of one job, each part as long as the module that uses it asks.
#[derive(Clone, Copy)]
pub struct Workspace {
    pub items: Shared<Item>,
    /// Rows as wide as the table: room for the gradient of each bag, and then the sums of hot rows.
    pub gradients: Shared<f32>,
    /// For each of the job's threads.
    pub counts: Shared<u32>,
    /// For each of the job's threads.
    pub rows: Shared<f32>,
}

/// Some bags of one span, and how many of the job's bags and look-ups come before them.
pub struct Part<'a> {
    pub span: &'a Span,
    pub bags: Range<usize>,
    pub bags_before: usize,
    pub lookups_before: usize,
}

impl<'a> Job<'a> {
    /// One for each table that has look-ups.
    pub fn all(lookups: &'a Lookups<'a>) -> Result<Vec<Self>> {
        let mut spans = try_collect(&lookups.spans)?;
        spans.sort_unstable_by_key(|span| (span.table, span.bags.start));
        let mut jobs = Vec::new();
        try_reserve(&mut jobs, lookups.tables.len())?;
        for spans in spans.chunk_by(|one, next| one.table == next.table) {
            let (index, bags) = (spans[0].table, spans.iter().map(|span| span.bags.len()).sum());
            let len = spans.iter().map(|span| lookups.positions(span.bags.clone()).len()).sum();
            if len > 0 {
                let spans = try_collect(spans.iter().copied())?;
                jobs.push(Self { lookups, index, table: lookups.tables[index], spans, bags, len });
            }
        }
        Ok(jobs)
    }

    /// The `index`th of `count` shares of each span.
    pub fn parts(&self, count: usize, index: usize) -> impl Iterator<Item = Part<'a>> {
        let (lookups, mut bags_before, mut lookups_before) = (self.lookups, 0, 0);
        self.spans.iter().map(move |&span| {
            let (first, bags) = (span.bags.start, share(span.bags.len(), count, index));
            let part = Part {
                span,
                bags: first + bags.start..first + bags.end,
                bags_before: bags_before + bags.start,
                lookups_before: lookups_before + lookups.positions(first..first + bags.start).len(),
            };
            bags_before += span.bags.len();
            lookups_before += lookups.positions(span.bags.clone()).len();
            part
        })
    }

    pub fn for_each_part(&self, team: Team, visit: &(dyn Fn(Part) + Sync)) -> Result {
        let tasks = team.size();
        team.run(tasks, &|_, task| self.parts(tasks, task).for_each(visit))
    }
}
