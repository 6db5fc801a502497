//! A tensor's values on the host.

use super::expected::round;
use crate::client::DType;
use fastrand::Rng;

/// Row-major values, each of which its dtype holds exactly.
#[derive(Clone)]
pub struct Array {
    pub dtype: DType,
    pub shape: Vec<i64>,
    pub values: Vec<f64>,
}

impl Array {
    pub fn new(dtype: DType, shape: &[i64], values: impl IntoIterator<Item = f64>) -> Self {
        let values: Vec<_> = values.into_iter().map(|value| round(dtype, value)).collect();
        assert_eq!(values.len() as i64, shape.iter().product::<i64>());
        Self { dtype, shape: shape.to_vec(), values }
    }

    pub fn vector(dtype: DType, values: impl IntoIterator<Item = f64>) -> Self {
        let values: Vec<_> = values.into_iter().collect();
        Self::new(dtype, &[values.len() as i64], values)
    }

    pub fn from_fn(dtype: DType, shape: &[i64], value: impl FnMut(usize) -> f64) -> Self {
        Self::new(dtype, shape, (0..shape.iter().product::<i64>() as usize).map(value))
    }

    pub fn uniform(random: &mut Rng, dtype: DType, shape: &[i64], low: f64, high: f64) -> Self {
        Self::from_fn(dtype, shape, |_| low + (high - low) * random.f64())
    }
}

/// Row-major elements as their bits, for values that f64 cannot stand for, such as an odd i64 past 2^53.
#[derive(Clone)]
pub struct RawArray {
    pub dtype: DType,
    pub shape: Vec<i64>,
    /// Only as many low bits count as the dtype has.
    pub bits: Vec<u64>,
}

impl RawArray {
    pub fn new(dtype: DType, shape: &[i64], bits: impl IntoIterator<Item = u64>) -> Self {
        let bits = Vec::from_iter(bits);
        assert_eq!(bits.len() as i64, shape.iter().product::<i64>());
        Self { dtype, shape: shape.to_vec(), bits }
    }

    pub fn from_fn(dtype: DType, shape: &[i64], bits: impl FnMut(usize) -> u64) -> Self {
        Self::new(dtype, shape, (0..shape.iter().product::<i64>() as usize).map(bits))
    }
}

impl From<&Array> for RawArray {
    fn from(array: &Array) -> Self {
        Self::new(array.dtype, &array.shape, array.values.iter().map(|&value| bits_of(array.dtype, value)))
    }
}

/// The element that `dtype` holds for `value`.
pub fn bits_of(dtype: DType, value: f64) -> u64 {
    let mut bytes = [0; 8];
    dtype.encode(value, &mut bytes);
    u64::from_le_bytes(bytes)
}
