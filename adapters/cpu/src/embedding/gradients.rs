//! The gradients of a table's bags, as rows of f32.
//!
//! In the caller's tensor they often lie a power of two apart, where they would evict each other from the cache. So
//! they are copied, unless each is read only about once.

use super::buffer::Shared;
use super::job::{Job, Part, Workspace};
use super::lookahead;
use super::team::Team;
use crate::simd::{self, Kernel, Simd};
use opdock_sdk::Result;

/// Rows of f32 at even distances.
#[derive(Clone, Copy)]
pub struct Gradients {
    first: *const f32,
    stride: isize,
    /// Whether they come from memory, rather than from a cache.
    pub are_cold: bool,
}

// SAFETY: this only describes memory, which nothing writes while it is read.
unsafe impl Sync for Gradients {}

impl Gradients {
    /// Those of the job's bags, clamped and scaled.
    pub fn of(job: &Job, team: Team, workspace: &Workspace, max_gradient: f32) -> Result<Self> {
        if let [span] = job.spans[..]
            && let Some(first) = span.row_of(span.bags.start).as_floats()
            && job.len <= 2 * job.bags
            && max_gradient == 0.0
            && !job.lookups.is_mean
        {
            return Ok(Self { first, stride: span.stride, are_cold: true });
        }
        job.for_each_part(team, &|part| simd::run(Gather { job, part, to: workspace.gradients, max_gradient }))?;
        Ok(Self::in_scratch(workspace.gradients, job.table.width))
    }

    pub fn in_scratch(rows: Shared<f32>, width: usize) -> Self {
        Self { first: rows.as_ptr(), stride: width as isize, are_cold: false }
    }

    #[inline(always)]
    pub fn row(self, bag: u32) -> *const f32 {
        self.first.wrapping_offset((bag as isize).wrapping_mul(self.stride))
    }
}

struct Gather<'a> {
    job: &'a Job<'a>,
    part: Part<'a>,
    to: Shared<f32>,
    max_gradient: f32,
}

impl Kernel for Gather<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self) {
        let Self { job, part: Part { span, bags, bags_before, .. }, to, max_gradient } = self;
        let (lookups, width) = (job.lookups, job.table.width);
        for burst in lookahead::bursts(bags.clone()) {
            span.prefetch(lookahead::before(burst.clone(), bags.clone()), width);
            for bag in burst {
                let to = to.nth(bags_before + bag - bags.start, width);
                let scale = lookups.scale(lookups.positions(bag..bag + 1));
                // SAFETY: a bag's gradient is as wide as its table, and each has a slot of its own.
                unsafe { span.row_of(bag).load::<S>(to.as_ptr(), width, max_gradient, scale) };
            }
        }
    }
}
