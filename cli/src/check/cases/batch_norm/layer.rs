//! The data of one batch-norm layer, on every rank.

use crate::check::reference::batch_norm::{Channel, Statistics, channels};
use crate::check::requirement::Requirement;
use crate::check::trial::{Array, Expected, Precision, round};
use crate::client::DType;
use fastrand::Rng;

#[derive(Clone, Copy, PartialEq)]
pub enum Data {
    Usual,
    /// Mean 1e4, deviation 1.
    LargeMean,
    Constant,
    NanInOneChannel,
    /// Every row has the same gradient.
    RepeatedGradient,
}

/// The optional arguments.
#[derive(Clone, Copy, PartialEq)]
pub enum Options {
    Present,
    Absent,
    /// Of each pair, only the second.
    Alternate,
    /// Present, in dtypes other than that of the statistics.
    OtherDTypes,
}

#[derive(Clone)]
pub struct Scenario {
    pub dtype: DType,
    /// On each rank.
    pub rows: Vec<i64>,
    /// The shape of a row, starting with the channels.
    pub item: Vec<i64>,
    pub data: Data,
    pub options: Options,
    pub requirement: Requirement,
}

impl Scenario {
    pub fn new(dtype: DType, rows: &[i64], item: &[i64]) -> Self {
        let (rows, item) = (rows.to_vec(), item.to_vec());
        Self { dtype, rows, item, data: Data::Usual, options: Options::Present, requirement: Requirement::Values }
    }

    pub fn citing(self, requirement: Requirement) -> Self {
        Self { requirement, ..self }
    }
}

pub struct Layer {
    pub inputs: Vec<Array>,
    pub grad_outputs: Vec<Array>,
    pub weight: Option<Array>,
    pub bias: Option<Array>,
    pub running_mean: Option<Array>,
    pub running_var: Option<Array>,
    pub options: Options,
    pub statistics_dtype: DType,
    pub precision: Precision,
    pub momentum: f64,
    pub eps: f64,
}

impl Layer {
    pub fn new(scenario: &Scenario, random: &mut Rng) -> Self {
        let Scenario { dtype, ref rows, ref item, data, options, .. } = *scenario;
        let (count, inner) = (item[0] as usize, item[1..].iter().product::<i64>() as usize);
        let shapes = rows.iter().map(|&rows| [&[rows], &item[..]].concat());
        let centres: Vec<_> = (0..count).map(|_| 0.5 + 1.5 * random.f64()).collect();
        let mut inputs = Vec::new();
        let mut grad_outputs = Vec::new();
        for (rank, shape) in shapes.enumerate() {
            inputs.push(Array::from_fn(dtype, &shape, |flat| {
                let (channel, noise) = (flat / inner % count, 12f64.sqrt() * (random.f64() - 0.5));
                let sign = if channel % 2 == 0 { 1.0 } else { -1.0 };
                match data {
                    Data::LargeMean => sign * 1e4 + noise,
                    Data::Constant => sign * 100.0 * centres[channel],
                    Data::NanInOneChannel if rank == 0 && flat == inner + inner / 2 => f64::NAN,
                    _ => sign * centres[channel] + 0.5 * (rank % 3) as f64 + noise * centres[count - 1 - channel],
                }
            }));
            let row = Array::uniform(random, dtype, item, -0.8, 1.0).values;
            grad_outputs.push(match data {
                Data::RepeatedGradient => Array::from_fn(dtype, &shape, |flat| row[flat % row.len()]),
                _ => Array::uniform(random, dtype, &shape, -0.8, 1.0),
            });
        }
        let mut option = |is_second: bool, other: DType, low: f64| {
            let dtype = match options {
                Options::Absent => return None,
                Options::Alternate if !is_second => return None,
                Options::OtherDTypes => other,
                _ => dtype.statistics(),
            };
            Some(Array::uniform(random, dtype, &item[..1], low, 2.0))
        };
        let widest_other = if dtype == DType::F64 { DType::F32 } else { DType::F64 };
        Self {
            inputs,
            grad_outputs,
            weight: option(false, DType::BF16, -2.0),
            bias: option(true, widest_other, -2.0),
            running_mean: option(false, DType::F16, -2.0),
            running_var: option(true, DType::F16, 0.5),
            options,
            statistics_dtype: dtype.statistics(),
            precision: Precision::of(dtype),
            // Neither is a framework's default, so a kernel that assumes one is caught.
            momentum: 0.25,
            eps: 1e-3,
        }
    }

    /// The shape of a statistic.
    pub fn channels(&self) -> [i64; 1] {
        [self.inputs[0].shape[1]]
    }

    pub fn statistics(&self, inputs: &[Array]) -> Vec<Statistics> {
        channels(inputs).iter().map(|values| Statistics::of(values, self.precision)).collect()
    }

    /// With the statistics of the whole batch.
    pub fn normalizers(&self) -> Vec<Channel> {
        let parameter = |array: &Option<Array>, channel: usize| array.as_ref().map(|array| array.values[channel]);
        let normalizer = |(channel, statistics): (usize, &Statistics)| Channel {
            mean: statistics.mean,
            invstd: statistics.invstd(self.eps),
            weight: parameter(&self.weight, channel).unwrap_or(1.0),
            bias: parameter(&self.bias, channel).unwrap_or(0.0),
            precision: self.precision,
        };
        self.statistics(&self.inputs).iter().enumerate().map(normalizer).collect()
    }

    /// A statistic as an earlier call would have left it.
    pub fn saved(&self, statistic: Expected) -> Expected {
        Expected::exactly(round(self.statistics_dtype, statistic.value))
    }

    pub fn statistic(&self, values: impl IntoIterator<Item = Expected>) -> Array {
        Array::vector(self.statistics_dtype, values.into_iter().map(|statistic| statistic.value))
    }

    /// Elements per channel on each rank.
    pub fn counts(&self) -> Vec<usize> {
        self.inputs.iter().map(|input| input.values.len() / input.shape[1] as usize).collect()
    }
}
