//! A value for each channel whose dtype may differ from the statistics'.

use opdock_sdk::compose::{Array, Pass};
use opdock_sdk::program::{Expr, Number};
use opdock_sdk::{Call, DType, Result};

/// A weight, a bias, a gradient of either or a running buffer, which is computed with in the statistics' type.
///
/// One of f64 beside statistics of f32 is moved as i64 and converted with integer instructions, so that a device needs
/// f64 only for data of f64.
pub struct Parameter<'a> {
    stored: Array<'a>,
    number: Number,
}

impl<'a> Parameter<'a> {
    pub fn new(array: Array<'a>, number: Number) -> Self {
        let is_too_wide = array.dtype() == DType::F64 && number != Number::F64;
        Self { stored: if is_too_wide { array.reinterpret(DType::I64) } else { array }, number }
    }

    fn is_moved_as_bits(&self) -> bool {
        self.stored.dtype() == DType::I64
    }

    fn decode<'p>(&self, stored: Expr<'p>) -> Expr<'p> {
        if self.is_moved_as_bits() { f32_from_f64_bits(stored) } else { stored.cast(self.number) }
    }

    fn encode<'p>(&self, value: Expr<'p>) -> Expr<'p> {
        if self.is_moved_as_bits() { f64_bits_from_f32(value) } else { value.cast(self.stored.number()) }
    }

    pub fn load<'p>(&self, pass: &'p Pass<'a>) -> Expr<'p> {
        self.decode(pass.load(&self.stored))
    }

    pub fn store(&self, pass: &Pass<'a>, value: Expr) {
        pass.store(&self.stored, self.encode(value));
    }

    /// Stores `change` of its value where `condition` holds, and elsewhere keeps all its digits.
    pub fn update_if<'p>(&self, pass: &'p Pass<'a>, condition: Expr<'p>, change: impl Fn(Expr<'p>) -> Expr<'p>) {
        let old = pass.load(&self.stored);
        pass.store(&self.stored, condition.select(self.encode(change(self.decode(old))), old));
    }

    /// An array of floats with its values, for a pass that should not convert them for each element.
    pub fn floats(self, call: &'a Call) -> Result<Array<'a>> {
        if !self.is_moved_as_bits() {
            return Ok(self.stored);
        }
        let converted = Array::scratch(call, self.number.dtype(), self.stored.shape())?;
        let pass = Pass::new(call);
        pass.store(&converted, self.load(&pass));
        pass.map()?;
        Ok(converted)
    }
}

const F64_FRACTION_BITS: i64 = 52;
const F32_FRACTION_BITS: i64 = 23;
const F64_BIAS: i64 = 1023;
const F32_BIAS: i64 = 127;
/// The exponents of infinity and NaN, which also mask an exponent.
const F64_SPECIAL: i64 = 0x7ff;
const F32_SPECIAL: i64 = 0xff;

fn f32_from_f64_bits(bits: Expr) -> Expr {
    let unit = 1_i64 << F64_FRACTION_BITS;
    let fraction = bits & (unit - 1);
    let exponent = bits >> F64_FRACTION_BITS & F64_SPECIAL;
    let significand = (fraction | unit).cast(Number::F32) * (unit as f64).recip();
    // Two normal powers of two reach far enough to underflow and to overflow.
    let power = (exponent - F64_BIAS).maximum(-250_i64).minimum(250_i64).cast(Number::I32);
    let [half, rest] = [power >> 1_i64, power - (power >> 1_i64)];
    let [half, rest] = [half, rest].map(|power| ((power + F32_BIAS) << F32_FRACTION_BITS).bitcast(Number::F32));
    let magnitude = significand * half * rest;
    let is_nan = exponent.equal(F64_SPECIAL) & !fraction.equal(0_i64);
    is_nan.select(magnitude.like(f64::NAN), bits.less(0_i64).select(-magnitude, magnitude))
}

fn f64_bits_from_f32(value: Expr) -> Expr {
    const SUBNORMAL_SHIFT: i64 = 32;
    let is_subnormal = value.abs().less(f64::from(f32::MIN_POSITIVE));
    let normal = is_subnormal.select(value * (1_i64 << SUBNORMAL_SHIFT), value);
    let bits = normal.bitcast(Number::I32).cast(Number::I64);
    let magnitude = bits & i64::from(i32::MAX);
    let is_special = (magnitude >> F32_FRACTION_BITS).equal(F32_SPECIAL);
    let rebias = is_subnormal.select(bits.like(F64_BIAS - F32_BIAS - SUBNORMAL_SHIFT), F64_BIAS - F32_BIAS);
    let rebias = is_special.select(bits.like(F64_SPECIAL - F32_SPECIAL), rebias);
    let wide = (magnitude << (F64_FRACTION_BITS - F32_FRACTION_BITS)) + (rebias << F64_FRACTION_BITS);
    magnitude.equal(0_i64).select(magnitude, wide) | bits & i64::MIN
}
