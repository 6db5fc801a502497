//! The types that tensors hold, and the types that arithmetic on them is done in.

use super::{Memory, Simd};
use half::{bf16, f16};
use std::ops::{Add, Mul, Sub};

/// f16, bf16, f32 or f64.
pub trait Element: Copy + Default + Send + Sync + 'static {
    /// f64 for f64, and f32 for the others.
    type Scalar: Real;
    type Vector<S: Simd>: Memory<Self> + Memory<Self::Scalar>;

    fn widen(self) -> Self::Scalar;

    /// Rounds to the nearest even value.
    fn narrow(value: Self::Scalar) -> Self;
}

/// f32 or f64.
pub trait Real:
    Element<Scalar = Self> + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Into<f64>
{
    fn from_f64(value: f64) -> Self;
}

macro_rules! element {
    ($element:ty, $scalar:ty, $vector:ident, $widen:expr, $narrow:expr) => {
        impl Element for $element {
            type Scalar = $scalar;
            type Vector<S: Simd> = S::$vector;

            #[inline(always)]
            fn widen(self) -> $scalar {
                $widen(self)
            }

            #[inline(always)]
            fn narrow(value: $scalar) -> Self {
                $narrow(value)
            }
        }
    };
}

element!(f64, f64, F64, f64::from, f64::from);
element!(f32, f32, F32, f32::from, f32::from);
element!(f16, f32, F32, f16::to_f32, f16::from_f32);
element!(bf16, f32, F32, |value: bf16| f32::from_bits(u32::from(value.to_bits()) << 16), bf16::from_f32);

impl Real for f32 {
    #[inline(always)]
    fn from_f64(value: f64) -> Self {
        value as f32
    }
}

impl Real for f64 {
    #[inline(always)]
    fn from_f64(value: f64) -> Self {
        value
    }
}
