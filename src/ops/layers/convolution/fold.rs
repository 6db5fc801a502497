//! The input's gradient as `transpose(weight) @ grad_output`, whose columns are then added to the windows that they
//! stand for. Unlike the phases, this needs no copy of the weight, and its matrix grows with the channels, not the
//! outputs.

use super::columns::{Layout, Matrices, arrange_weight};
use super::problem::{BATCH, CHANNEL, Problem, SPATIAL};
use crate::ops::layers::accumulator::Accumulator;
use crate::ops::layers::scratch::{self, is_wide, product, wide};
use crate::ops::layers::unfold;
use crate::ops::layers::window::{Axis, TapRectangle, combinations};
use opdock_sdk::compose::{Array, Buffer, Dims, matmul, tiles};
use opdock_sdk::{Call, Result};

/// Each tap takes a launch, unless the windows are disjoint.
const MOST_LAUNCHES: usize = 64;

/// Runs it, unless the phases would do better or an image is too large. The bias is `[G, channels]`.
pub fn try_run<'a>(call: &'a Call, problem: &Problem<'a>, bias: Option<&Array<'a>>) -> Result<bool> {
    let pieces = Vec::from_iter(problem.axes.iter().map(disjoint_pieces));
    let launches = pieces.iter().fold(1, |launches: usize, pieces| launches.saturating_mul(pieces.len()));
    let has_small_matrix = 2 * problem.input.size(CHANNEL) <= problem.outputs();
    let suits = launches == 1 || has_small_matrix || problem.is_mostly_weight();
    let sums_per_image = if is_wide(&problem.input) { 0 } else { problem.input.len() / problem.images() };
    let per_image = product([problem.groups(), problem.depth() + problem.outputs(), problem.pixels()]);
    let most_images = scratch::limit(call, wide(&problem.input))? / per_image.saturating_add(sums_per_image);
    if !suits || problem.is_direct() || problem.is_pointwise() || launches > MOST_LAUNCHES || most_images == 0 {
        return Ok(false);
    }

    let layout = Layout::of_weight(&problem.weight);
    let columns = Matrices { layout, taps: problem.axes.len(), per_image: false };
    let gradients = Matrices { layout: Layout::of(&problem.output), taps: 0, per_image: false };
    let (weight, shape) = arrange_weight(problem, layout);
    let weight = Buffer::new(call, weight.dtype()).reshape(&weight, &shape)?.transpose(1, 2);
    let mut gradient_buffer = Buffer::new(call, weight.dtype());
    let [mut column_buffer, mut sum_buffer] = [(); 2].map(|()| Buffer::new(call, wide(&weight)));
    for tile in tiles(&[problem.images()], &[BATCH], |shape| shape[BATCH] <= most_images) {
        let (grad_input, grad_output) = (tile.of(&problem.input), tile.of(&problem.output));
        let sizes =
            [&grad_input.shape()[..SPATIAL], &problem.weight.shape()[SPATIAL..], &grad_output.shape()[SPATIAL..]];
        let windows = columns.take(&Dims::from_iter(sizes.into_iter().flatten().copied()), &mut column_buffer)?;
        let grad_output = gradients.view_or_copy(call, &grad_output, &mut gradient_buffer)?;
        matmul(call, &columns.view(&windows).expect("it was made for that"), 1.0, &weight, &grad_output, None)?;

        let mut total = Accumulator::new(call, &grad_input, grad_input.shape(), &mut sum_buffer)?;
        let sums = total.sums().clone();
        if let Some(bias) = bias {
            total.add(&sums, &bias.unsqueeze_many(2, problem.axes.len()))?;
        }
        for pieces in combinations(&pieces) {
            let [terms, part] = unfold::pieces_of(&windows, &sums, &pieces);
            total.add(&part, &terms)?;
        }
        total.finish()?;
    }
    Ok(true)
}

/// Pieces within each of which no position is read twice.
fn disjoint_pieces(axis: &Axis) -> Vec<TapRectangle> {
    let split = |piece: TapRectangle| {
        let Axis { taps, count, stride, dilation, padding, .. } = piece.axis;
        let at_once = if count == 1 { taps } else { (stride - 1) / dilation + 1 };
        (0..taps).step_by(at_once as usize).map(move |tap| TapRectangle {
            first_tap: piece.first_tap + tap,
            axis: Axis { taps: at_once.min(taps - tap), padding: padding - tap * dilation, ..piece.axis },
            ..piece
        })
    };
    axis.inside_pieces().into_iter().flat_map(split).collect()
}
