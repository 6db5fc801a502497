//! Layer, RMS and group norm. Each normalizes runs of consecutive elements, and they differ in their parameters'
//! places.

use super::shared::{Layer, add_family, count, data, sums};
use crate::client::DType;
use crate::harness::{Array, Expected, Precision, Sample, Suite, Trial};
use fastrand::Rng;

pub const OPERATORS: [&str; 6] =
    ["layer_norm", "layer_norm_backward", "rms_norm", "rms_norm_backward", "group_norm", "group_norm_backward"];

#[derive(Clone)]
struct Norm {
    shape: Vec<i64>,
    groups: i64,
    eps: f64,
    /// Added to every input.
    offset: f64,
    has_parameters: bool,
    /// The data is bf16, whatever the parameters.
    is_mixed: bool,
}

pub fn add(suite: &mut Suite) {
    let plain = || Norm::new(&[2, 6, 5], 2);
    let variants = [
        ("sizes", vec![Norm::new(&[3, 1], 1), Norm::new(&[2, 1100], 4), Norm::new(&[2, 3, 2, 1, 3], 3)]),
        ("large_mean", vec![Norm { offset: 1e3, ..plain() }]),
        ("no_parameters", vec![Norm { has_parameters: false, ..plain() }]),
        ("f32_parameters", vec![Norm { is_mixed: true, ..plain() }]),
        ("empty", vec![Norm::new(&[0, 2, 3], 2)]),
    ];
    add_family(suite, &OPERATORS, &variants);
}

/// How an operator sees its input.
pub struct Runs {
    pub statistics: Vec<i64>,
    pub parameters: [i64; 1],
    /// The names of the statistics, of which RMS norm has only the last.
    pub names: &'static [&'static str],
    length: usize,
    /// The consecutive elements that share a parameter.
    repeats: usize,
}

impl Runs {
    pub fn new(op: &str, shape: &[i64], groups: i64) -> Self {
        let names: &[_] = if op.starts_with("rms") { &["invrms"] } else { &["mean", "invstd"] };
        if op.starts_with("group") {
            let (length, repeats) = (count(&shape[1..]) / groups as usize, count(&shape[2..]));
            return Self { statistics: vec![shape[0], groups], parameters: [shape[1]], names, length, repeats };
        }
        let (&width, rows) = shape.split_last().expect("there is a dimension");
        Self { statistics: rows.into(), parameters: [width], names, length: width as usize, repeats: 1 }
    }

    pub fn has_mean(&self) -> bool {
        self.names.len() == 2
    }

    fn parameter(&self, at: usize) -> usize {
        at / self.repeats % self.parameters[0] as usize
    }

    /// The means, which are 0 for RMS norm, and the inverse deviations.
    fn measure(&self, input: &[f64], eps: f64, precision: Precision) -> [Vec<Expected>; 2] {
        let length = self.length as f64;
        let measure = |run: &[f64]| {
            let mean = precision.sum(run.iter().map(|value| if self.has_mean() { value / length } else { 0.0 }));
            let variance = run.iter().map(|value| (value - mean.value).powi(2)).sum::<f64>() / length;
            let invstd = (variance + eps).powf(-0.5);
            // An error in the mean may reach the variance once, but not squared as in `mean(x * x) - mean * mean`.
            let relative = precision.summation(self.length, 1.0) + mean.error() * invstd;
            (mean, Expected::within(invstd, invstd * relative))
        };
        let (means, invstds) = input.chunks(self.length).map(measure).unzip();
        [means, invstds]
    }
}

/// One call's data.
struct Call {
    runs: Runs,
    input: Array,
    /// All ones if the call has none.
    weight: Array,
    precision: Precision,
}

impl Call {
    fn weight(&self, at: usize) -> f64 {
        self.weight.values[self.runs.parameter(at)]
    }

    fn output(&self, [means, invstds]: &[Vec<Expected>; 2], bias: Option<&Array>) -> Vec<Expected> {
        let element = |(at, value): (usize, &f64)| {
            let (mean, invstd) = (means[at / self.runs.length], invstds[at / self.runs.length]);
            let bias = bias.map_or(0.0, |bias| bias.values[self.runs.parameter(at)]);
            let distance = value - mean.value;
            let error = distance.abs() * invstd.error() + 2.0 * mean.error() * invstd.value;
            let error = 2.0 * error * self.weight(at).abs() + self.precision.formula(bias.abs());
            Expected::within(distance * invstd.value * self.weight(at) + bias, error)
        };
        self.input.values.iter().enumerate().map(element).collect()
    }

    fn add_gradients(&self, trial: &mut Trial, [means, invstds]: &[Array; 2], grad_output: &Array) {
        let Self { runs, input, weight, precision } = self;
        let normalized =
            |at: usize| (input.values[at] - means.values[at / runs.length]) * invstds.values[at / runs.length];
        let gradient = |at: usize| grad_output.values[at] * self.weight(at);
        let mut expected = Vec::new();
        for (run, invstd) in invstds.values.iter().enumerate() {
            let places = run * runs.length..(run + 1) * runs.length;
            let mean_of =
                |term: &dyn Fn(usize) -> f64| precision.sum(places.clone().map(|at| term(at) / runs.length as f64));
            let along = mean_of(&|at| gradient(at) * normalized(at));
            let shift = mean_of(&|at| if runs.has_mean() { gradient(at) } else { 0.0 });
            expected.extend(places.clone().map(|at| {
                let error =
                    precision.formula(gradient(at).abs()) + normalized(at).abs() * along.error() + shift.error();
                Expected::within(
                    invstd * (gradient(at) - normalized(at) * along.value - shift.value),
                    2.0 * invstd * error,
                )
            }));
        }
        trial.output("grad_input", input.dtype, &input.shape, expected);
        let terms = grad_output.values.iter().enumerate();
        let of_weight = terms.clone().map(|(at, value)| (runs.parameter(at), value * normalized(at)));
        trial.output("grad_weight", weight.dtype, &weight.shape, sums(input.dtype, &weight.shape, of_weight));
        if runs.has_mean() {
            let of_bias = terms.map(|(at, &value)| (runs.parameter(at), value));
            trial.output("grad_bias", weight.dtype, &weight.shape, sums(input.dtype, &weight.shape, of_bias));
        }
    }
}

impl Norm {
    fn new(shape: &[i64], groups: i64) -> Self {
        Self { shape: shape.into(), groups, eps: 0.01, offset: 0.0, has_parameters: true, is_mixed: false }
    }
}

impl Layer for Norm {
    fn sample(sample: Sample) -> Self {
        let norm = if sample.has_round_sizes { Self::new(&[2, 4, 16], 2) } else { Self::new(&[2, 9, 5], 3) };
        Self { eps: if sample.has_other_scalars { 0.3 } else { norm.eps }, ..norm }
    }

    fn trial(&self, op: &'static str, dtype: DType, random: &mut Rng) -> Trial {
        let runs = Runs::new(op, &self.shape, self.groups);
        let data_dtype = if self.is_mixed { DType::BF16 } else { dtype };
        let input = Array::uniform(random, data_dtype, &self.shape, self.offset - 1.0, self.offset + 2.0);
        let weight =
            Array::from_fn(dtype, &runs.parameters, |_| if self.has_parameters { 0.5 + random.f64() } else { 1.0 });
        let call = Call { runs, input, weight, precision: Precision::of(dtype) };
        let Call { runs, input, weight, precision } = &call;
        let statistics = runs.measure(&input.values, self.eps, *precision);
        let unnamed = 2 - runs.names.len();

        let mut trial = Trial::new(op);
        trial.input("input", input);
        if self.has_parameters {
            trial.input("weight", weight);
        }
        if op.ends_with("backward") {
            let saved =
                statistics.map(|it| Array::new(dtype.statistics(), &runs.statistics, it.iter().map(|it| it.value)));
            for (name, statistic) in runs.names.iter().zip(&saved[unnamed..]) {
                trial.input(name, statistic);
            }
            let grad_output = data(random, data_dtype, &self.shape);
            trial.input("grad_output", &grad_output);
            call.add_gradients(&mut trial, &saved, &grad_output);
            return trial;
        }
        let bias =
            if self.has_parameters && runs.has_mean() { Some(data(random, dtype, &runs.parameters)) } else { None };
        trial.optional_input("bias", &bias);
        trial.real("eps", self.eps);
        trial.output("output", data_dtype, &self.shape, call.output(&statistics, bias.as_ref())).may_alias("input", 0);
        for (name, statistic) in runs.names.iter().zip(&statistics[unnamed..]) {
            trial.output(name, dtype.statistics(), &runs.statistics, statistic.clone());
        }
        trial
    }
}
