//! Softmax along any dimension, and of values whose `exp` overflows.

use super::shared::{Layer, add_family, count, data};
use crate::client::DType;
use crate::harness::{Array, Expected, Precision, Sample, Suite, Trial};
use fastrand::Rng;
use opdock_sdk::ops::OPDOCK_SOFTMAX_LOG;

#[derive(Clone)]
struct Softmax {
    shape: Vec<i64>,
    dimension: usize,
    is_log: bool,
    /// Added to every input.
    offset: f64,
    /// Every third input is -infinity.
    is_masked: bool,
    /// The input is f16, whatever the output.
    is_widening: bool,
}

pub fn add(suite: &mut Suite) {
    let both = |softmax: Softmax| vec![softmax.clone(), Softmax { is_log: true, ..softmax }];
    let plain = || Softmax::new(&[3, 7], 1);
    let variants = [
        ("dimensions", [0, 1, 3].map(|dimension| both(Softmax::new(&[3, 2, 1, 5], dimension))).concat()),
        ("sizes", [1, 33, 1100].map(|size| Softmax::new(&[2, size], 1)).into()),
        ("large_values", [1e3, -1e3].map(|offset| both(Softmax { offset, ..plain() })).concat()),
        ("masked", both(Softmax { is_masked: true, ..plain() })),
        ("widening", both(Softmax { is_widening: true, ..plain() })),
        ("empty", vec![Softmax::new(&[0, 3], 1), Softmax::new(&[3, 0], 1)]),
    ];
    add_family(suite, &["softmax", "softmax_backward"], &variants);
}

impl Softmax {
    fn new(shape: &[i64], dimension: usize) -> Self {
        Self { shape: shape.into(), dimension, is_log: false, offset: 0.0, is_masked: false, is_widening: false }
    }

    /// Gives each element its row's summary. That is made of the row's positions.
    fn map_rows<S>(&self, summarize: impl Fn(&[usize]) -> S, element: impl Fn(usize, &S) -> Expected) -> Vec<Expected> {
        let (size, step) = (self.shape[self.dimension] as usize, count(&self.shape[self.dimension + 1..]));
        let mut results = vec![Expected::ANYTHING; count(&self.shape)];
        for first in (0..results.len()).filter(|at| (at / step).is_multiple_of(size)) {
            let row = Vec::from_iter((0..size).map(|at| first + at * step));
            let summary = summarize(&row);
            row.iter().for_each(|&at| results[at] = element(at, &summary));
        }
        results
    }

    fn forward(&self, input: &[f64], precision: Precision) -> Vec<Expected> {
        let log_sum = |row: &[usize]| row.iter().map(|&at| (input[at] - self.offset).exp()).sum::<f64>().ln();
        self.map_rows(log_sum, |at, log_sum| {
            let log = input[at] - self.offset - log_sum;
            let error =
                if log.is_finite() { precision.summation(self.shape[self.dimension] as usize, 1.0 - log) } else { 0.0 };
            if self.is_log { Expected::within(log, error) } else { Expected::within(log.exp(), log.exp() * error) }
        })
    }

    fn backward(&self, grad_output: &[f64], output: &[f64], precision: Precision) -> Vec<Expected> {
        let direct = |at: usize| grad_output[at] * if self.is_log { 1.0 } else { output[at] };
        self.map_rows(
            |row| precision.sum(row.iter().map(|&at| direct(at))),
            |at, sum| {
                let share = if self.is_log { output[at].exp() } else { output[at] };
                let error = precision.formula(direct(at).abs()) + 2.0 * share * sum.error();
                Expected::within(direct(at) - share * sum.value, error)
            },
        )
    }
}

impl Layer for Softmax {
    fn sample(sample: Sample) -> Self {
        let shape = if sample.has_round_sizes { [2, 4, 16] } else { [2, 3, 7] };
        Self { is_log: sample.has_other_scalars, ..Self::new(&shape, 2) }
    }

    fn trial(&self, op: &'static str, dtype: DType, random: &mut Rng) -> Trial {
        let input_dtype = if self.is_widening { DType::F16 } else { dtype };
        let value = |at: usize| {
            if self.is_masked && at % 3 == 1 { f64::NEG_INFINITY } else { self.offset + 4.0 * random.f64() }
        };
        let input = Array::from_fn(input_dtype, &self.shape, value);
        let expected = self.forward(&input.values, Precision::of(dtype));

        let mut trial = Trial::new(op);
        trial.integer("dimension", self.dimension as i64);
        trial.integer("flags", if self.is_log { OPDOCK_SOFTMAX_LOG } else { 0 });
        if op == "softmax" {
            trial.input("input", &input);
            trial.output("output", dtype, &self.shape, expected).may_alias("input", 0);
            return trial;
        }
        let output = Array::new(dtype, &self.shape, expected.iter().map(|it| it.value));
        let grad_output = data(random, dtype, &self.shape);
        let expected = self.backward(&grad_output.values, &output.values, Precision::of(dtype));
        trial.input("grad_output", &grad_output);
        trial.input("output", &output);
        trial.output("grad_input", input_dtype, &self.shape, expected).may_alias("grad_output", 0);
        trial
    }
}
