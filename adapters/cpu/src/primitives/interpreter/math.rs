//! The common functions of f32, within 3 ulp. Each reduces its argument to a short range, and there uses Taylor's
//! series. Only `erf` has fitted coefficients.

use super::lanes::Function;
use crate::simd::Simd;
use std::f32::consts::{FRAC_1_SQRT_2, LOG2_E};

/// The first part has few enough bits for its product with an exponent to be exact.
const LN_2: [f32; 2] = [355.0 / 512.0, (std::f64::consts::LN_2 - 355.0 / 512.0) as f32];

/// Adding this rounds a number to an integer, which is then in the low bits.
const ROUNDER: f32 = (3 << 22) as f32;

#[inline(always)]
fn mul_add<S: Simd>(a: f32, b: f32, c: f32) -> f32 {
    if S::FUSES { a.mul_add(b, c) } else { a * b + c }
}

/// With the lowest power's coefficient first.
macro_rules! polynomial {
    ($x:ident; $last:expr) => { $last };
    ($x:ident; $first:expr, $($rest:expr),+) => { mul_add::<S>(polynomial!($x; $($rest),+), $x, $first) };
}

/// `2^exponent` for a normal number's exponent, and anything for another.
#[inline(always)]
fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits((exponent.wrapping_add(127) << 23) as u32)
}

/// `n` and `p` for which `exp(x) = 2^n * (1 + p)`.
#[inline(always)]
fn split_exp<S: Simd>(x: f32) -> (i32, f32) {
    let shifted = mul_add::<S>(x, LOG2_E, ROUNDER);
    let n = shifted - ROUNDER;
    let r = mul_add::<S>(n, -LN_2[1], mul_add::<S>(n, -LN_2[0], x));
    let rest = polynomial!(r; 0.5, 1.0 / 6.0, 1.0 / 24.0, 1.0 / 120.0, 1.0 / 720.0, 1.0 / 5040.0);
    (shifted.to_bits().wrapping_sub(ROUNDER.to_bits()) as i32, mul_add::<S>(r * r, rest, r))
}

pub struct Exp;

impl Function for Exp {
    #[inline(always)]
    fn approximate<S: Simd>(x: f32) -> f32 {
        // A masked score is hugely negative. Its 0 must not come from an underflow, which is slow on some processors.
        let vanishes = x < -104.0;
        let (n, p) = split_exp::<S>(if vanishes { 0.0 } else { x.clamp(-104.0, 89.0) });
        // In two steps, since the result may be subnormal or infinite.
        let result = (1.0 + p) * power_of_two(n >> 1) * power_of_two(n - (n >> 1));
        if vanishes { 0.0 } else { result }
    }
}

pub struct Expm1;

impl Function for Expm1 {
    const LIMIT: f32 = 80.0;

    #[inline(always)]
    fn approximate<S: Simd>(x: f32) -> f32 {
        let (n, p) = split_exp::<S>(x);
        mul_add::<S>(power_of_two(n), p, power_of_two(n) - 1.0).copysign(x)
    }

    fn beyond_limit(x: f32) -> f32 {
        x.exp_m1()
    }
}

pub struct Tanh;

impl Function for Tanh {
    #[inline(always)]
    fn approximate<S: Simd>(x: f32) -> f32 {
        let grown = Expm1::approximate::<S>(2.0 * x.abs().clamp(0.0, 10.0));
        (grown / (grown + 2.0)).copysign(x)
    }
}

pub struct Log;

impl Function for Log {
    #[inline(always)]
    fn approximate<S: Simd>(x: f32) -> f32 {
        let (normal, bias) = if x < f32::MIN_POSITIVE { (x * power_of_two(23), -23) } else { (x, 0) };
        // x = 2^n * (1 + f), where 1 + f is within a factor of sqrt(2) of 1.
        let n = normal.to_bits().wrapping_sub(FRAC_1_SQRT_2.to_bits()) as i32 >> 23;
        let f = f32::from_bits(normal.to_bits().wrapping_sub((n << 23) as u32)) - 1.0;
        // log(1 + f) = 2 atanh(s), and 2s = f - sf.
        let s = f / (2.0 + f);
        let z = s * s;
        let rest = z * polynomial!(z; 2.0 / 3.0, 2.0 / 5.0, 2.0 / 7.0, 2.0 / 9.0);
        let n = (n + bias) as f32;
        let result = mul_add::<S>(n, LN_2[0], f + mul_add::<S>(s, rest - f, n * LN_2[1]));
        let special = if x == 0.0 { f32::NEG_INFINITY } else { f32::NAN };
        let result = if x > 0.0 { result } else { special };
        if x == f32::INFINITY { x } else { result }
    }
}

pub struct Log1p;

impl Function for Log1p {
    #[inline(always)]
    fn approximate<S: Simd>(x: f32) -> f32 {
        let sum = 1.0 + x;
        // What rounding took from the sum, times the logarithm's slope. It is NaN where the result is infinite.
        let correction = (x - (sum - 1.0)) / sum;
        let result = Log::approximate::<S>(sum) + if correction.is_nan() { 0.0 } else { correction };
        result.copysign(x)
    }
}

/// The largest magnitude for `sine`.
const SINE_LIMIT: f32 = (1 << 20) as f32;

/// `sin(x + quarter_turns * pi / 2)`.
#[inline(always)]
fn sine<S: Simd>(x: f32, quarter_turns: u32) -> f32 {
    // The first part has 33 bits, so its product with `n` is exact.
    const HALF_PI: [f64; 2] = [6_746_518_852.0 / (1u64 << 32) as f64, 6.077_100_506_506_192e-11];
    const WIDE_ROUNDER: f64 = (3u64 << 51) as f64;
    let shifted = f64::from(x) * std::f64::consts::FRAC_2_PI + WIDE_ROUNDER;
    let n = shifted - WIDE_ROUNDER;
    let r = (f64::from(x) - n * HALF_PI[0] - n * HALF_PI[1]) as f32;
    let z = r * r;
    let sin = mul_add::<S>(r * z, polynomial!(z; -1.0 / 6.0, 1.0 / 120.0, -1.0 / 5040.0, 1.0 / 362_880.0), r);
    let cos = polynomial!(z; 1.0, -0.5, 1.0 / 24.0, -1.0 / 720.0, 1.0 / 40_320.0, -1.0 / 3_628_800.0);
    let quadrant = (shifted.to_bits() as u32).wrapping_add(quarter_turns);
    let unsigned = if quadrant & 1 == 0 { sin } else { cos };
    f32::from_bits(unsigned.to_bits() ^ (quadrant & 2) << 30)
}

pub struct Sin;

impl Function for Sin {
    const LIMIT: f32 = SINE_LIMIT;

    #[inline(always)]
    fn approximate<S: Simd>(x: f32) -> f32 {
        if x == 0.0 { x } else { sine::<S>(x, 0) }
    }

    fn beyond_limit(x: f32) -> f32 {
        x.sin()
    }
}

pub struct Cos;

impl Function for Cos {
    const LIMIT: f32 = SINE_LIMIT;

    #[inline(always)]
    fn approximate<S: Simd>(x: f32) -> f32 {
        sine::<S>(x, 1)
    }

    fn beyond_limit(x: f32) -> f32 {
        x.cos()
    }
}

pub struct Erf;

impl Function for Erf {
    /// The polynomials are minimax fits: of `erf(x) / x - 1` up to 1, and of `log(erfc(1 + t))` up to where erf is 1.
    #[inline(always)]
    fn approximate<S: Simd>(x: f32) -> f32 {
        let z = x * x;
        let excess = polynomial!(z;
            0.12837917, -0.37612626, 0.112836, -0.026854444, 0.005189535, -0.00080208416, 7.88912e-5);
        let t = x.abs().clamp(1.0, 4.0) - 1.0;
        let log_erfc = polynomial!(t;
            -1.8496056, -2.6389668, -0.8431183, -0.04150069, 0.009890898, -0.0018261676, 0.00018557518);
        let (n, p) = split_exp::<S>(log_erfc);
        let far = mul_add::<S>(1.0 + p, -power_of_two(n), 1.0).copysign(x);
        if z < 1.0 { mul_add::<S>(x, excess, x) } else { far }
    }
}

#[cfg(test)]
mod tests {
    use super::super::lanes::Lanes;
    use super::super::steps::erf;
    use super::*;
    use crate::simd::for_each_isa;

    fn check<F: Function>(exact: fn(f64) -> f64) {
        let edges = [0.0, 1.0, 88.72283, 88.72284, 103.9, 80.0, SINE_LIMIT, f32::MAX, f32::INFINITY, f32::NAN];
        let edges = edges.into_iter().flat_map(|x| [x, -x]);
        let mut all = edges.chain((0..=u32::MAX).step_by(65_521).map(f32::from_bits)).peekable();
        while all.peek().is_some() {
            let inputs = Vec::from_iter(all.by_ref().take(1 << 12));
            let expected = Vec::from_iter(inputs.iter().map(|&x| exact(x.into())));
            let mut results = inputs.clone();
            for_each_isa(|isa| {
                // SAFETY: both arrays have this many f32.
                unsafe { Lanes::new(results.as_mut_ptr().cast(), [inputs.as_ptr().cast(); 3], inputs.len()) }
                    .math::<F>();
                for ((x, &result), &expected) in inputs.iter().zip(&results).zip(&expected) {
                    assert!(is_close(result, expected), "{isa}: {x:e} gave {result:e}, not {expected:e}");
                }
            });
        }
    }

    fn is_close(result: f32, expected: f64) -> bool {
        let nearest = expected as f32;
        if nearest.is_nan() {
            return result.is_nan();
        }
        let ulp = f64::from(nearest.abs().next_up() - nearest.abs());
        let is_near = result == nearest || (f64::from(result) - expected).abs() <= 3.0 * ulp;
        is_near && result.is_sign_negative() == nearest.is_sign_negative()
    }

    #[test]
    fn functions_are_within_three_ulp() {
        check::<Exp>(f64::exp);
        check::<Expm1>(f64::exp_m1);
        check::<Tanh>(f64::tanh);
        check::<Log>(f64::ln);
        check::<Log1p>(f64::ln_1p);
        check::<Sin>(f64::sin);
        check::<Cos>(f64::cos);
        check::<Erf>(|x| erf(x));
    }
}
