//! `scan`, from the first element of each line to the last. Floats are combined in f64.

use super::lines::{Line, share_lines};
use crate::primitives::element::{Stored, Wide, with_stored};
use opdock_sdk::compose::{Array, Combine};
use opdock_sdk::ops::opdock_scan_args;
use opdock_sdk::{Call, Result};

pub fn run(call: &Call, args: &opdock_scan_args) -> Result {
    if args.input.is_empty() {
        return Ok(());
    }
    let scan_line: fn(&opdock_scan_args, usize) = with_stored!(Array::of(args.input).element(), T => {
        if args.input.dtype().is_float() {
            scan_line::<T, f64, T>
        } else if args.input.dtype() == args.output.dtype() {
            scan_line::<T, <T as Stored>::Wide, T>
        } else {
            scan_line::<T, i64, i64>
        }
    });
    share_lines(call, args.input, args.dimension as usize, &|lines| {
        lines.for_each(|line| scan_line(args, line));
        Ok(())
    })
}

fn scan_line<In: Stored, Total: Wide, Out: Stored>(args: &opdock_scan_args, line: usize) {
    let dim = args.dimension as usize;
    let input = Line::<In>::of(args.input, dim, line);
    let output = Line::<Out>::of(args.output, dim, line);
    let positions = args.positions.map(|positions| Line::<i64>::of(positions, dim, line));
    let combine = Combine::new(args.reduction);
    let (mut total, mut source) = (Total::from_i32(0), 0);
    for position in 0..input.len {
        // SAFETY: this is an element of the input.
        let value: Total = unsafe { input.at(position).read() }.widen().cast();
        (total, source) = match combine {
            _ if position == 0 => (value, 0),
            Some(Combine::Sum) => (total.plus(value), 0),
            Some(Combine::Product) => (total.times(value), 0),
            Some(Combine::Min) if value <= total || value.is_nan() => (value, position),
            Some(Combine::Max) if value >= total || value.is_nan() => (value, position),
            Some(Combine::Min | Combine::Max) => (total, source),
            None => (Total::from_f64(log_add_exp(total.cast(), value.cast())), 0),
        };
        // SAFETY: these are elements of the outputs, in a line that no other thread has.
        unsafe {
            output.at(position).write(Out::narrow(total.cast()));
            if let Some(positions) = &positions {
                positions.at(position).write(source as i64);
            }
        }
    }
}

fn log_add_exp(a: f64, b: f64) -> f64 {
    // Equal infinities have no difference.
    let distance = if a == b { 0.0 } else { (a - b).abs() };
    a.max(b) + (-distance).exp().ln_1p()
}
