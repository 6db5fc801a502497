//! The input's gradient, as convolutions of the output's.
//!
//! Positions of the input that lie a stride apart are read by the same taps. Each such phase is a convolution with a
//! stride of 1 and those taps reversed, so nothing is multiplied by an inserted zero, and each result is stored once.

use super::problem::{CHANNEL, Problem, SPATIAL};
use super::{fold, forward};
use crate::ops::layers::window::{Axis, combinations, greatest_common_divisor};
use opdock_sdk::compose::{Array, parts};
use opdock_sdk::{Call, Result};

#[derive(Clone, Copy)]
struct Phase {
    first_position: i64,
    last_tap: i64,
    tap_step: i64,
    /// Its windows over the output's gradient.
    axis: Axis,
}

/// The phases that some tap reads.
fn phases(axis: &Axis) -> Vec<Phase> {
    let common = greatest_common_divisor(axis.stride, axis.dilation);
    let (tap_step, dilation) = (axis.stride / common, axis.dilation / common);
    let phase = |first_tap: i64| {
        let taps = parts(axis.taps - first_tap, tap_step);
        let last_tap = first_tap + (taps - 1) * tap_step;
        let offset = last_tap * axis.dilation - axis.padding;
        let first_position = offset.rem_euclid(axis.stride);
        let count = parts((axis.size - first_position).max(0), axis.stride);
        let padding = offset.div_euclid(axis.stride);
        Phase {
            first_position,
            last_tap,
            tap_step,
            axis: Axis { size: axis.count, count, taps, stride: 1, padding, dilation },
        }
    };
    (0..tap_step.min(axis.taps)).map(phase).filter(|phase| phase.axis.count > 0).collect()
}

/// The bias is `[G, channels]`.
pub fn run<'a>(call: &'a Call, problem: &Problem<'a>, bias: Option<&Array<'a>>) -> Result {
    if problem.input.is_empty() || problem.weight.is_empty() {
        return forward::store_bias(call, &problem.input, bias);
    }
    let problem = &problem.without_idle_taps();
    if fold::try_run(call, problem, bias)? {
        return Ok(());
    }
    let phases = Vec::from_iter(problem.axes.iter().map(phases));
    let covered = phases.iter().map(|phases| phases.iter().map(|phase| phase.axis.count).sum::<i64>());
    if !covered.eq(problem.axes.iter().map(|axis| axis.size)) {
        forward::store_bias(call, &problem.input, bias)?;
    }
    for phases in combinations(&phases) {
        let mut weight = problem.weight.transpose(1, CHANNEL);
        let mut output = problem.input.clone();
        for ((dim, phase), axis) in (SPATIAL..).zip(&phases).zip(&problem.axes) {
            weight = weight.stepped(dim, phase.last_tap, phase.axis.taps, -phase.tap_step);
            output = output.stepped(dim, phase.first_position, phase.axis.count, axis.stride);
        }
        let axes = phases.iter().map(|phase| phase.axis).collect();
        forward::run(call, &Problem { input: problem.output.clone(), weight, output, axes }, bias)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::layers::window::tests::{axes, reads};
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::runtime::strategies::seeded(512))]
        #[test]
        fn the_phases_reverse_every_read_once(axis in axes()) {
            let mut found = Vec::new();
            for phase in phases(&axis) {
                found.extend(reads(&phase.axis).iter().map(|[tap, window, at]| {
                    [phase.last_tap - tap * phase.tap_step, *at, phase.first_position + window * axis.stride]
                }));
            }
            found.sort_unstable();
            prop_assert_eq!(found, reads(&axis));
        }
    }
}
