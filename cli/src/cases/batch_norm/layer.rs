//! The data of one batch-norm layer, on every rank.

use super::fusion::{Fusion, Packing};
use super::reference::{Channel, Statistics, channel_of, channels};
use crate::client::DType;
use crate::harness::{Array, Expected, Precision, Requirement, round};
use fastrand::Rng;

#[derive(Clone, Copy, PartialEq)]
pub enum Data {
    Random,
    /// Mean 1e4, deviation 1.
    LargeMean,
    Constant,
    NanInOneChannel,
    /// Every row has the same gradient.
    RepeatedGradient,
    /// The first channel's weight, bias and residual are 0, so ReLU meets exactly 0.
    ZeroChannel,
    /// The gradient is NaN wherever the mask's bit is 0.
    NanWhereMasked,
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
    /// Present, but for a fused operator's residual and its gradient.
    NoResidual,
}

#[derive(Clone)]
pub struct Scenario {
    pub dtype: DType,
    /// On each rank.
    pub rows: Vec<i64>,
    /// It starts with the channels.
    pub row_shape: Vec<i64>,
    /// For a merge: each rank counts its data this many times.
    pub repeats: usize,
    pub data: Data,
    pub options: Options,
    pub requirement: Requirement,
    /// Of the mask, for a fused operator.
    pub packing: Option<Packing>,
}

impl Scenario {
    pub fn new(dtype: DType, rows: &[i64], row_shape: &[i64]) -> Self {
        Self {
            dtype,
            rows: rows.to_vec(),
            row_shape: row_shape.to_vec(),
            repeats: 1,
            data: Data::Random,
            options: Options::Present,
            requirement: Requirement::Values,
            packing: None,
        }
    }

    /// On one rank.
    pub fn of_shape(dtype: DType, shape: &[i64]) -> Self {
        Self::new(dtype, &shape[..1], &shape[1..])
    }

    pub fn with_data(&self, data: Data) -> Self {
        Self { data, ..self.clone() }
    }

    pub fn with_options(&self, options: Options) -> Self {
        Self { options, ..self.clone() }
    }

    pub fn citing(self, requirement: Requirement) -> Self {
        Self { requirement, ..self }
    }

    fn shape(&self, rank: usize) -> Vec<i64> {
        [&[self.rows[rank]], &self.row_shape[..]].concat()
    }

    /// `centres` sets the channels apart.
    fn input(&self, rank: usize, centres: &[f64], random: &mut Rng) -> Array {
        let inner = self.row_shape[1..].iter().product::<i64>() as usize;
        Array::from_fn(self.dtype, &self.shape(rank), |flat| {
            let channel = flat / inner % centres.len();
            let sign = if channel.is_multiple_of(2) { 1.0 } else { -1.0 };
            // With a deviation of 1.
            let noise = 12f64.sqrt() * (random.f64() - 0.5);
            match self.data {
                Data::LargeMean => sign * 1e4 + noise,
                Data::Constant => sign * 100.0 * centres[channel],
                Data::NanInOneChannel if rank == 0 && flat == inner + inner / 2 => f64::NAN,
                Data::Random
                | Data::NanInOneChannel
                | Data::RepeatedGradient
                | Data::ZeroChannel
                | Data::NanWhereMasked => {
                    let deviation = centres[centres.len() - 1 - channel];
                    sign * centres[channel] + 0.5 * (rank % 3) as f64 + noise * deviation
                }
            }
        })
    }

    fn grad_output(&self, rank: usize, random: &mut Rng) -> Array {
        if self.data != Data::RepeatedGradient {
            return Array::uniform(random, self.dtype, &self.shape(rank), -0.8, 1.0);
        }
        let row = Array::uniform(random, self.dtype, &self.row_shape, -0.8, 1.0).values;
        Array::from_fn(self.dtype, &self.shape(rank), |flat| row[flat % row.len()])
    }
}

pub struct Layer {
    pub inputs: Vec<Array>,
    /// Masked, if the layer is fused.
    pub grad_outputs: Vec<Array>,
    /// Empty unless it is.
    pub fusions: Vec<Fusion>,
    pub weight: Option<Array>,
    pub bias: Option<Array>,
    pub running_mean: Option<Array>,
    pub running_var: Option<Array>,
    pub repeats: usize,
    pub options: Options,
    pub statistics_dtype: DType,
    pub precision: Precision,
    pub momentum: f64,
    pub eps: f64,
}

impl Layer {
    pub fn new(scenario: &Scenario, random: &mut Rng) -> Self {
        let Scenario { dtype, options, repeats, .. } = *scenario;
        let ranks = 0..scenario.rows.len();
        let centres = Vec::from_iter((0..scenario.row_shape[0]).map(|_| 0.5 + 1.5 * random.f64()));
        let inputs = ranks.clone().map(|rank| scenario.input(rank, &centres, random)).collect();
        let grad_outputs = ranks.map(|rank| scenario.grad_output(rank, random)).collect();

        let has_firsts = matches!(options, Options::Present | Options::OtherDTypes | Options::NoResidual);
        let has_seconds = options != Options::Absent;
        let mut per_channel = |is_present: bool, other_dtype: DType, low: f64| {
            let dtype = if options == Options::OtherDTypes { other_dtype } else { dtype.statistics() };
            is_present.then(|| Array::uniform(random, dtype, &scenario.row_shape[..1], low, 2.0))
        };
        let widest_other = if dtype == DType::F64 { DType::F32 } else { DType::F64 };
        let mut layer = Self {
            inputs,
            grad_outputs,
            fusions: Vec::new(),
            weight: per_channel(has_firsts, DType::BF16, -2.0),
            bias: per_channel(has_seconds, widest_other, -2.0),
            running_mean: per_channel(has_firsts, DType::F16, -2.0),
            running_var: per_channel(has_seconds, DType::F16, 0.5),
            repeats,
            options,
            statistics_dtype: dtype.statistics(),
            precision: Precision::of(dtype),
            // Neither is a framework's default, so a kernel that assumes one is caught.
            momentum: 0.25,
            eps: 1e-3,
        };
        if let Some(packing) = scenario.packing {
            layer.fuse(packing, scenario.data, random);
        }
        layer
    }

    fn fuse(&mut self, packing: Packing, data: Data, random: &mut Rng) {
        let has_residual = !matches!(self.options, Options::Absent | Options::NoResidual);
        for grad_output in &mut self.grad_outputs {
            let mut fusion = Fusion::new(packing, has_residual, grad_output, random);
            *grad_output = fusion.gradient_masked_with(0.0);
            if data == Data::NanWhereMasked {
                fusion.grad_output = fusion.gradient_masked_with(f64::NAN);
            }
            self.fusions.push(fusion);
        }
        if data == Data::ZeroChannel {
            [&mut self.weight, &mut self.bias].into_iter().flatten().for_each(|parameter| parameter.values[0] = 0.0);
            for residual in self.fusions.iter_mut().filter_map(|fusion| fusion.residual.as_mut()) {
                let channel = channel_of(residual);
                (0..residual.values.len())
                    .filter(|&flat| channel(flat) == 0)
                    .for_each(|flat| residual.values[flat] = 0.0);
            }
        }
    }

    pub fn channel_count(&self) -> i64 {
        self.inputs[0].shape[1]
    }

    /// Each channel's, over some of the ranks' inputs.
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

    pub fn statistic_array(&self, values: impl IntoIterator<Item = Expected>) -> Array {
        Array::vector(self.statistics_dtype, values.into_iter().map(|statistic| statistic.value))
    }

    /// Elements per channel on each rank.
    pub fn counts(&self) -> Vec<usize> {
        self.inputs.iter().map(|input| input.values.len() / self.channel_count() as usize * self.repeats).collect()
    }
}
