//! `pow`. In `exp(y * log(x))` the logarithm's rounding error would grow a hundredfold, so it is computed wide.

use super::float::{Wide, bits, by_format, fraction_bits, has_sign, horner};
use opdock_sdk::program::Expr;
use std::f64::consts::FRAC_1_SQRT_2;

/// `ln(2)` in two parts. The first has 15 bits, so that its product with an exponent is exact.
const LN_2_HIGH: f64 = 22713.0 / 32768.0;
const LN_2_LOW: f64 = 1.428_606_820_309_417_3e-6;

/// Adds C's rules for zeros, infinities and negative numbers.
pub fn pow<'a>(x: Expr<'a>, y: Expr<'a>) -> Expr<'a> {
    let one = x.like(1.0);
    let magnitude = x.abs().equal(one).select(one, positive_power(x.abs(), y));
    let is_whole = y.floor().equal(y);
    let is_odd = is_whole & !((y * 0.5).floor() * 2.0).equal(y);
    let signed = (has_sign(x) & is_odd).select(-magnitude, magnitude);
    let has_no_root = x.less(0.0) & x.greater(f64::NEG_INFINITY) & !is_whole;
    y.equal(0.0).select(one, has_no_root.select(x.like(f64::NAN), signed))
}

fn positive_power<'a>(x: Expr<'a>, y: Expr<'a>) -> Expr<'a> {
    let logarithm = wide_log(x);
    let exponent = Wide::product(y, logarithm.high).plus_small(y * logarithm.low);
    let is_ordinary = x.greater(0.0) & x.less(f64::INFINITY);
    let high = is_ordinary.select(exponent.high, y * x.log());
    // Farther out the result is 0 or infinite, and the low part may be NaN.
    let low = high.abs().less(1000.0).select(exponent.low, 0.0);
    // Next to overflow, `exp(high)` may be infinite when the result is not. The excess joins the low part.
    let most = by_format(x, 88.72283, 709.782_712_893_384);
    let overflows = high.greater(most);
    let power = overflows.select(x.like(most), high).exp();
    power + power * overflows.select(low + (high - most), low)
}

/// For a finite `x` above 0, with about 12 bits more than `x` has.
fn wide_log(x: Expr) -> Wide {
    let (exponent, fraction) = decompose(x);
    // log(fraction) = 2 * (s + s^3 / 3 + s^5 / 5...), with s = (fraction - 1) / (fraction + 1).
    let divisor = Wide::sum(fraction, 1.0);
    let quotient = (fraction - 1.0) / divisor.high;
    let back = Wide::product(quotient, divisor.high).plus_small(quotient * divisor.low);
    let s = Wide { high: quotient, low: (fraction - 1.0 - back.high - back.low) / divisor.high };
    let square = s * s;
    let later_terms = Vec::from_iter((2..=by_format(x, 6, 12)).map(|term| 1.0 / f64::from(2 * term + 1)));
    let third_error = by_format(x, 1.0 / 3.0 - f64::from(1f32 / 3.0), f64::EPSILON / 12.0);
    let series = Wide::sum(square.high * horner(square.high, &later_terms), 1.0 / 3.0).plus_small(x.like(third_error));
    let half = s + s * square * series;
    let total =
        Wide::sum(exponent * LN_2_HIGH, exponent * LN_2_LOW) + Wide { high: half.high * 2.0, low: half.low * 2.0 };
    Wide::sum(total.high, total.low)
}

/// `x = 2^exponent * fraction`, with a fraction from `sqrt(1/2)` to `sqrt(2)`.
fn decompose(x: Expr) -> (Expr, Expr) {
    let width = fraction_bits(x);
    let is_subnormal = x.less(by_format(x, f32::MIN_POSITIVE.into(), f64::MIN_POSITIVE));
    let normal = bits(is_subnormal.select(x * 2f64.powi(width), x));
    let exponent = (normal - bits(x.like(FRAC_1_SQRT_2))) >> i64::from(width);
    let fraction = (normal - (exponent << i64::from(width))).bitcast(x.number());
    (is_subnormal.select(exponent - i64::from(width), exponent).cast(x.number()), fraction)
}
