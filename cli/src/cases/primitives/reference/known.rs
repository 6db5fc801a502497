//! What is known about one value of a program, and its changes of type.

use crate::harness::{Allowed, Expected};
use half::{bf16, f16};
use opdock_sdk::program::Element;
use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Known {
    /// An integer, or a bool as 0 or 1.
    Integer(i64),
    /// A float from the first to the second, where -0 lies below 0.
    Between(f64, f64),
    Nan,
    /// Any value is right, as after a comparison of intervals that overlap.
    Nothing,
}

impl Known {
    pub fn real(value: f64) -> Self {
        if value.is_nan() { Self::Nan } else { Self::Between(value, value) }
    }

    pub fn load(element: Element, bits: u64) -> Self {
        let value = match element {
            Element::F16 => Self::real(f16::from_bits(bits as u16).to_f64()),
            Element::BF16 => Self::real(bf16::from_bits(bits as u16).to_f64()),
            Element::F32 => Self::real(f32::from_bits(bits as u32).into()),
            Element::F64 => Self::real(f64::from_bits(bits)),
            Element::Bool => Self::Integer((bits as u8).into()),
            Element::U8 | Element::I8 | Element::I16 | Element::I32 | Element::I64 => Self::Integer(bits as i64),
        };
        value.cast(element)
    }

    /// The least that covers all of `values`.
    pub fn hull(values: impl IntoIterator<Item = Self>) -> Self {
        let cover = |first, second| match (first, second) {
            (Self::Between(low, high), Self::Between(other_low, other_high)) => Self::Between(
                std::cmp::min_by(low, other_low, f64::total_cmp),
                std::cmp::max_by(high, other_high, f64::total_cmp),
            ),
            _ if first == second => first,
            _ => Self::Nothing,
        };
        values.into_iter().reduce(cover).unwrap_or(Self::Nothing)
    }

    /// The ends of a float's interval, and the zeros inside it. Most functions are monotonic between these.
    pub fn corners(self) -> Vec<f64> {
        match self {
            Self::Between(low, high) if low.to_bits() == high.to_bits() => vec![low],
            Self::Between(low, high) if low.is_sign_negative() && high.is_sign_positive() => vec![low, -0.0, 0.0, high],
            Self::Between(low, high) => vec![low, high],
            Self::Nan => vec![f64::NAN],
            Self::Integer(_) | Self::Nothing => Vec::new(),
        }
    }

    /// Moves each end of a finite interval outwards by `error`.
    pub fn widened_by(self, error: f64) -> Self {
        match self {
            Self::Between(low, high) if low.is_finite() && high.is_finite() => Self::Between(low - error, high + error),
            Self::Between(low, high) if low != high => Self::Nothing,
            _ => self,
        }
    }

    /// `OPDOCK_OPCODE_CAST`. It also rounds an exact result to the type of its instruction.
    pub fn cast(self, to: Element) -> Self {
        match self {
            Self::Integer(value) => cast_integer(value, to),
            Self::Between(..) | Self::Nan => Self::hull(self.corners().into_iter().map(|value| cast_real(value, to))),
            Self::Nothing => self,
        }
    }

    /// What a store of it may leave in memory.
    pub fn stored(self, element: Element) -> Allowed {
        match self.cast(element) {
            Self::Integer(value) => Allowed::Bits(value as u64),
            Self::Between(low, high) => Allowed::Between(low, high),
            Self::Nan => Expected::exactly(f64::NAN).into(),
            Self::Nothing => Allowed::Anything,
        }
    }
}

fn cast_integer(value: i64, to: Element) -> Known {
    Known::Integer(match to {
        Element::Bool => (value != 0).into(),
        Element::U8 => (value as u8).into(),
        Element::I8 => (value as i8).into(),
        Element::I16 => (value as i16).into(),
        Element::I32 => (value as i32).into(),
        Element::I64 => value,
        Element::F64 => return Known::real(value as f64),
        // By way of f64 it would be rounded twice.
        Element::F32 | Element::F16 | Element::BF16 => return cast_real((value as f32).into(), to),
    })
}

fn cast_real(value: f64, to: Element) -> Known {
    let from_f32 = |narrow: fn(f32) -> f64| {
        let rounded = Known::real(narrow(value as f32));
        let may_be_flushed = value.abs() < f32::MIN_POSITIVE.into();
        if may_be_flushed { Known::hull([rounded, Known::real(0.0_f64.copysign(value))]) } else { rounded }
    };
    match to {
        Element::Bool => Known::Integer((value != 0.0).into()),
        // Rust's casts truncate and saturate, and give 0 for NaN.
        Element::U8 | Element::I8 | Element::I16 | Element::I32 => cast_integer((value as i32).into(), to),
        Element::I64 => Known::Integer(value as i64),
        Element::F16 => from_f32(|value| f16::from_f32(value).to_f64()),
        Element::BF16 => from_f32(|value| bf16::from_f32(value).to_f64()),
        Element::F32 => from_f32(f64::from),
        Element::F64 => Known::real(value),
    }
}

impl fmt::Display for Known {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let short = |value: f64| {
            if f64::from(value as f32) == value { format!("{:?}", value as f32) } else { format!("{value:?}") }
        };
        match *self {
            Self::Integer(value) => write!(formatter, "{value}"),
            Self::Between(low, high) if low.to_bits() == high.to_bits() => formatter.write_str(&short(low)),
            Self::Between(low, high) => write!(formatter, "{} to {}", short(low), short(high)),
            Self::Nan => formatter.write_str("NaN"),
            Self::Nothing => formatter.write_str("anything"),
        }
    }
}

#[test]
fn casts_saturate_in_the_widened_type_and_then_wrap() {
    let cast = |value: f64, to| Known::real(value).cast(to);
    assert_eq!(cast(1e30, Element::I32), Known::Integer(i32::MAX.into()));
    assert_eq!(cast(1e30, Element::I8), Known::Integer(-1));
    assert_eq!(cast(-1.9, Element::U8), Known::Integer(255));
    assert_eq!([Element::I64, Element::Bool].map(|to| cast(f64::NAN, to)), [0, 1].map(Known::Integer));
    assert_eq!(Known::Between(0.9, 1.1).cast(Element::I32), Known::Nothing);
    assert_eq!(Known::Between(-1.0, 1.0).cast(Element::Bool), Known::Nothing);
    assert_eq!(cast(1e-40, Element::F32), Known::Between(0.0, 1e-40_f32.into()));
}
