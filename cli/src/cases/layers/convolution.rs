//! A convolution is a list of products, each of an input and a weight for an output. Each operator sums over that list.

use super::shared::{Layer, add_family, count, data, sums};
use crate::cases::primitives::{broadcast_offset, each_position};
use crate::client::{DType, Value};
use crate::harness::{Sample, Suite, Trial};
use fastrand::Rng;

/// Each operator, and its names for the input, the weight and the output.
pub const OPERATORS: [(&str, [&str; 3]); 3] = [
    ("convolution", ["input", "weight", "output"]),
    ("convolution_backward_input", ["grad_input", "weight", "grad_output"]),
    ("convolution_backward_weight", ["input", "grad_weight", "grad_output"]),
];

/// Which of the three tensors each operator writes.
const WRITTEN: [usize; 3] = [2, 0, 1];

#[derive(Clone)]
pub struct Convolution {
    input: Vec<i64>,
    weight: Vec<i64>,
    stride: Vec<i64>,
    padding: Vec<i64>,
    padding_after: Option<Vec<i64>>,
    dilation: Vec<i64>,
    has_bias: bool,
}

pub fn add(suite: &mut Suite) {
    let new = Convolution::new;
    let plain = || new(&[2, 2, 7, 6], &[3, 2, 3, 2]);
    let variants = [
        ("dimensions", vec![new(&[2, 2, 7], &[3, 2, 3]), new(&[1, 2, 3, 4, 3], &[3, 2, 2, 3, 1])]),
        (
            "pointwise",
            vec![
                new(&[2, 5, 3, 4], &[3, 5, 1, 1]),
                Convolution { stride: vec![2, 2], ..new(&[2, 5, 4, 5], &[3, 5, 1, 1]) },
            ],
        ),
        (
            "groups",
            vec![new(&[1, 4, 4, 3], &[6, 2, 3, 3]), new(&[2, 3, 4, 5], &[3, 1, 3, 3]), new(&[1, 2, 4], &[4, 1, 3])],
        ),
        ("strides", vec![Convolution { stride: vec![2, 3], ..plain() }]),
        ("dilation", vec![Convolution { stride: vec![1, 2], dilation: vec![3, 2], ..plain() }]),
        ("padding_after", vec![Convolution { padding_after: Some(vec![-1, 3]), ..plain() }]),
        ("no_bias", vec![Convolution { has_bias: false, ..plain() }]),
        ("empty", vec![new(&[0, 2, 4], &[3, 2, 3]), new(&[2, 2, 4], &[0, 2, 3])]),
    ];
    add_family(suite, &OPERATORS.map(|(op, _)| op), &variants);
}

impl Convolution {
    /// With a padding of half the window. The groups follow from the shapes.
    pub fn new(input: &[i64], weight: &[i64]) -> Self {
        let ones = vec![1; input.len() - 2];
        Self {
            input: input.into(),
            weight: weight.into(),
            stride: ones.clone(),
            padding: weight[2..].iter().map(|taps| taps / 2).collect(),
            padding_after: None,
            dilation: ones,
            has_bias: true,
        }
    }

    fn groups(&self) -> i64 {
        self.input[1] / self.weight[1]
    }

    /// Of the input, the weight and the output.
    pub fn shapes(&self) -> [Vec<i64>; 3] {
        let after = self.padding_after.as_ref().unwrap_or(&self.padding);
        let mut output = vec![self.input[0], self.weight[0]];
        output.extend((0..self.stride.len()).map(|dim| {
            let padded = self.padding[dim] + self.input[2 + dim] + after[dim];
            (padded - self.dilation[dim] * (self.weight[2 + dim] - 1) - 1) / self.stride[dim] + 1
        }));
        [self.input.clone(), self.weight.clone(), output]
    }

    pub fn numbers(&self) -> Vec<(&'static str, Value)> {
        let lists = [("stride", &self.stride), ("padding", &self.padding), ("dilation", &self.dilation)];
        let lists = lists.into_iter().chain(self.padding_after.as_ref().map(|list| ("padding_after", list)));
        let lists = lists.map(|(name, list)| (name, Value::Integers(list.clone())));
        lists.chain([("groups", Value::Integer(self.groups()))]).collect()
    }

    /// For each product, the row-major positions of its input, weight and output.
    fn products(&self) -> Vec<[usize; 3]> {
        let [input, weight, output] = self.shapes();
        let taps = Vec::from_iter(each_position(&weight[1..]));
        let mut products = Vec::new();
        let mut read = input.clone();
        for (written, place) in each_position(&output).enumerate() {
            let first_channel = place[1] / (weight[0] / self.groups()) * weight[1];
            for (number, tap) in taps.iter().enumerate() {
                (read[0], read[1]) = (place[0], first_channel + tap[0]);
                for dim in 0..self.stride.len() {
                    read[2 + dim] =
                        place[2 + dim] * self.stride[dim] + tap[1 + dim] * self.dilation[dim] - self.padding[dim];
                }
                if read.iter().zip(&input).all(|(at, size)| (0..*size).contains(at)) {
                    products.push([broadcast_offset(&read, &input), place[1] as usize * taps.len() + number, written]);
                }
            }
        }
        products
    }
}

impl Layer for Convolution {
    fn sample(sample: Sample) -> Self {
        let layer = if sample.has_round_sizes {
            Self::new(&[2, 8, 2, 4], &[8, 8, 3, 1])
        } else {
            Self::new(&[2, 3, 3, 5], &[3, 3, 3, 3])
        };
        // The shapes stay as they are.
        let shifted = Self {
            padding: vec![2, layer.padding[1]],
            padding_after: Some(vec![0, layer.padding[1]]),
            ..layer.clone()
        };
        if sample.has_other_scalars { shifted } else { layer }
    }

    fn trial(&self, op: &'static str, dtype: DType, random: &mut Rng) -> Trial {
        let number = OPERATORS.iter().position(|&(name, _)| name == op).expect("it is of this family");
        let (names, written) = (OPERATORS[number].1, WRITTEN[number]);
        let arrays = self.shapes().map(|shape| data(random, dtype, &shape));
        let [first, second] = [1, 2].map(|step| (written + step) % 3);
        let term = |at: [usize; 3]| (at[written], arrays[first].values[at[first]] * arrays[second].values[at[second]]);
        let mut terms = Vec::from_iter(self.products().into_iter().map(term));

        let mut trial = Trial::new(op);
        let shape = &arrays[written].shape;
        if self.has_bias && names[written] != "grad_weight" {
            let bias = data(random, dtype, &shape[1..2]);
            terms.extend((0..count(shape)).map(|at| (at, bias.values[at / count(&shape[2..]) % bias.values.len()])));
            trial.input("bias", &bias);
        }
        self.numbers().into_iter().for_each(|(name, value)| trial.value(name, value));
        trial.input(names[first], &arrays[first]);
        trial.input(names[second], &arrays[second]);
        trial.output(names[written], dtype, shape, sums(dtype, shape, terms));
        trial
    }
}
