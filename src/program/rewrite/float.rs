//! What the rewrites share: the two formats' bits, polynomials, and numbers of twice the precision.

use opdock_sdk::program::{Expr, Number, Operand};
use std::ops::{Add, Mul};

/// `single` if `x` is f32, and otherwise `double`.
pub fn by_format<T>(x: Expr, single: T, double: T) -> T {
    if x.number() == Number::F32 { single } else { double }
}

/// How many bits of `x` follow the point.
pub fn fraction_bits(x: Expr) -> i32 {
    by_format(x, 23, 52)
}

pub fn bits(x: Expr) -> Expr {
    x.bitcast(by_format(x, Number::I32, Number::I64))
}

/// Unlike `x < 0`, this holds for -0.
pub fn has_sign(x: Expr) -> Expr {
    bits(x).less(0)
}

pub fn clear_sign(x: Expr) -> Expr {
    (bits(x) & by_format(x, i32::MAX.into(), i64::MAX)).bitcast(x.number())
}

pub fn copy_sign<'a>(magnitude: Expr<'a>, sign: Expr<'a>) -> Expr<'a> {
    let sign_bit = bits(sign) & by_format(sign, i32::MIN.into(), i64::MIN);
    (bits(magnitude.abs()) | sign_bit).bitcast(sign.number())
}

/// `coefficients[0] + coefficients[1] * x + ...`
pub fn horner<'a>(x: Expr<'a>, coefficients: &[f64]) -> Expr<'a> {
    let (&highest, rest) = coefficients.split_last().expect("a polynomial has a term");
    rest.iter().rev().fold(x.like(highest), |sum, &coefficient| sum * x + coefficient)
}

/// A function's coefficients for each format.
pub struct Polynomial {
    pub f32: &'static [f64],
    pub f64: &'static [f64],
}

impl Polynomial {
    pub fn at<'a>(&self, x: Expr<'a>) -> Expr<'a> {
        horner(x, by_format(x, self.f32, self.f64))
    }
}

/// The number `high + low`. It rests on the rule that programs round each addition and multiplication by itself.
#[derive(Clone, Copy)]
pub struct Wide<'a> {
    pub high: Expr<'a>,
    pub low: Expr<'a>,
}

impl<'a> Wide<'a> {
    /// `a + b` exactly, by Knuth's method.
    pub fn sum(a: Expr<'a>, b: impl Operand<'a>) -> Self {
        let b = a.like(b);
        let high = a + b;
        let part_of_b = high - a;
        Self { high, low: (a - (high - part_of_b)) + (b - part_of_b) }
    }

    /// `a * b` exactly, by Dekker's method, unless an operand is close to overflow.
    pub fn product(a: Expr<'a>, b: Expr<'a>) -> Self {
        let high = a * b;
        let (a, b) = (Self::halves(a), Self::halves(b));
        Self { high, low: (a.high * b.high - high) + a.high * b.low + a.low * b.high + a.low * b.low }
    }

    /// Each part has at most half of the bits, so that the product of two parts is exact.
    fn halves(x: Expr<'a>) -> Self {
        let scaled = x * by_format(x, (1 << 12) + 1, (1 << 27) + 1);
        let high = scaled - (scaled - x);
        Self { high, low: x - high }
    }

    pub fn plus_small(self, small: Expr<'a>) -> Self {
        Self { high: self.high, low: self.low + small }
    }
}

impl Add for Wide<'_> {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self::sum(self.high, other.high).plus_small(self.low + other.low)
    }
}

impl Mul for Wide<'_> {
    type Output = Self;

    fn mul(self, other: Self) -> Self {
        Self::product(self.high, other.high).plus_small(self.high * other.low + self.low * other.high)
    }
}
