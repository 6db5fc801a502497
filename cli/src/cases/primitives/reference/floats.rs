//! Instructions on intervals of floats.

use super::known::Known;
use opdock_sdk::program::{Number, Opcode};

// SAFETY: these are the signatures in C's `math.h`, and the functions take any value.
unsafe extern "C" {
    safe fn erf(x: f64) -> f64;
    safe fn erfc(x: f64) -> f64;
    safe fn lgamma(x: f64) -> f64;
}

/// The result before it is rounded to its type. `number` is the type of the operands. A unary opcode ignores `b`.
pub fn apply(opcode: Opcode, number: Number, a: Known, b: Known) -> Known {
    let (a_corners, b_corners) = (a.corners(), b.corners());
    let at_corners = a_corners.iter().flat_map(|&a| b_corners.iter().map(move |&b| at_point(opcode, number, a, b)));
    let hull = Known::hull(at_corners);
    if a_corners.len() == 1 && b_corners.len() == 1 {
        return hull;
    }
    let ends = |corners: &[f64]| (corners[0], corners[corners.len() - 1]);
    let ((low, high), (b_low, b_high)) = (ends(&a_corners), ends(&b_corners));
    let has_extremes_at_corners = match opcode {
        // Their slope is at most 1.
        Opcode::Sin | Opcode::Cos => return hull.widened_by(high - low),
        Opcode::Tan => high - low < 1.0 && low.tan() <= high.tan(),
        // Its minimum is near 1.46.
        Opcode::Lgamma => low > 1.5 || low > 0.0 && high < 1.4,
        Opcode::Pow => low.is_sign_positive() || b_corners.len() == 1,
        Opcode::Equal => high < b_low || b_high < low || low == high && b_low == b_high,
        Opcode::Remainder => false,
        _ => true,
    };
    if has_extremes_at_corners { hull } else { Known::Nothing }
}

fn at_point(opcode: Opcode, number: Number, a: f64, b: f64) -> Known {
    let function = |value| inexact(number, value, 16.0);
    match opcode {
        // f64 has more than twice the digits of f32, so rounding these a second time changes nothing.
        Opcode::Add => Known::real(a + b),
        Opcode::Subtract => Known::real(a - b),
        Opcode::Multiply => Known::real(a * b),
        Opcode::Remainder => Known::real(a % b),
        Opcode::Less => Known::Integer((a < b).into()),
        Opcode::LessEqual => Known::Integer((a <= b).into()),
        Opcode::Equal => Known::Integer((a == b).into()),
        Opcode::Negate => Known::real(-a),
        Opcode::Abs => Known::real(a.abs()),
        Opcode::Minimum | Opcode::Maximum if a.is_nan() || b.is_nan() => Known::Nan,
        Opcode::Minimum | Opcode::Maximum if a == b => Known::hull([a, b].map(Known::real)),
        Opcode::Minimum => Known::real(a.min(b)),
        Opcode::Maximum => Known::real(a.max(b)),
        Opcode::Floor => Known::real(a.floor()),
        Opcode::Ceil => Known::real(a.ceil()),
        Opcode::Trunc => Known::real(a.trunc()),
        Opcode::Rint => Known::real(a.round_ties_even()),
        Opcode::Divide => inexact(number, a / b, 4.0),
        Opcode::Sqrt => inexact(number, a.sqrt(), 4.0),
        Opcode::Exp => function(a.exp()),
        Opcode::Expm1 => function(a.exp_m1()),
        Opcode::Log => function(a.ln()),
        Opcode::Log1p => function(a.ln_1p()),
        Opcode::Pow => function(a.powf(b)),
        Opcode::Sin => function(a.sin()),
        Opcode::Cos => function(a.cos()),
        Opcode::Tan => function(a.tan()),
        Opcode::Tanh => function(a.tanh()),
        Opcode::Atan2 => function(a.atan2(b)),
        Opcode::Erf => function(erf(a)),
        Opcode::Erfc => function(erfc(a)),
        Opcode::Lgamma => {
            // Near its zeros, and for negative numbers, it is the difference of larger terms.
            let terms = 1.0 + lgamma(a).abs() + if a < 0.0 { lgamma(1.0 - a).abs() } else { 0.0 };
            Known::real(lgamma(a)).widened_by(16.0 * epsilon(number) * terms)
        }
        _ => unreachable!("{} takes no floats", opcode.name()),
    }
}

pub fn epsilon(number: Number) -> f64 {
    if number == Number::F64 { f64::EPSILON } else { f32::EPSILON.into() }
}

/// Within `units` epsilons of `value`, and with its sign. Zeros and infinities are exact.
fn inexact(number: Number, value: f64, units: f64) -> Known {
    if value == 0.0 || !value.is_finite() {
        return Known::real(value);
    }
    let least_normal = if number == Number::F64 { f64::MIN_POSITIVE } else { f32::MIN_POSITIVE.into() };
    let error = units * epsilon(number) * value.abs().max(least_normal);
    let magnitudes = [(value.abs() - error).max(0.0), value.abs() + error];
    Known::hull(magnitudes.map(|magnitude| Known::real(magnitude.copysign(value))))
}

#[test]
fn the_result_for_an_interval_covers_the_result_for_each_point_in_it() {
    use Opcode::*;
    let mut random = fastrand::Rng::with_seed(1);
    let mut interval_and_point = || {
        let low = f64::from(random.i32(-12..12)) / 4.0;
        let width = [0.0, 0.01, 0.5, 3.0][random.usize(..4)];
        (Known::Between(low, low + width), Known::real(low + width * f64::from(random.u32(..=8)) / 8.0))
    };
    let binary = [Add, Subtract, Multiply, Divide, Remainder, Less, LessEqual, Equal, Minimum, Maximum, Pow, Atan2];
    let unary = [Abs, Floor, Rint, Sqrt, Exp, Log, Log1p, Sin, Cos, Tan, Tanh, Erfc, Lgamma];
    for opcode in binary.into_iter().chain(unary) {
        let mut informative = 0;
        for _ in 0..1000 {
            let ((a, a_point), (b, b_point)) = (interval_and_point(), interval_and_point());
            let whole = apply(opcode, Number::F32, a, b);
            let part = apply(opcode, Number::F32, a_point, b_point);
            assert_eq!(Known::hull([whole, part]), whole, "{opcode:?} of {a} and {b}, at {a_point} and {b_point}");
            informative += usize::from(whole != Known::Nothing);
        }
        assert!(informative > 30, "{opcode:?}");
    }
}
