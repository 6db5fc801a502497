//! One formula for the windows of every pool, regular or adaptive, and for the windows of their gradients.

use super::validate::Placement;
use crate::ops::layers::window::{Axis, greatest_common_divisor};
use opdock_sdk::compose::{Pass, parts};
use opdock_sdk::program::{Expr, Number};

/// One spatial dimension. Window `p` runs from `(p * step + low) / denominator` up to, but not including,
/// `(p * step + high) / denominator`, both rounded down. It may reach outside the input.
#[derive(Clone, Copy, Debug)]
pub struct Ranges {
    /// Of the input.
    pub size: i64,
    /// Of the windows.
    pub count: i64,
    step: i64,
    low: i64,
    high: i64,
    denominator: i64,
    /// It is 1 in an adaptive pool.
    dilation: i64,
}

impl Ranges {
    /// The shapes are `[N, C, ...]`, and not empty.
    pub fn of_pool(placement: &Placement, input: &[i64], output: &[i64]) -> Vec<Self> {
        match placement {
            Placement::Regular(axes) => axes.iter().map(Self::regular).collect(),
            Placement::Adaptive => {
                input.iter().zip(output).skip(2).map(|(&size, &count)| Self::adaptive(size, count)).collect()
            }
        }
    }

    fn regular(axis: &Axis) -> Self {
        let Axis { size, count, stride, padding, dilation, .. } = *axis;
        Self { size, count, step: stride, low: -padding, high: axis.span() - padding, denominator: 1, dilation }
    }

    fn adaptive(size: i64, count: i64) -> Self {
        let common = greatest_common_divisor(size, count);
        let (step, denominator) = (size / common, count / common);
        Self { size, count, step, low: 0, high: step + denominator - 1, denominator, dilation: 1 }
    }

    /// For each position of the input, the windows that span it.
    pub fn reversed(&self) -> Self {
        let past = self.denominator + self.step - 1;
        Self {
            size: self.count,
            count: self.size,
            step: self.denominator,
            low: past - self.high,
            high: past - self.low,
            denominator: self.step,
            dilation: 1,
        }
    }

    pub fn start(&self, window: i64) -> i64 {
        (window * self.step + self.low).div_euclid(self.denominator)
    }

    pub fn end(&self, window: i64) -> i64 {
        (window * self.step + self.high).div_euclid(self.denominator)
    }

    /// The most positions that this many windows in a row span.
    pub fn reach(&self, count: i64) -> i64 {
        parts((count - 1) * self.step + self.high - self.low, self.denominator)
    }

    /// The taps of the longest window.
    pub fn taps(&self) -> i64 {
        parts(self.reach(1), self.dilation)
    }

    /// Whether all windows have one length and stride.
    pub fn is_regular(&self) -> bool {
        self.denominator == 1
    }

    /// Whether every window has elements, and keeps within `margin` positions of the input.
    pub fn is_within(&self, margin: i64) -> bool {
        self.high - self.low >= self.denominator
            && self.start(0) >= -margin
            && self.end(self.count - 1) <= self.size + margin
    }

    /// Whether no position is in two windows.
    pub fn is_disjoint(&self) -> bool {
        self.high - self.low <= self.step
    }

    /// The padding on each side of a regular pool.
    pub fn padding(&self) -> i64 {
        -self.low
    }

    /// `count` windows from `first`, if strides can describe them.
    pub fn as_axis(&self, first: i64, count: i64) -> Option<Axis> {
        if !self.is_regular() && count > 1 {
            return None;
        }
        let (start, end) = (self.start(first), self.end(first));
        // A window with no elements is as good as one that has only padding.
        let (padding, taps) = if start == end { (1, 1) } else { (-start, parts(end - start, self.dilation)) };
        Some(Axis { size: self.size, count, taps, stride: self.step, padding, dilation: self.dilation })
    }

    /// A window's start and end, in a program. Unless `is_regular`, the start is no less than 0.
    pub fn bounds<'p>(&self, pass: &'p Pass, window: Expr<'p>, is_regular: bool) -> [Expr<'p>; 2] {
        let integer = |value| pass.integer(Number::I64, value);
        let scaled = window * integer(self.step);
        let bounds = [self.low, self.high].map(|offset| scaled + integer(offset));
        if is_regular {
            return bounds;
        }
        let denominator = integer(self.denominator);
        bounds.map(|bound| bound.maximum(0) / denominator)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reversed_ranges_name_exactly_the_windows_that_span_a_position() {
        for (size, other) in (1..14).flat_map(|size| (1..14).map(move |other| (size, other))) {
            let regular = |stride| Axis { size, count: 5, taps: other, stride, padding: other / 2, dilation: 1 };
            for ranges in [1, 2, 5]
                .map(|stride| Ranges::regular(&regular(stride)))
                .into_iter()
                .chain([Ranges::adaptive(size, other)])
            {
                let reversed = ranges.reversed();
                for (position, window) in (0..size).flat_map(|it| (0..ranges.count).map(move |window| (it, window))) {
                    let spans = (ranges.start(window)..ranges.end(window)).contains(&position);
                    assert_eq!(
                        (reversed.start(position)..reversed.end(position)).contains(&window),
                        spans,
                        "{ranges:?}"
                    );
                    assert!(ranges.end(window) - ranges.start(window) <= ranges.taps());
                    assert!(reversed.end(position) - reversed.start(position) <= reversed.taps());
                }
            }
        }
    }
}
