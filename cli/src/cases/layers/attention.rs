//! Attention with the whole matrix of scores, one score at a time.

use super::shared::{Layer, add_family, count, data};
use crate::cases::primitives::{broadcast_offset, each_position, philox};
use crate::client::DType;
use crate::harness::{Array, Expected, Precision, Sample, Suite, Trial, spacing};
use fastrand::Rng;
use opdock_sdk::ops::{OPDOCK_ATTENTION_CAUSAL, OPDOCK_ATTENTION_CAUSAL_FROM_END};

const SEED: i64 = -0x1234_5678_9abc;
const OFFSET: i64 = 0x7_0000_0008;

#[derive(Clone)]
struct Attention {
    /// Of the scores.
    shape: [i64; 4],
    groups: i64,
    /// Of a key, and of a value.
    widths: [i64; 2],
    /// Its shape, and whether it is bool. It hides all keys from the first query.
    mask: Option<(Vec<i64>, bool)>,
    scale: f64,
    flags: i64,
    dropout: f64,
}

pub fn add(suite: &mut Suite) {
    let new = |shape| Attention::new(shape, [3, 2]);
    let plain = || new([2, 2, 3, 5]);
    let causal =
        |flags| [[1, 2, 4, 4], [1, 1, 3, 6], [1, 1, 6, 3]].map(|shape| Attention { flags, ..new(shape) }).into();
    let masks = |is_bool| {
        [&[2, 2, 3, 5][..], &[2, 1, 3, 5], &[3, 5]].map(|it| Attention { mask: Some((it.into(), is_bool)), ..plain() })
    };
    let variants = [
        ("causal", causal(OPDOCK_ATTENTION_CAUSAL)),
        ("causal_from_end", causal(OPDOCK_ATTENTION_CAUSAL_FROM_END)),
        ("bool_mask", masks(true).into()),
        ("float_mask", masks(false).into()),
        ("grouped_heads", vec![Attention { groups: 2, ..new([2, 6, 2, 3]) }]),
        ("dropout", vec![Attention { dropout: 0.4, groups: 1, ..plain() }]),
        ("long", vec![new([1, 1, 2, 300]), Attention { flags: OPDOCK_ATTENTION_CAUSAL, ..new([1, 1, 67, 67]) }]),
        ("empty", vec![new([0, 1, 2, 3]), new([1, 1, 0, 3]), new([1, 1, 2, 0])]),
    ];
    add_family(suite, &["attention", "attention_backward"], &variants);
}

/// One query and one key that it sees.
struct Pair {
    /// The rows of the two, and the element of the mask.
    query: usize,
    key: usize,
    mask: usize,
    score: f64,
    /// What dropout multiplies the weight by.
    kept: f64,
}

/// Sums whose terms have a relative error, which comes from their weights.
struct Totals(Vec<(f64, f64)>);

impl Totals {
    fn like(shape: &[i64]) -> Self {
        Self(vec![(0.0, 0.0); count(shape)])
    }

    /// Adds `factor` times some values to the elements from `first` on. The factor's error is that of its `magnitude`.
    fn add(&mut self, first: usize, [factor, magnitude]: [f64; 2], values: &[f64]) {
        for (total, value) in self.0[first..].iter_mut().zip(values) {
            *total = (total.0 + factor * value, total.1 + magnitude * value.abs());
        }
    }

    fn expected(&self, relative: f64) -> Vec<Expected> {
        self.0.iter().map(|&(total, magnitude)| Expected::within(total, relative * magnitude)).collect()
    }
}

fn row(array: &Array, number: usize) -> &[f64] {
    let width = array.shape[3] as usize;
    &array.values[number * width..][..width]
}

/// The product of two rows, and the sum of its terms' magnitudes.
fn dot(first: &[f64], second: &[f64]) -> [f64; 2] {
    let terms = first.iter().zip(second).map(|(first, second)| first * second);
    [terms.clone().sum(), terms.map(f64::abs).sum()]
}

impl Attention {
    fn new(shape: [i64; 4], widths: [i64; 2]) -> Self {
        Self { shape, groups: shape[1], widths, mask: None, scale: 0.6, flags: 0, dropout: 0.0 }
    }

    fn draw_mask(&self, dtype: DType, random: &mut Rng) -> Option<Array> {
        let (shape, is_bool) = self.mask.as_ref()?;
        Some(Array::from_fn(if *is_bool { DType::Bool } else { dtype }, shape, |at| {
            let is_seen = at >= self.shape[3] as usize && random.f64() < 0.7;
            match (is_bool, is_seen) {
                (true, _) => is_seen.into(),
                (false, true) => random.f64(),
                (false, false) => f64::NEG_INFINITY,
            }
        }))
    }

    fn pairs(&self, query: &Array, key: &Array, mask: Option<&Array>) -> Vec<Pair> {
        let [_, heads, queries, keys] = self.shape;
        let diagonal = match self.flags {
            OPDOCK_ATTENTION_CAUSAL => 0,
            OPDOCK_ATTENTION_CAUSAL_FROM_END => keys - queries,
            _ => keys,
        };
        let pair = |(number, place): (usize, Vec<i64>)| {
            let query_row = number / keys as usize;
            let key_row = broadcast_offset(&[place[0], place[1] / (heads / self.groups), place[3]], &key.shape[..3]);
            let mask_at = mask.map_or(0, |mask| broadcast_offset(&place, &mask.shape));
            // The logarithm of a bool is 0 or -infinity.
            let bias = mask
                .map_or(0.0, |it| if it.dtype == DType::Bool { it.values[mask_at].ln() } else { it.values[mask_at] });
            let score = self.scale * dot(row(query, query_row), row(key, key_row))[0] + bias;
            let is_dropped = self.dropout > 0.0
                && philox(SEED as u64, OFFSET as u64, number as u64) % (1 << 24)
                    < (self.dropout * f64::from(1 << 24)) as u64;
            let kept = if is_dropped { 0.0 } else { 1.0 / (1.0 - self.dropout) };
            let is_seen = place[3] <= place[2] + diagonal && score.is_finite();
            is_seen.then_some(Pair { query: query_row, key: key_row, mask: mask_at, score, kept })
        };
        each_position(&self.shape).enumerate().filter_map(pair).collect()
    }

    /// A kernel may round a weight, or a score's gradient, to the dtype.
    fn relative_error(&self, dtype: DType) -> f64 {
        let terms = self.shape[2] + self.shape[3] + self.widths[0] + self.widths[1];
        Precision::of(dtype).summation(terms as usize, 4.0) + spacing(dtype, 1.0)
    }

    /// `inputs` are the query, key and value, and `saved` the output's gradient and the forward call's two results.
    fn add_gradients(
        &self,
        trial: &mut Trial,
        pairs: &[Pair],
        inputs: [&Array; 3],
        saved: [&Array; 3],
        mask: Option<&Array>,
    ) {
        let ([query, key, value], [grad_output, output, log_sum_exp]) = (inputs, saved);
        let [mut of_query, mut of_key, mut of_value] = inputs.map(|input| Totals::like(&input.shape));
        let mut of_mask = Totals::like(mask.map_or(&[], |mask| &mask.shape));
        let [depth, width] = self.widths.map(|width| width as usize);
        for pair in pairs {
            let weight = (pair.score - log_sum_exp.values[pair.query]).exp();
            let gradient = row(grad_output, pair.query);
            let (own, mean) = (dot(gradient, row(value, pair.key)), dot(gradient, row(output, pair.query)));
            let of_score = [weight * (pair.kept * own[0] - mean[0]), weight * (pair.kept * own[1] + mean[1])];
            let scaled = of_score.map(|it| it * self.scale);
            of_query.add(pair.query * depth, scaled, row(key, pair.key));
            of_key.add(pair.key * depth, scaled, row(query, pair.query));
            of_value.add(pair.key * width, [weight * pair.kept; 2], gradient);
            of_mask.add(pair.mask, of_score, &[1.0]);
        }
        let float_mask = mask.filter(|mask| mask.dtype.is_float());
        let results = [("grad_query", query, of_query), ("grad_key", key, of_key), ("grad_value", value, of_value)];
        for (name, like, totals) in results.into_iter().chain(float_mask.map(|mask| ("grad_mask", mask, of_mask))) {
            trial.output(name, like.dtype, &like.shape, totals.expected(self.relative_error(query.dtype)));
        }
    }
}

impl Layer for Attention {
    fn sample(sample: Sample) -> Self {
        let layer =
            if sample.has_round_sizes { Self::new([1, 2, 4, 4], [16, 16]) } else { Self::new([2, 2, 3, 5], [3, 3]) };
        Self { scale: if sample.has_other_scalars { 0.2 } else { layer.scale }, ..layer }
    }

    fn trial(&self, op: &'static str, dtype: DType, random: &mut Rng) -> Trial {
        let ([batch, heads, queries, keys], [depth, width]) = (self.shape, self.widths);
        let query = data(random, dtype, &[batch, heads, queries, depth]);
        let [key, value] = [depth, width].map(|width| data(random, dtype, &[batch, self.groups, keys, width]));
        let mask = self.draw_mask(dtype, random);
        let pairs = self.pairs(&query, &key, mask.as_ref());
        let (rows, shape) = (&self.shape[..3], [batch, heads, queries, width]);
        let mut denominators = vec![0.0; count(rows)];
        pairs.iter().for_each(|pair| denominators[pair.query] += pair.score.exp());
        let mut output = Totals::like(&shape);
        for pair in &pairs {
            let weight = pair.score.exp() / denominators[pair.query] * pair.kept;
            output.add(pair.query * width as usize, [weight; 2], row(&value, pair.key));
        }
        let log_sum_exp = denominators.iter().map(|sum: &f64| sum.ln());

        let mut trial = Trial::new(op);
        for (name, array) in [("query", &query), ("key", &key), ("value", &value)] {
            trial.input(name, array);
        }
        trial.optional_input("mask", &mask);
        [("flags", self.flags), ("dropout_seed", SEED), ("dropout_offset", OFFSET)]
            .into_iter()
            .for_each(|(name, it)| trial.integer(name, it));
        trial.real("scale", self.scale);
        trial.real("dropout", self.dropout);
        if op == "attention" {
            let error = self.relative_error(dtype.statistics());
            let logarithms = log_sum_exp.map(|it| Expected::within(it, if it.is_finite() { error } else { 0.0 }));
            trial.output("output", dtype, &shape, output.expected(self.relative_error(dtype)));
            trial.output("log_sum_exp", dtype.statistics(), rows, logarithms);
            return trial;
        }
        let output = Array::new(dtype, &shape, output.0.iter().map(|total| total.0));
        let saved = [&data(random, dtype, &shape), &output, &Array::new(dtype.statistics(), rows, log_sum_exp)];
        for (name, array) in ["grad_output", "output", "log_sum_exp"].into_iter().zip(saved) {
            trial.input(name, array);
        }
        self.add_gradients(&mut trial, &pairs, [&query, &key, &value], saved, mask.as_ref());
        trial
    }
}
