//! `sort`, of integers that hold a value's place in the order above its position, so that no two are equal.

use super::lines::{Line, share_lines};
use crate::primitives::element::{Stored, Wide, with_stored};
use opdock_sdk::compose::Array;
use opdock_sdk::ops::opdock_sort_args;
use opdock_sdk::{Call, Result, try_filled};

pub fn run(call: &Call, args: &opdock_sort_args) -> Result {
    if args.output_shape().contains(&0) {
        return Ok(());
    }
    let dim = args.dimension as usize;
    let sort_line: fn(&opdock_sort_args, usize, &mut [i128]) =
        with_stored!(Array::of(args.input).element(), T => sort_line::<T>);
    share_lines(call, args.input, dim, &|lines| {
        let mut keys = try_filled(0, args.input.shape()[dim] as usize)?;
        lines.for_each(|line| sort_line(args, line, &mut keys));
        Ok(())
    })
}

fn sort_line<T: Stored>(args: &opdock_sort_args, line: usize, keys: &mut [i128]) {
    let dim = args.dimension as usize;
    let input = Line::<T>::of(args.input, dim, line);
    let is_float = args.input.dtype().is_float();
    let flip = if args.is_descending() { !0 } else { 0 };
    for (position, key) in keys.iter_mut().enumerate() {
        // SAFETY: this is an element of the input.
        let value = unsafe { input.at(position).read() }.widen();
        let rank = if is_float { rank_of_float(value.cast()) } else { value.cast() };
        *key = i128::from(rank ^ flip) << 64 | position as i128;
    }
    let kept = args.output_shape()[dim] as usize;
    if kept < keys.len() {
        keys.select_nth_unstable(kept);
    }
    keys[..kept].sort_unstable();

    let values = args.values.map(|values| Line::<T>::of(values, dim, line));
    let positions = args.positions.map(|positions| Line::<i64>::of(positions, dim, line));
    for (place, &key) in keys[..kept].iter().enumerate() {
        let position = key as u64 as usize;
        // SAFETY: these are elements of the tensors, in a line that no other thread has.
        unsafe {
            if let Some(values) = &values {
                values.at(place).write(input.at(position).read());
            }
            if let Some(positions) = &positions {
                positions.at(place).write(position as i64);
            }
        }
    }
}

/// An integer that is ordered as the value is. The two zeros are equal, and NaN comes last.
fn rank_of_float(value: f64) -> i64 {
    if value.is_nan() {
        return i64::MAX;
    }
    let magnitude = value.abs().to_bits() as i64;
    if value < 0.0 { -magnitude } else { magnitude }
}
