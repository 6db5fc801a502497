//! `grad_weight = grad_output @ transpose(columns)`, summed over the tiles.

use super::columns::{Columns, Layout, Matrices, arrange_weight};
use super::problem::{BATCH, Problem};
use crate::ops::layers::accumulator::Accumulator;
use crate::ops::layers::scratch::wide;
use opdock_sdk::compose::{Buffer, Combine, Dims, Pass, fill};
use opdock_sdk::{Call, Result};

/// An image with this many pixels is worth a launch of its own, if that saves copying its planes.
const LEAST_PIXELS_PER_LAUNCH: i64 = 512;

pub fn run<'a>(call: &'a Call, problem: &Problem<'a>) -> Result {
    if problem.output.is_empty() || problem.weight.is_empty() {
        return fill(call, &problem.weight, 0.0);
    }
    let busy = &problem.without_idle_taps();
    if busy.weight.len() < problem.weight.len() {
        fill(call, &problem.weight, 0.0)?;
    }
    if busy.is_direct() { sum_windows(call, busy) } else { multiply(call, busy) }
}

fn sum_windows<'a>(call: &'a Call, problem: &Problem<'a>) -> Result {
    let (weight, dtype) = (&problem.weight, wide(&problem.weight));
    let mut columns = Columns::new(call, problem, false);
    let mut total = Accumulator::new(call, weight, weight.shape(), &mut Buffer::new(call, dtype))?;
    let sums = total.sums().clone();
    let partial = weight.scratch_like(call, dtype)?;
    for tile in problem.tiles(call, 0, i64::MAX)? {
        let windows = columns.windows(&tile)?;
        let [windows, result, grad_output] = Problem { weight: partial.clone(), ..tile }.broadcast(&windows);
        let pass = Pass::new(call);
        pass.store(&result, pass.load(&windows) * pass.load(&grad_output));
        pass.reduce(Combine::Sum, &Dims::from_iter([BATCH].into_iter().chain(1 + weight.ndim()..result.ndim())))?;
        total.add(&sums, &partial)?;
    }
    total.finish()
}

fn multiply<'a>(call: &'a Call, problem: &Problem<'a>) -> Result {
    let mut columns = Columns::new(call, problem, false);
    let gradients = Matrices { layout: Layout::of(&problem.output), taps: 0, per_image: false };
    let (weight, shape) = arrange_weight(problem, columns.matrices.layout);
    let mut total = Accumulator::new(call, &weight, &shape, &mut Buffer::new(call, wide(&weight)))?;
    let sums = total.sums().clone();

    let is_whole_in_place = gradients.view(&problem.output).is_some();
    let has_large_planes = !is_whole_in_place && problem.pixels() >= LEAST_PIXELS_PER_LAUNCH;
    let most_images = if has_large_planes && problem.is_pointwise() { 1 } else { problem.images() };
    let per_pixel = problem.groups() * (problem.depth() + problem.outputs());
    let is_in_place = is_whole_in_place && columns.are_in_place(problem);

    let mut buffer = Buffer::new(call, problem.output.dtype());
    let mut add = |tile: &Problem<'a>| {
        let grad_output = gradients.view_or_copy(call, &tile.output, &mut buffer)?;
        total.add_product(&sums, 1.0, &grad_output, &columns.of(tile)?.transpose(1, 2))
    };
    if is_in_place {
        add(problem)?;
    } else {
        problem.tiles(call, per_pixel, most_images)?.try_for_each(|tile| add(&tile))?;
    }
    total.finish()
}
