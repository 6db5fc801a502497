//! The values that the primitives are given.

use crate::client::DType;
use crate::harness::{RawArray, bits_of};
use fastrand::Rng;
use opdock_sdk::program::{Element, Number};
use std::f64::consts::{FRAC_PI_2, PI};

pub const ELEMENTS: [Element; 10] = {
    use Element::*;
    [F32, F16, BF16, F64, I64, I32, I16, I8, U8, Bool]
};

pub const NUMBERS: [Number; 5] = [Number::F32, Number::F64, Number::I32, Number::I64, Number::Bool];

/// One of each size, and every float that most devices have.
pub const LAYOUT_DTYPES: [DType; 5] = [DType::F32, DType::F16, DType::BF16, DType::I64, DType::U8];

pub fn element_of(dtype: DType) -> Element {
    Element::new(dtype).expect("the primitives' cases use only element types")
}

/// Floats from -2 to 2, or integers from the whole range of their type.
pub fn ordinary(random: &mut Rng, dtype: DType, shape: &[i64]) -> RawArray {
    RawArray::from_fn(dtype, shape, |_| match dtype {
        DType::Bool => random.u64(..2),
        _ if dtype.is_float() => bits_of(dtype, 4.0 * random.f64() - 2.0),
        _ => random.u64(..),
    })
}

/// Elements that are each one of `values`.
pub fn drawn_from(random: &mut Rng, dtype: DType, shape: &[i64], values: &[f64]) -> RawArray {
    RawArray::from_fn(dtype, shape, |_| bits_of(dtype, values[random.usize(..values.len())]))
}

/// An element of any magnitude. Half of all floats are below 8, where functions change their formulas.
pub fn any_magnitude(random: &mut Rng, number: Number) -> u64 {
    let exponent = match number {
        Number::Bool => return random.u64(..2),
        Number::I32 => return (random.i32(..) >> random.u32(..32)) as u64,
        Number::I64 => return (random.i64(..) >> random.u32(..64)) as u64,
        Number::F32 | Number::F64 if random.bool() => 3,
        Number::F32 | Number::F64 => random.i32(-30..30),
    };
    bits_of(number.dtype(), (2.0 * random.f64() - 1.0) * 2.0_f64.powi(exponent))
}

/// The values of which every pair is tried.
pub fn special(number: Number) -> Vec<u64> {
    match number {
        Number::Bool => vec![0, 1],
        Number::I32 => with_negatives(&[0, 1, 2, 3, 7, 31, 32, 33, 65_536, (1 << 24) + 1, i32::MAX.into(), 1 << 31]),
        Number::I64 => {
            let past_f64 = (1 << 53) + 1;
            with_negatives(&[0, 1, 2, 7, 32, 63, 64, 1 << 31, 1 << 32, past_f64 - 1, past_f64, i64::MAX, i64::MIN])
        }
        Number::F32 | Number::F64 => {
            let is_f32 = number == Number::F32;
            let least = if is_f32 { f32::MIN_POSITIVE.into() } else { f64::MIN_POSITIVE };
            let most = if is_f32 { f32::MAX.into() } else { f64::MAX };
            let magnitudes = [0.0, least, 1e-20, 0.5, 1.0, 2.0, 2.5, 3.0, 1e20, most, f64::INFINITY];
            [signed_floats(number, &magnitudes), vec![bits_of(number.dtype(), f64::NAN)]].concat()
        }
    }
}

/// More values, each at the edge of some function or narrower type.
pub fn edges(number: Number) -> Vec<u64> {
    let power = |exponent: i32| 2.0_f64.powi(exponent);
    match number {
        Number::Bool => Vec::new(),
        // The last is rounded to the wrong f32 by way of f64.
        Number::I32 | Number::I64 => {
            with_negatives(&[127, 128, 255, 256, 257, 2049, 32_767, 32_768, 65_520, (1 << 60) + (1 << 36) + 1])
        }
        Number::F32 | Number::F64 => {
            let ties = [1.5, 3.5, 0.5 - power(-25), 0.5 - power(-54), power(23) + 1.0, power(52) + 1.0];
            let narrow_ties = [1.0 + power(-8), 1.0 + 3.0 * power(-8), 1.0 + power(-11), 1.0 + 3.0 * power(-11)];
            let f16_limits = [65_504.0, 65_519.0, 65_520.0, power(-14), power(-24), power(-25), 3.0 * power(-25)];
            let integer_limits = [127.9, 128.0, 255.9, 256.0, power(31) - 128.0, power(31), power(32), power(63)];
            // `exp` overflows past 88.7 or 709.8, and so do careless formulas for functions that stay finite.
            let overflows = [9.0, 20.0, 26.0, 45.0, 87.0, 88.5, 89.0, 104.0, 200.0, 400.0, 708.0, 709.5, 711.0, 1e30];
            let cancellations = [1e-40, 1e-10, 1e-5, 1e-3, 0.999, 1.001, 1.999, FRAC_PI_2, PI, 100.0 * PI, 1e5, 1e9];
            let groups = [&ties[..], &narrow_ties, &f16_limits, &integer_limits, &overflows, &cancellations];
            signed_floats(number, &groups.concat())
        }
    }
}

/// The special values, the edges, and some of any magnitude.
pub fn varied(random: &mut Rng, number: Number) -> RawArray {
    let mut bits = [special(number), edges(number)].concat();
    bits.extend((0..200).map(|_| any_magnitude(random, number)));
    vector(number.dtype(), bits)
}

pub fn vector(dtype: DType, bits: Vec<u64>) -> RawArray {
    RawArray::new(dtype, &[bits.len() as i64], bits)
}

fn with_negatives(integers: &[i64]) -> Vec<u64> {
    integers.iter().flat_map(|integer| [*integer as u64, integer.wrapping_neg() as u64]).collect()
}

fn signed_floats(number: Number, magnitudes: &[f64]) -> Vec<u64> {
    magnitudes.iter().flat_map(|&magnitude| [magnitude, -magnitude]).map(|it| bits_of(number.dtype(), it)).collect()
}
