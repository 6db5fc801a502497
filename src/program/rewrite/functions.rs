//! C's inexact functions, except `pow`. A program computes both sides of a `select`, so the other side may be NaN.

use super::coefficients::{ATAN, ERF, ERFC, LGAMMA};
use super::float::{Wide, by_format, copy_sign, fraction_bits, has_sign, horner};
use opdock_sdk::program::Expr;
use std::f64::consts::{FRAC_PI_2, PI};

/// Near 0, `exp(x) - 1` keeps the rounding error of `exp(x)`. So does its logarithm, and Kahan's ratio cancels the two.
pub fn expm1(x: Expr) -> Expr {
    let power = x.exp();
    let near_zero = power.equal(1.0).select(x, (power - 1.0) * (x / power.log()));
    (x * x).less(1.0).select(near_zero, power - 1.0)
}

/// The logarithm of the rounded `1 + x`, scaled by how much of `x` the rounding kept.
pub fn log1p(x: Expr) -> Expr {
    let sum = x + 1.0;
    let kept = sum - 1.0;
    let scaled = kept.equal(x).select(sum.log(), sum.log() * (x / kept));
    kept.equal(0.0).select(x, scaled)
}

pub fn tanh(x: Expr) -> Expr {
    let decay = (x.abs() * -2.0).expm1();
    copy_sign(decay / (decay + 2.0), x)
}

/// Finds the angle to the nearest axis, and then its octant.
pub fn atan2<'a>(y: Expr<'a>, x: Expr<'a>) -> Expr<'a> {
    let (across, up) = (x.abs(), y.abs());
    let is_steep = across.less(up);
    let slope = is_steep.select(across, up) / is_steep.select(up, across);
    // The quotient of two zeros or two infinities is NaN.
    let slope = across.equal(up).select(up.equal(0.0).select(up, 1.0), slope);
    let square = slope * slope;
    let angle = slope + slope * square * ATAN.at(square);
    let angle = is_steep.select(FRAC_PI_2 - angle, angle);
    copy_sign(has_sign(x).select(PI - angle, angle), y)
}

pub fn erf(x: Expr) -> Expr {
    let square = x * x;
    let is_small = square.less(1.0);
    copy_sign(is_small.select(x + x * ERF.at(square), 1.0 - x.abs().erfc()), x)
}

pub fn erfc(x: Expr) -> Expr {
    // Past this, the result is 0 in either format.
    let size = x.abs().minimum(28.0);
    // `exp` would magnify the rounding error of the square hundreds of times.
    let square = Wide::product(size, size);
    let factor = ERFC.at((size - 3.0) / (size + 3.0)) / (size * 2.0 + 1.0);
    let tail = (-square.high).exp() * (factor - factor * square.low);
    x.less(0.0).select(2.0 - tail, tail)
}

/// Below 0 it subtracts two logarithms, so next to a zero of `lgamma` there, only the absolute error is small.
pub fn lgamma(x: Expr) -> Expr {
    let size = x.abs();
    let positive = size.less(8.0).select(lgamma_by_recurrence(size), lgamma_by_stirling(size));
    // Euler's reflection. So close to 0 that it would underflow, the sign makes no difference.
    let reflected = -(size * ((x - x.rint()) * PI).sin().abs() / PI).log() - positive;
    let negative = x.floor().equal(x).select(x.like(f64::INFINITY), reflected);
    x.less(-0.5f64.powi(fraction_bits(x) + 2)).select(negative, positive)
}

/// From 0 to 8. `gamma(x + 1) = x * gamma(x)` moves `x` between 1 and 2.5, where a factor takes out each of the zeros.
fn lgamma_by_recurrence(x: Expr) -> Expr {
    let is_below = x.less(1.0);
    let steps = is_below.select(x.like(-1.0), (x - 1.5).floor().maximum(0.0));
    let moved = (x - (steps + 1.0)) * (x - (steps + 2.0)) * LGAMMA.at(x - (steps + 1.75));
    let product = (1..=6).fold(x.like(1.0), |product, step| steps.less(step).select(product, product * (x - step)));
    let logarithm = is_below.select(x, product).log();
    is_below.select(moved - logarithm, moved + logarithm)
}

/// From 8 on.
fn lgamma_by_stirling(x: Expr) -> Expr {
    const BERNOULLI: [f64; 8] =
        [1. / 6., -1. / 30., 1. / 42., -1. / 30., 5. / 66., -691. / 2730., 7. / 6., -3617. / 510.];
    let term = |(bernoulli, k): (&f64, i32)| bernoulli / f64::from(2 * k * (2 * k - 1));
    let terms = Vec::from_iter(BERNOULLI.iter().zip(1..=by_format(x, 2, 8)).map(term));
    let inverse = 1.0 / x;
    let rest = inverse * horner(inverse * inverse, &terms) + ((2.0 * PI).ln() - 1.0) / 2.0;
    (x - 0.5) * (x.log() - 1.0) + rest
}
