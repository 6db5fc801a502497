//! A pool is a list of windows, each with the positions that it reads.

use super::shared::{Layer, add_family, count, data, sums};
use crate::cases::primitives::{broadcast_offset, each_position};
use crate::client::{DType, Value};
use crate::harness::{Array, Expected, Sample, Suite, Trial};
use fastrand::Rng;
use opdock_sdk::ops::{OPDOCK_POOL_ADAPTIVE, OPDOCK_POOL_CEIL, OPDOCK_POOL_COUNT_PADDING};

pub const OPERATORS: [&str; 4] = ["max_pool", "max_pool_backward", "average_pool", "average_pool_backward"];

/// Every spatial dimension has the same window.
#[derive(Clone)]
pub struct Pool {
    pub input: Vec<i64>,
    /// Stated, not computed, so that a wrong formula in the library shows.
    pub output: Vec<i64>,
    taps: i64,
    stride: i64,
    padding: i64,
    dilation: i64,
    flags: i64,
    divisor: i64,
    has_special_values: bool,
}

struct Window {
    /// In a plane, in row-major order.
    reads: Vec<usize>,
    divisor: f64,
}

pub fn add(suite: &mut Suite) {
    let new = Pool::overlapping;
    let adaptive = |input: &[i64], sizes: &[i64]| Pool { flags: OPDOCK_POOL_ADAPTIVE, ..new(input, sizes) };
    let ceil = Pool { flags: OPDOCK_POOL_CEIL, ..new(&[1, 2, 6, 5], &[4, 3]) };
    // Another window would start in the padding.
    let ceil_short = Pool { taps: 2, ..Pool { flags: OPDOCK_POOL_CEIL, ..new(&[1, 2, 5, 3], &[3, 2]) } };
    let variants = [
        ("dimensions", vec![new(&[2, 3, 7], &[4]), new(&[1, 2, 3, 4, 5], &[2, 2, 3])]),
        ("disjoint", vec![Pool { taps: 2, padding: 0, ..new(&[2, 3, 5, 6], &[2, 3]) }]),
        ("ceil", vec![ceil.clone(), ceil_short]),
        ("adaptive", vec![adaptive(&[2, 3, 7, 4], &[1, 1]), adaptive(&[1, 2, 8, 2], &[3, 5])]),
        ("empty", vec![new(&[0, 2, 4], &[2])]),
    ];
    let special = Pool { has_special_values: true, ..new(&[2, 3, 7, 6], &[4, 3]) };
    let of_max =
        [("dilation", vec![Pool { dilation: 2, ..new(&[1, 2, 7, 6], &[3, 2]) }]), ("special_values", vec![special])];
    add_family(suite, &OPERATORS[..2], &[&variants[..], &of_max].concat());
    let counted = Pool { flags: OPDOCK_POOL_CEIL | OPDOCK_POOL_COUNT_PADDING, ..ceil.clone() };
    let of_average = [("count_padding", vec![counted]), ("divisor", vec![Pool { divisor: 5, ..ceil }])];
    add_family(suite, &OPERATORS[2..], &[&variants[..], &of_average].concat());
}

impl Pool {
    /// As after a ResNet's first convolution. `sizes` are the output's spatial ones.
    pub fn overlapping(input: &[i64], sizes: &[i64]) -> Self {
        let (input, output) = (input.to_vec(), [&input[..2], sizes].concat());
        Self {
            input,
            output,
            taps: 3,
            stride: 2,
            padding: 1,
            dilation: 1,
            flags: 0,
            divisor: 0,
            has_special_values: false,
        }
    }

    pub fn numbers(&self, op: &str) -> Vec<(&'static str, Value)> {
        let list = |value| Value::Integers(vec![value; self.input.len() - 2]);
        let mut numbers = vec![("flags", Value::Integer(self.flags))];
        if self.flags != OPDOCK_POOL_ADAPTIVE {
            numbers.extend([
                ("window", list(self.taps)),
                ("stride", list(self.stride)),
                ("padding", list(self.padding)),
            ]);
            let is_max = op.starts_with("max");
            numbers.push(if is_max {
                ("dilation", list(self.dilation))
            } else {
                ("divisor", Value::Integer(self.divisor))
            });
        }
        numbers
    }

    /// The coordinates of a window's taps, in the padding too.
    fn coordinates(&self, dim: usize, window: i64) -> Vec<i64> {
        let (size, count) = (self.input[2 + dim], self.output[2 + dim]);
        if self.flags == OPDOCK_POOL_ADAPTIVE {
            return (window * size / count..((window + 1) * size + count - 1) / count).collect();
        }
        let all = (0..self.taps).map(|tap| window * self.stride + tap * self.dilation - self.padding);
        all.filter(|&at| at < size + self.padding).collect()
    }

    /// Those of one plane.
    fn windows(&self) -> Vec<Window> {
        let sizes = &self.input[2..];
        let window = |place: Vec<i64>| {
            let lines = Vec::from_iter(place.iter().enumerate().map(|(dim, &window)| self.coordinates(dim, window)));
            let lengths = Vec::from_iter(lines.iter().map(|line| line.len() as i64));
            let taps = each_position(&lengths)
                .map(|tap| Vec::from_iter(lines.iter().zip(tap).map(|(line, at)| line[at as usize])));
            let inside = taps.filter(|tap| tap.iter().zip(sizes).all(|(at, size)| (0..*size).contains(at)));
            let reads = Vec::from_iter(inside.map(|tap| broadcast_offset(&tap, sizes)));
            let counted = if self.flags & OPDOCK_POOL_COUNT_PADDING != 0 { count(&lengths) } else { reads.len() };
            Window { reads, divisor: if self.divisor == 0 { counted as f64 } else { self.divisor as f64 } }
        };
        each_position(&self.output[2..]).map(window).collect()
    }

    /// For each output, the position in its plane of the greatest element.
    pub fn positions(&self, input: &[f64]) -> Vec<usize> {
        let windows = self.windows();
        let greatest = |plane: &[f64], window: &Window| {
            let better = |best: usize, at: usize| if plane[at] > plane[best] || plane[at].is_nan() { at } else { best };
            window.reads.iter().copied().reduce(better).expect("a window touches the input")
        };
        input
            .chunks(count(&self.input[2..]))
            .flat_map(|plane| windows.iter().map(move |it| greatest(plane, it)))
            .collect()
    }

    fn values(&self, dtype: DType, random: &mut Rng) -> Array {
        if !self.has_special_values {
            return data(random, dtype, &self.input);
        }
        // Ties, several NaNs in a window, and planes in which the padding would win.
        let planes = [[-1.0, 0.0, 1.0], [f64::NAN, 1.0, f64::INFINITY], [f64::NEG_INFINITY; 3]];
        Array::from_fn(dtype, &self.input, |at| planes[at / count(&self.input[2..]) % 3][random.usize(..3)])
    }
}

impl Layer for Pool {
    fn sample(sample: Sample) -> Self {
        let pool = match sample.has_round_sizes {
            true => Self::overlapping(&[1, 8, 4, 8], &[2, 4]),
            false => Self::overlapping(&[2, 3, 6, 6], &[3, 3]),
        };
        if sample.has_other_scalars { Self { taps: 2, padding: 0, ..pool } } else { pool }
    }

    fn trial(&self, op: &'static str, dtype: DType, random: &mut Rng) -> Trial {
        let (input, grad_output) = (self.values(dtype, random), data(random, dtype, &self.output));
        let (windows, positions) = (self.windows(), self.positions(&input.values));
        let plane_of = |output: usize| output / windows.len() * count(&self.input[2..]);
        let chosen = positions.iter().enumerate().map(|(output, at)| (output, plane_of(output) + at));
        let shares = (0..positions.len()).flat_map(|output| {
            let Window { reads, divisor } = &windows[output % windows.len()];
            reads.iter().map(move |at| (output, plane_of(output) + at, divisor))
        });
        let positions = Array::new(DType::I64, &self.output, positions.iter().map(|&at| at as f64));

        let mut trial = Trial::new(op);
        self.numbers(op).into_iter().for_each(|(name, value)| trial.value(name, value));
        if op.ends_with("backward") {
            trial.input("grad_output", &grad_output)
        } else {
            trial.input("input", &input)
        };
        match op {
            "max_pool" => {
                trial.output("output", dtype, &self.output, chosen.map(|(_, at)| Expected::exactly(input.values[at])));
                trial.output(
                    "positions",
                    DType::I64,
                    &self.output,
                    positions.values.into_iter().map(Expected::exactly),
                );
            }
            "max_pool_backward" => {
                let terms = chosen.map(|(output, at)| (at, grad_output.values[output]));
                trial.input("positions", &positions);
                trial.output("grad_input", dtype, &self.input, sums(dtype, &self.input, terms));
            }
            "average_pool" => {
                let terms = shares.map(|(output, at, divisor)| (output, input.values[at] / divisor));
                trial.output("output", dtype, &self.output, sums(dtype, &self.output, terms));
            }
            _ => {
                let terms = shares.map(|(output, at, divisor)| (at, grad_output.values[output] / divisor));
                trial.output("grad_input", dtype, &self.input, sums(dtype, &self.input, terms));
            }
        }
        trial
    }
}
