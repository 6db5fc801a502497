//! Element types: constants, names, and conversion of single elements.

use crate::abi::*;
use half::{bf16, f16};
use std::fmt;

/// The constants can be used as patterns.
pub type DType = opdock_dtype;

impl opdock_dtype {
    pub const F16: Self = Self::new(OPDOCK_DTYPE_FLOAT, 16);
    pub const BF16: Self = Self::new(OPDOCK_DTYPE_BFLOAT, 16);
    pub const F32: Self = Self::new(OPDOCK_DTYPE_FLOAT, 32);
    pub const F64: Self = Self::new(OPDOCK_DTYPE_FLOAT, 64);
    pub const I8: Self = Self::new(OPDOCK_DTYPE_INT, 8);
    pub const I16: Self = Self::new(OPDOCK_DTYPE_INT, 16);
    pub const I32: Self = Self::new(OPDOCK_DTYPE_INT, 32);
    pub const I64: Self = Self::new(OPDOCK_DTYPE_INT, 64);
    pub const U8: Self = Self::new(OPDOCK_DTYPE_UINT, 8);
    pub const BOOL: Self = Self::new(OPDOCK_DTYPE_BOOL, 8);

    pub const fn new(code: u8, bits: u8) -> Self {
        Self { code, bits, lanes: 1 }
    }

    /// Bytes per element.
    #[inline]
    pub const fn size(self) -> usize {
        self.bits as usize / 8
    }

    /// Whether this is f16, bf16, f32 or f64.
    #[inline]
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::BF16 | Self::F32 | Self::F64)
    }

    /// The type of batch-norm statistics for data of this type.
    #[inline]
    pub const fn statistics(self) -> Self {
        if matches!(self, Self::F64) { Self::F64 } else { Self::F32 }
    }

    /// The value of the element that `bytes` starts with, or `None` for a type with no constant above.
    pub fn decode(self, bytes: &[u8]) -> Option<f64> {
        Some(match self {
            Self::F16 => f16::from_ne_bytes(*bytes.first_chunk()?).to_f64(),
            Self::BF16 => bf16::from_ne_bytes(*bytes.first_chunk()?).to_f64(),
            Self::F32 => f32::from_ne_bytes(*bytes.first_chunk()?).into(),
            Self::F64 => f64::from_ne_bytes(*bytes.first_chunk()?),
            Self::I8 => i8::from_ne_bytes(*bytes.first_chunk()?).into(),
            Self::I16 => i16::from_ne_bytes(*bytes.first_chunk()?).into(),
            Self::I32 => i32::from_ne_bytes(*bytes.first_chunk()?).into(),
            Self::I64 => i64::from_ne_bytes(*bytes.first_chunk()?) as f64,
            Self::U8 | Self::BOOL => (*bytes.first()?).into(),
            _ => return None,
        })
    }

    /// Stores `value` as the element that `bytes` starts with, or gives `None` for a type with no constant above.
    pub fn encode(self, value: f64, bytes: &mut [u8]) -> Option<()> {
        match self {
            Self::F16 => *bytes.first_chunk_mut()? = f16::from_f64(value).to_ne_bytes(),
            Self::BF16 => *bytes.first_chunk_mut()? = bf16::from_f64(value).to_ne_bytes(),
            Self::F32 => *bytes.first_chunk_mut()? = (value as f32).to_ne_bytes(),
            Self::F64 => *bytes.first_chunk_mut()? = value.to_ne_bytes(),
            Self::I8 => *bytes.first_chunk_mut()? = (value as i8).to_ne_bytes(),
            Self::I16 => *bytes.first_chunk_mut()? = (value as i16).to_ne_bytes(),
            Self::I32 => *bytes.first_chunk_mut()? = (value as i32).to_ne_bytes(),
            Self::I64 => *bytes.first_chunk_mut()? = (value as i64).to_ne_bytes(),
            Self::U8 => *bytes.first_mut()? = value as u8,
            Self::BOOL => *bytes.first_mut()? = (value != 0.0).into(),
            _ => return None,
        }
        Some(())
    }
}

impl fmt::Display for opdock_dtype {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { code, bits, lanes } = *self;
        match (code, lanes) {
            (OPDOCK_DTYPE_INT, 1) => write!(formatter, "i{bits}"),
            (OPDOCK_DTYPE_UINT, 1) => write!(formatter, "u{bits}"),
            (OPDOCK_DTYPE_FLOAT, 1) => write!(formatter, "f{bits}"),
            (OPDOCK_DTYPE_BFLOAT, 1) => write!(formatter, "bf{bits}"),
            (OPDOCK_DTYPE_COMPLEX, 1) => write!(formatter, "complex{bits}"),
            (OPDOCK_DTYPE_BOOL, 1) if bits == 8 => formatter.write_str("bool"),
            _ => write!(formatter, "dtype(code {code}, bits {bits}, lanes {lanes})"),
        }
    }
}
