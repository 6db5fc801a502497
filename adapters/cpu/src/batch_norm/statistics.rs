//! The arithmetic on each channel's values, in f64, a bundle of channels at a time.

use super::bundle::Bundle;
use super::per_channel::{Values, set_optional};
use super::tile::{Affine, Sums};
use opdock_sdk::{Float, Output, Tensor};
use std::ops::Range;

/// `values` as a tensor of the statistics' type would hold them.
#[inline(always)]
pub fn rounded(statistics: Float, values: Bundle) -> Bundle {
    if statistics == Float::F32 { values.map(|value| value as f32 as f64) } else { values }
}

/// Rounding can leave a variance just below 0. Unlike `max`, this keeps a NaN.
#[inline(always)]
fn not_negative(values: Bundle) -> Bundle {
    values.map(|value| if value < 0.0 { 0.0 } else { value })
}

/// Over `count` elements of each channel. The mean is `origin + offset`, which holds more digits than either.
#[derive(Clone, Copy, Default)]
pub struct Moments {
    pub count: f64,
    pub origin: Bundle,
    pub offset: Bundle,
    /// The sum of squared distances from the mean.
    pub m2: Bundle,
}

impl Moments {
    #[inline(always)]
    pub fn from_sums(sums: &Sums, count: usize) -> Self {
        let count = count as f64;
        let offset = sums.linear * count.max(1.0).recip();
        Self { count, origin: sums.center, offset, m2: not_negative(sums.quadratic - sums.linear * offset) }
    }

    #[inline(always)]
    pub fn from_invstd(count: f64, mean: Bundle, invstd: Bundle, eps: f64) -> Self {
        let variance = not_negative((invstd * invstd).map(f64::recip) - eps);
        Self { count, origin: mean, offset: Bundle::default(), m2: variance * count }
    }

    /// As `batch_norm_moments` stores them: the origin is the rounded mean.
    #[inline(always)]
    pub fn rounded(self, statistics: Float) -> Self {
        let origin = rounded(statistics, self.mean());
        let offset = rounded(statistics, (self.origin - origin) + self.offset);
        Self { origin, offset, m2: rounded(statistics, self.m2), ..self }
    }

    /// Chan's update. Both sides have elements.
    #[inline(always)]
    pub fn merge(self, other: Self) -> Self {
        let count = self.count + other.count;
        let distance = (other.origin - self.origin) + (other.offset - self.offset);
        let step = distance * (other.count / count);
        let m2 = self.m2 + other.m2 + distance * step * self.count;
        Self { count, origin: self.origin, offset: self.offset + step, m2 }
    }

    #[inline(always)]
    fn mean(&self) -> Bundle {
        self.origin + self.offset
    }

    #[inline(always)]
    fn invstd(&self, eps: f64) -> Bundle {
        if self.count == 0.0 {
            return Bundle::default();
        }
        (self.m2 * self.count.recip() + eps).map(|variance| variance.sqrt().recip())
    }
}

/// Where the moments of the whole batch go.
pub struct BatchStatistics<'a> {
    mean: Values<'a>,
    invstd: Values<'a>,
    running_mean: Option<Values<'a>>,
    running_var: Option<Values<'a>>,
    momentum: f64,
    eps: f64,
}

impl<'a> BatchStatistics<'a> {
    pub fn new(statistics: [&'a Output; 2], running: [Option<&'a Output>; 2], momentum: f64, eps: f64) -> Self {
        let [mean, invstd] = statistics.map(Values::of);
        let [running_mean, running_var] = running.map(|tensor| tensor.map(Values::of));
        Self { mean, invstd, running_mean, running_var, momentum, eps }
    }

    #[inline(always)]
    pub fn write(&self, channels: &Range<usize>, moments: &Moments) {
        self.mean.set(channels, moments.mean());
        self.invstd.set(channels, moments.invstd(self.eps));
        if let Some(running_mean) = &self.running_mean
            && moments.count > 0.0
        {
            self.update(running_mean, channels, moments.mean());
        }
        if let Some(running_var) = &self.running_var
            && moments.count > 1.0
        {
            self.update(running_var, channels, moments.m2 * (moments.count - 1.0).recip());
        }
    }

    #[inline(always)]
    fn update(&self, running: &Values, channels: &Range<usize>, new: Bundle) {
        running.set(channels, running.get(channels) * (1.0 - self.momentum) + new * self.momentum);
    }
}

/// Where this rank's share of the parameters' gradients goes.
pub struct ParameterGradients<'a> {
    invstd: Values<'a>,
    weight: Option<Values<'a>>,
    bias: Option<Values<'a>>,
}

impl<'a> ParameterGradients<'a> {
    pub fn new(invstd: &'a Tensor, weight: Option<&'a Output>, bias: Option<&'a Output>) -> Self {
        Self { invstd: Values::of(invstd), weight: weight.map(Values::of), bias: bias.map(Values::of) }
    }

    #[inline(always)]
    pub fn write(&self, channels: &Range<usize>, sums: &Sums) {
        let product = self.invstd.get(channels) * sums.quadratic;
        // An empty rank's share is 0 even where the batch's `invstd` is not finite.
        let weight = Bundle::from_fn(|lane| if sums.quadratic.0[lane] == 0.0 { 0.0 } else { product.0[lane] });
        set_optional(&self.weight, channels, weight);
        set_optional(&self.bias, channels, sums.linear);
    }
}

/// What scales a channel, in both directions.
pub struct Normalizer<'a> {
    is_16_bit: bool,
    mean: Values<'a>,
    invstd: Values<'a>,
    weight: Option<Values<'a>>,
}

impl<'a> Normalizer<'a> {
    pub fn new(data: Float, mean: &'a Tensor, invstd: &'a Tensor, weight: Option<&'a Tensor>) -> Self {
        let [mean, invstd] = [mean, invstd].map(Values::of);
        Self { is_16_bit: data.size() == 2, mean, invstd, weight: weight.map(Values::of) }
    }

    #[inline(always)]
    pub fn forward(&self, channels: &Range<usize>, bias: &Option<Values>) -> Affine {
        let [center, invstd, scale] = self.read(channels);
        let shift = if let Some(bias) = bias { bias.get(channels) } else { Bundle::default() };
        self.simplify(Affine { center, scale, shift, gradient_scale: Bundle::default() }, invstd)
    }

    /// From the sums over all `count` elements of each channel.
    #[inline(always)]
    pub fn backward(&self, channels: &Range<usize>, sum_dy: Bundle, sum_dy_xmu: Bundle, count: i64) -> Affine {
        let [center, invstd, gradient_scale] = self.read(channels);
        let per_element = gradient_scale * -(count as f64).recip();
        let scale = per_element * invstd * invstd * sum_dy_xmu;
        self.simplify(Affine { center, scale, shift: per_element * sum_dy, gradient_scale }, invstd)
    }

    /// The mean, `invstd`, and that times the weight.
    #[inline(always)]
    fn read(&self, channels: &Range<usize>) -> [Bundle; 3] {
        let invstd = self.invstd.get(channels);
        let weight = if let Some(weight) = &self.weight { weight.get(channels) } else { Bundle::splat(1.0) };
        [self.mean.get(channels), invstd, weight * invstd]
    }

    /// Arithmetic limits 16-bit data, so its centre goes into the shift if that costs only digits it does not have.
    #[inline(always)]
    fn simplify(&self, affine: Affine, invstd: Bundle) -> Affine {
        const MAX_DEVIATIONS: f64 = 64.0;
        if !self.is_16_bit {
            return affine;
        }
        let folded_shift = affine.shift - affine.center * affine.scale;
        let deviations = affine.center * invstd;
        let folds =
            |lane: usize| (deviations.0[lane].abs() <= MAX_DEVIATIONS) & (folded_shift.0[lane] as f32).is_finite();
        Affine {
            center: Bundle::from_fn(|lane| if folds(lane) { 0.0 } else { affine.center.0[lane] }),
            shift: Bundle::from_fn(|lane| if folds(lane) { folded_shift.0[lane] } else { affine.shift.0[lane] }),
            ..affine
        }
    }
}
