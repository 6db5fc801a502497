//! The arithmetic on one channel's values, in f64.

use super::per_channel::{get, set};
use super::tile::{Affine, Sums};
use opdock_sdk::{DType, Tensor};

/// `value` as a tensor of the statistics' type would hold it.
pub fn rounded(statistics: DType, value: f64) -> f64 {
    if statistics == DType::F32 { value as f32 as f64 } else { value }
}

/// Rounding can leave a variance just below 0. Unlike `max`, this keeps a NaN.
fn not_negative(value: f64) -> f64 {
    if value < 0.0 { 0.0 } else { value }
}

/// Of one channel over some elements. The mean is `origin + offset`, which holds more digits than either.
#[derive(Clone, Copy, Default)]
pub struct Moments {
    pub count: f64,
    pub origin: f64,
    pub offset: f64,
    /// The sum of squared distances from the mean.
    pub m2: f64,
}

impl Moments {
    pub fn from_sums(sums: Sums, count: usize) -> Self {
        let count = count as f64;
        let offset = sums.linear / count.max(1.0);
        Self { count, origin: sums.center, offset, m2: not_negative(sums.quadratic - sums.linear * offset) }
    }

    pub fn from_invstd(count: f64, mean: f64, invstd: f64, eps: f64) -> Self {
        Self { count, origin: mean, offset: 0.0, m2: count * not_negative(1.0 / (invstd * invstd) - eps) }
    }

    /// As `batch_norm_moments` stores them: the origin is the rounded mean.
    pub fn rounded(self, statistics: DType) -> Self {
        let origin = rounded(statistics, self.mean());
        let offset = rounded(statistics, (self.origin - origin) + self.offset);
        Self { origin, offset, m2: rounded(statistics, self.m2), ..self }
    }

    /// Chan's update. Both sides have elements.
    pub fn merge(self, other: Self) -> Self {
        let count = self.count + other.count;
        let distance = (other.origin - self.origin) + (other.offset - self.offset);
        let step = distance * (other.count / count);
        let m2 = self.m2 + other.m2 + distance * step * self.count;
        Self { count, origin: self.origin, offset: self.offset + step, m2 }
    }

    pub fn mean(self) -> f64 {
        self.origin + self.offset
    }

    pub fn invstd(self, eps: f64) -> f64 {
        if self.count == 0.0 { 0.0 } else { 1.0 / (self.m2 / self.count + eps).sqrt() }
    }
}

/// Where the moments of the whole batch go.
pub struct Outcome<'a> {
    pub mean: &'a Tensor,
    pub invstd: &'a Tensor,
    pub running_mean: Option<&'a Tensor>,
    pub running_var: Option<&'a Tensor>,
    pub momentum: f64,
    pub eps: f64,
}

impl Outcome<'_> {
    pub fn write(&self, channel: usize, moments: Moments) {
        set(self.mean, [channel], moments.mean());
        set(self.invstd, [channel], moments.invstd(self.eps));
        let update = |running: &Tensor, new: f64| {
            set(running, [channel], (1.0 - self.momentum) * get(running, [channel]) + self.momentum * new);
        };
        if let Some(running_mean) = self.running_mean.filter(|_| moments.count > 0.0) {
            update(running_mean, moments.mean());
        }
        if let Some(running_var) = self.running_var.filter(|_| moments.count > 1.0) {
            update(running_var, moments.m2 / (moments.count - 1.0));
        }
    }
}

/// What scales a channel, in both directions.
pub struct Normalizer<'a> {
    pub mean: &'a Tensor,
    pub invstd: &'a Tensor,
    pub weight: Option<&'a Tensor>,
}

impl Normalizer<'_> {
    pub fn forward(&self, channel: usize, bias: Option<&Tensor>) -> Affine {
        Affine {
            center: get(self.mean, [channel]),
            scale: self.weight.map_or(1.0, |weight| get(weight, [channel])) * get(self.invstd, [channel]),
            shift: bias.map_or(0.0, |bias| get(bias, [channel])),
            gradient_scale: 0.0,
        }
    }

    /// From the sums over all `count` elements of the channel.
    pub fn backward(&self, channel: usize, sum_dy: f64, sum_dy_xmu: f64, count: i64) -> Affine {
        let Affine { center, scale, .. } = self.forward(channel, None);
        let invstd = get(self.invstd, [channel]);
        let per_element = -scale / count as f64;
        Affine {
            center,
            scale: per_element * invstd * invstd * sum_dy_xmu,
            shift: per_element * sum_dy,
            gradient_scale: scale,
        }
    }
}
