//! The average pool and its gradient.

use super::ranges::Ranges;
use super::reader::{Reader, SPATIAL};
use super::validate;
use crate::ops::layers::scratch::{is_wide, wide};
use crate::ops::layers::unfold;
use opdock_sdk::compose::{Array, Buffer, Combine, Dims, Pass, fill};
use opdock_sdk::ops::*;
use opdock_sdk::program::{Expr, Number};
use opdock_sdk::{Call, Result};

/// What a window's sum is divided by.
struct Divisor {
    ranges: Vec<Ranges>,
    counts_padding: bool,
    given: i64,
}

impl Divisor {
    fn new(ranges: &[Ranges], flags: i64, given: i64) -> Self {
        Self { ranges: ranges.into(), counts_padding: flags & OPDOCK_POOL_COUNT_PADDING != 0, given }
    }

    /// The positions on each side of the input that count.
    fn margin(&self, ranges: &Ranges) -> i64 {
        if self.counts_padding { ranges.padding() } else { 0 }
    }

    /// `None` if it differs between windows.
    fn uniform(&self) -> Option<f64> {
        if self.given != 0 {
            return Some(self.given as f64);
        }
        let is_whole = |ranges: &Ranges| ranges.is_regular() && ranges.is_within(self.margin(ranges));
        self.ranges.iter().map(|ranges| is_whole(ranges).then_some(ranges.taps() as f64)).product()
    }

    /// `window(dim)` is the window's coordinate. One that does not exist gets a divisor all the same.
    fn of<'p>(&self, pass: &'p Pass, number: Number, window: impl Fn(usize) -> Expr<'p>) -> Expr<'p> {
        if let Some(divisor) = self.uniform() {
            return pass.real(number, divisor);
        }
        let is_regular = self.ranges.iter().all(Ranges::is_regular);
        let lengths = self.ranges.iter().enumerate().map(|(dim, ranges)| {
            let [start, end] = ranges.bounds(pass, window(dim), is_regular);
            let margin = self.margin(ranges);
            let [least, most] = [-margin, ranges.size + margin].map(|limit| pass.integer(Number::I64, limit));
            (end.minimum(most) - start.maximum(least)).maximum(1)
        });
        lengths.reduce(|product, length| product * length).expect("there is a dimension").cast(number)
    }
}

pub fn forward(call: &Call, args: &opdock_average_pool_args) -> Result {
    if args.output.is_empty() {
        return Ok(());
    }
    let ranges = Ranges::of_pool(&validate::average(args)?, args.input.shape(), args.output.shape());
    let divisor = Divisor::new(&ranges, args.flags, args.divisor);
    let mut reader = Reader::new(call, Array::of(args.input), ranges, Combine::Sum);
    let output = Array::of_output(args.output);
    let mut buffer = Buffer::new(call, wide(&output));
    for tile in reader.tiles(&output, if is_wide(&output) { 0 } else { wide(&output).size() as i64 })? {
        let output = tile.of(&output);
        let sums = if is_wide(&output) {
            output.clone()
        } else {
            buffer.take_in_order(&tile.shape, &output.memory_order())?
        };
        let windows = reader.read(&tile)?;
        let pass = Pass::new(call);
        pass.store(&windows.per_window(&sums), pass.load(&windows.values));
        pass.reduce(Combine::Sum, &windows.tap_dims())?;

        let pass = Pass::new(call);
        let window = |dim| {
            let steps = Dims::from_iter((0..output.ndim()).map(|other| i64::from(other == SPATIAL + dim)));
            pass.counter(tile.start[SPATIAL + dim], &steps)
        };
        pass.store(&output, pass.load(&sums) / divisor.of(&pass, output.number(), window));
        pass.map()?;
    }
    Ok(())
}

/// Each position of the input sums the shares of the windows that span it.
pub fn backward(call: &Call, args: &opdock_average_pool_backward_args) -> Result {
    let (grad_output, grad_input) = (Array::of(args.grad_output), Array::of_output(args.grad_input));
    if grad_output.is_empty() {
        return fill(call, &grad_input, 0.0);
    }
    let ranges = Ranges::of_pool(&validate::average_backward(args)?, grad_input.shape(), grad_output.shape());
    let divisor = Divisor::new(&ranges, args.flags, args.divisor);
    if let (Some(divisor), Some(windows)) = (divisor.uniform(), disjoint_windows(&grad_input, &ranges)) {
        if windows.len() < grad_input.len() {
            fill(call, &grad_input, 0.0)?;
        }
        let pass = Pass::new(call);
        let gradient = pass.load(&grad_output.unsqueeze_many(SPATIAL, ranges.len()));
        pass.store(&windows, gradient / pass.real(gradient.number(), divisor));
        return pass.map();
    }
    let mut reader = Reader::new(call, grad_output, ranges.iter().map(Ranges::reversed).collect(), Combine::Sum);
    for tile in reader.tiles(&grad_input, 0)? {
        let windows = reader.read(&tile)?;
        let pass = Pass::new(call);
        let divisor = divisor.of(&pass, grad_input.number(), |dim| windows.weighted_coordinates(&pass, &[(dim, 1)]));
        pass.store(&windows.per_window(&tile.of(&grad_input)), pass.load(&windows.values) / divisor);
        pass.reduce(Combine::Sum, &windows.tap_dims())?;
    }
    Ok(())
}

/// The windows as a view in which no element appears twice, if there is one.
fn disjoint_windows<'a>(array: &Array<'a>, ranges: &[Ranges]) -> Option<Array<'a>> {
    let axis = |ranges: &Ranges| if ranges.is_disjoint() { ranges.as_axis(0, ranges.count) } else { None };
    unfold::view(array, &ranges.iter().map(axis).collect::<Option<Vec<_>>>()?)
}
