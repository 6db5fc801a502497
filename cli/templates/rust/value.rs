//! Elements: how they are loaded, stored, cast and combined. Only this file touches device memory.

use opdock_sdk::compose::Combine;
use opdock_sdk::program::{Element, Number};
use opdock_sdk::{Output, Tensor};

/// An element, widened. Bool and every integer are an `Integer`.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Value {
    F32(f32),
    F64(f64),
    Integer(i64),
}

/// Panics outside the tensor. In a dimension of size 1, every position counts as 0.
fn address(tensor: &Tensor, position: &[i64]) -> *mut u8 {
    assert_eq!(position.len(), tensor.shape().len());
    let mut offset = 0;
    for ((&at, &size), &stride) in position.iter().zip(tensor.shape()).zip(tensor.strides()) {
        assert!(size == 1 || (0..size).contains(&at));
        offset += if size == 1 { 0 } else { at * stride };
    }
    tensor.address::<u8>().wrapping_offset(offset as isize * tensor.element_size() as isize)
}

pub fn load(tensor: &Tensor, position: &[i64]) -> Value {
    let mut bytes = [0; 8];
    // SAFETY: this is an element of the tensor, and the chip shares the host's memory.
    unsafe { address(tensor, position).copy_to(bytes.as_mut_ptr(), tensor.element_size().min(8)) };
    Value::decode(Element::of(tensor), bytes)
}

pub fn store(output: &Output, position: &[i64], value: Value) {
    let bytes = value.encode(Element::of(output));
    // SAFETY: as in `load`, and an output may be written.
    unsafe { address(output, position).copy_from(bytes.as_ptr(), output.element_size()) };
}

impl Value {
    pub fn decode(element: Element, bytes: [u8; 8]) -> Self {
        let bits = i64::from_le_bytes(bytes);
        match element {
            Element::F16 | Element::BF16 => Self::F32(element.dtype().decode(&bytes).expect("a float") as f32),
            Element::F32 => Self::F32(f32::from_bits(bits as u32)),
            Element::F64 => Self::F64(f64::from_bits(bits as u64)),
            Element::Bool => Self::Integer((bits as u8 != 0).into()),
            Element::U8 => Self::Integer((bits as u8).into()),
            Element::I8 => Self::Integer((bits as i8).into()),
            Element::I16 => Self::Integer((bits as i16).into()),
            Element::I32 => Self::Integer((bits as i32).into()),
            Element::I64 => Self::Integer(bits),
        }
    }

    /// The element's bytes come first. Floats round, and integers wrap.
    pub fn encode(self, element: Element) -> [u8; 8] {
        let mut bytes = [0; 8];
        match self {
            Self::F32(real) if element == Element::F32 => bytes = u64::from(real.to_bits()).to_le_bytes(),
            Self::F32(real) => element.dtype().encode(real.into(), &mut bytes).expect("a float"),
            Self::F64(real) => bytes = real.to_le_bytes(),
            Self::Integer(integer) if element == Element::Bool => bytes[0] = (integer != 0).into(),
            Self::Integer(integer) => bytes = integer.to_le_bytes(),
        }
        bytes
    }

    pub fn real(self) -> f64 {
        match self {
            Self::F32(real) => real.into(),
            Self::F64(real) => real,
            Self::Integer(integer) => integer as f64,
        }
    }

    pub fn integer(self) -> i64 {
        if let Self::Integer(integer) = self { integer } else { self.real() as i64 }
    }

    /// Rust's `as` saturates, and makes NaN 0, as a cast must.
    pub fn cast(self, to: Element) -> Self {
        let wide = match (self, to.widened()) {
            (_, Number::Bool) => Self::Integer((self.real() != 0.0).into()),
            (_, Number::F64) => Self::F64(self.real()),
            (Self::Integer(integer), Number::F32) => Self::F32(integer as f32),
            (_, Number::F32) => Self::F32(self.real() as f32),
            (Self::F32(_) | Self::F64(_), Number::I32) => Self::Integer((self.real() as i32).into()),
            (_, Number::I32 | Number::I64) => Self::Integer(self.integer()),
        };
        Self::decode(to, wide.encode(to))
    }

    /// Applies the function for its type. For arithmetic, rounding an f64 result to f32 gives the exact f32 result.
    pub fn with(self, other: Self, reals: fn(f64, f64) -> f64, integers: impl Fn(i64, i64) -> i64) -> Self {
        match self {
            Self::F32(real) => Self::F32(reals(real.into(), other.real()) as f32),
            Self::F64(real) => Self::F64(reals(real, other.real())),
            Self::Integer(integer) => Self::Integer(integers(integer, other.integer())),
        }
    }

    /// Whether a minimum or maximum changes from `earlier` to this value. The first NaN stays.
    pub fn beats(self, earlier: Self, how: Combine) -> bool {
        let is_further = if how == Combine::Min { self < earlier } else { self > earlier };
        is_further || (self.real().is_nan() && !earlier.real().is_nan())
    }

    pub fn combine(self, next: Self, how: Combine) -> Self {
        match how {
            Combine::Sum => self.with(next, |a, b| a + b, i64::wrapping_add),
            Combine::Product => self.with(next, |a, b| a * b, i64::wrapping_mul),
            Combine::Min | Combine::Max if next.beats(self, how) => next,
            Combine::Min | Combine::Max => self,
        }
    }
}
