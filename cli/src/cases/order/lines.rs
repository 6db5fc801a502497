//! An input as lines along one dimension, and the order of its elements.

use crate::client::{DType, Result, Value};
use crate::harness::{RawArray, Setup, Trial, Work, bits_of};
use fastrand::Rng;
use std::cmp::Ordering;

pub const ELEMENTS: [DType; 10] = {
    use DType::*;
    [F32, F16, BF16, F64, I64, I32, I16, I8, U8, Bool]
};

pub struct Lines {
    pub input: RawArray,
    pub dimension: usize,
}

impl Lines {
    pub fn uniform(random: &mut Rng, dtype: DType, shape: &[i64], dimension: usize, low: f64, high: f64) -> Self {
        let input = RawArray::from_fn(dtype, shape, |_| match dtype {
            DType::Bool => random.u64(..2),
            _ if dtype.is_float() => bits_of(dtype, low + (high - low) * random.f64()),
            _ => random.u64(..) >> (64 - 8 * dtype.size()),
        });
        Self { input, dimension }
    }

    /// Few distinct values, so that many tie: a type's extremes, their neighbours, both zeros and both signs of NaN.
    pub fn awkward(random: &mut Rng, dtype: DType, shape: &[i64], dimension: usize) -> Self {
        let sign = 1 << (8 * dtype.size() - 1);
        let choices = match dtype {
            DType::Bool => vec![0, 1],
            _ if dtype.is_float() => {
                let [zero, one, infinity, nan] = [0.0, 1.0, f64::INFINITY, f64::NAN].map(|it| bits_of(dtype, it));
                [zero, zero, one, one + 1, infinity - 1, infinity, nan].iter().flat_map(|&it| [it, it ^ sign]).collect()
            }
            _ => [0, 1, sign - 2, sign - 1].iter().flat_map(|&it| [it, it ^ sign]).collect(),
        };
        Self { input: RawArray::from_fn(dtype, shape, |_| choices[random.usize(..choices.len())]), dimension }
    }

    pub fn len(&self) -> usize {
        self.input.shape[self.dimension] as usize
    }

    pub fn float(&self, bits: u64) -> f64 {
        self.input.dtype.decode(&bits.to_le_bytes()).unwrap_or(f64::NAN)
    }

    pub fn integer(&self, bits: u64) -> i64 {
        if self.input.dtype == DType::I64 { bits as i64 } else { self.float(bits) as i64 }
    }

    /// NaNs are equal, and greater than any number.
    pub fn compare(&self, first: u64, second: u64) -> Ordering {
        if !self.input.dtype.is_float() {
            return self.integer(first).cmp(&self.integer(second));
        }
        let (first, second) = (self.float(first), self.float(second));
        first.partial_cmp(&second).unwrap_or_else(|| first.is_nan().cmp(&second.is_nan()))
    }

    /// The first `kept` of each line's results, in row-major order.
    pub fn results<T: Copy>(&self, kept: usize, of_line: impl Fn(&[u64]) -> Vec<T>) -> Vec<T> {
        let inner = self.input.shape[self.dimension + 1..].iter().product::<i64>() as usize;
        let mut results = Vec::new();
        for slab in self.input.bits.chunks((self.len() * inner).max(1)) {
            let line = |start| of_line(&Vec::from_iter(slab.iter().copied().skip(start).step_by(inner)));
            let lines = Vec::from_iter((0..inner).map(line));
            results.extend((0..kept).flat_map(|position| lines.iter().map(move |line| line[position])));
        }
        results
    }

    /// With the arguments that both operators have.
    pub fn trial(&self, op: &'static str) -> Trial {
        let mut trial = Trial::new(op);
        trial.raw_input("input", self.input.clone());
        trial.integer("dimension", self.dimension as i64);
        trial
    }
}

/// A call on f32 lines of this length, with as many elements as the setup asks for, and their shape.
pub fn work(setup: &Setup, length: i64) -> Result<(Work, [i64; 2])> {
    let elements = setup.bytes / size_of::<f32>() as i64;
    let length = length.min(elements);
    let shape = [elements / length, length];
    let mut work = setup.work(format!("{shape:?}"));
    work.tensor("input", setup.floats(DType::F32, &shape)?);
    work.value("dimension", Value::Integer(1));
    Ok((work, shape))
}
