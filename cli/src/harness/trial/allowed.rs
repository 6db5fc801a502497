//! What one element of an output may hold after a call.

use super::expected::Expected;
use crate::client::DType;

#[derive(Clone, Copy, Debug)]
pub enum Allowed {
    /// 0 and -0 count as the same.
    Near(Expected),
    /// Exactly the low bits of this. It serves for integers that f64 cannot hold.
    Bits(u64),
    /// A byte with these bits, of which the undecided ones may have either value.
    Flags {
        bits: u8,
        undecided: u8,
    },
    /// From one float to another, where -0 lies below 0.
    Between(f64, f64),
    Anything,
}

impl From<Expected> for Allowed {
    fn from(expected: Expected) -> Self {
        Self::Near(expected)
    }
}

impl Allowed {
    pub fn admits(self, dtype: DType, element: &[u8]) -> bool {
        match self {
            Self::Near(expected) => expected.admits(dtype, decode(dtype, element)),
            Self::Bits(bits) => *element == bits.to_le_bytes()[..dtype.size()],
            Self::Flags { bits, undecided } => (element[0] ^ bits) & !undecided == 0,
            Self::Between(low, high) => {
                let result = decode(dtype, element);
                low.total_cmp(&result).is_le() && result.total_cmp(&high).is_le()
            }
            Self::Anything => true,
        }
    }

    /// What follows "should be" in a message.
    pub fn describe(self, dtype: DType) -> String {
        let range = |low, high| format!("from {} to {}", show_value(dtype, low), show_value(dtype, high));
        match self {
            Self::Near(expected) => match expected.range(dtype) {
                (low, high) if low < high => format!("{}, {}", show_value(dtype, expected.value), range(low, high)),
                _ => show_value(dtype, expected.value),
            },
            Self::Bits(bits) => show(dtype, &bits.to_le_bytes()),
            Self::Flags { bits, .. } => format!("{bits}, which is {bits:#010b}"),
            Self::Between(low, high) if low.to_bits() == high.to_bits() => show_value(dtype, low),
            Self::Between(low, high) => range(low, high),
            Self::Anything => "anything but what it started as".into(),
        }
    }
}

pub fn decode(dtype: DType, element: &[u8]) -> f64 {
    dtype.decode(element).unwrap_or(f64::NAN)
}

/// An element, with every digit of an integer.
pub fn show(dtype: DType, element: &[u8]) -> String {
    match (dtype, element.first_chunk()) {
        (DType::I64, Some(&bytes)) => i64::from_le_bytes(bytes).to_string(),
        _ => show_value(dtype, decode(dtype, element)),
    }
}

/// With no more digits than the dtype needs.
fn show_value(dtype: DType, value: f64) -> String {
    if dtype == DType::F64 {
        format!("{value:?}")
    } else if dtype.is_float() {
        format!("{:?}", value as f32)
    } else {
        value.to_string()
    }
}

#[test]
fn the_sign_of_zero_and_the_last_bit_of_an_i64_count() {
    let admits = |allowed: Allowed, value: f32| allowed.admits(DType::F32, &value.to_le_bytes());
    assert!(admits(Allowed::Between(-0.0, -0.0), -0.0) && !admits(Allowed::Between(-0.0, -0.0), 0.0));
    assert!(!admits(Allowed::Between(f64::NEG_INFINITY, f64::INFINITY), f32::NAN));
    let odd = (1_i64 << 53) + 1;
    assert!(Allowed::Bits(odd as u64).admits(DType::I64, &odd.to_le_bytes()));
    assert!(!Allowed::Bits(odd as u64).admits(DType::I64, &(odd - 1).to_le_bytes()));
    assert_eq!(Allowed::Bits(odd as u64).describe(DType::I64), "9007199254740993");
}
