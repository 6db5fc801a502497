//! Decides whether a device's results differ from the host's by more than rounding, and finds the worst element.

use super::snapshot::{Numbers, Snapshot};
use crate::registry::Op;
use opdock_sdk::{DType, Float, Operator, Result, ensure, ops};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// The bits of a tolerance for all float dtypes; 0 leaves each its own.
static TOLERANCE: AtomicU64 = AtomicU64::new(0);

pub fn set_tolerance(tolerance: f64) -> Result {
    ensure!(tolerance.is_finite() && tolerance >= 0.0, "a tolerance is finite and not negative, got {tolerance}");
    TOLERANCE.store(tolerance.abs().to_bits(), Relaxed);
    Ok(())
}

fn tolerance(float: Float) -> f64 {
    let chosen = f64::from_bits(TOLERANCE.load(Relaxed));
    match float {
        _ if chosen != 0.0 => chosen,
        Float::F64 => 1e-10,
        Float::F32 => 1e-4,
        Float::F16 => 2e-3,
        Float::BF16 => 1.6e-2,
    }
}

/// The mean and the root mean square of the finite values.
fn finite_moments(values: impl Iterator<Item = f64>, centre: f64) -> (f64, f64) {
    let (mut count, mut sum, mut squares) = (0.0, 0.0, 0.0);
    for distance in values.filter(|value| value.is_finite()).map(|value| value - centre) {
        count += 1.0;
        sum += distance;
        squares += distance * distance;
    }
    let count = f64::max(count, 1.0);
    (sum / count, (squares / count).sqrt())
}

/// What rounding can leave of a sum over a call's first float input whose terms cancel. As in a product of matrices,
/// the second may magnify them.
#[derive(Clone, Copy, Default)]
pub struct Noise {
    per_term: f64,
    terms: usize,
}

impl Noise {
    pub fn of(inputs: &[Snapshot]) -> Self {
        let mut floats = inputs.iter().filter(|input| input.dtype.is_float());
        let Some(input) = floats.next() else { return Self::default() };
        let magnifier = floats.next().map_or(1.0, |second| {
            let numbers = second.numbers();
            finite_moments((0..numbers.len()).map(|index| numbers.at(index)), 0.0).1.max(1.0)
        });
        let numbers = input.numbers();
        let values = || (0..numbers.len()).map(|index| numbers.at(index));
        let spread = finite_moments(values(), finite_moments(values(), 0.0).0).1;
        let rounding = if input.dtype == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() };
        Self { per_term: (16.0 * rounding * spread * magnifier).min(f64::MAX), terms: numbers.len() }
    }

    fn floor(self, results: usize) -> f64 {
        self.per_term * (self.terms as f64 / results as f64).max(1.0).sqrt()
    }
}

/// Describes each result that differs, or gives `None` if all agree.
pub fn describe(op: &Op, expected: &[Snapshot], actual: &[Snapshot], noise: Noise) -> Option<String> {
    let mut findings = Vec::new();
    for host in expected {
        let finding = match actual.iter().find(|device| device.name == host.name) {
            None => Some("was not made".into()),
            Some(Snapshot { dtype, shape, .. }) if (dtype, shape) != (&host.dtype, &host.shape) => {
                Some(format!("is {dtype}{shape:?}, but the host's is {}{:?}", host.dtype, host.shape))
            }
            Some(device) if is_relu_mask(op, host) => differing_bits(host, device),
            Some(device) => worst_element(op, host, device, noise),
        };
        findings.extend(finding.map(|finding| format!("'{}' {finding}", host.name)));
    }
    for device in actual.iter().filter(|device| expected.iter().all(|host| host.name != device.name)) {
        findings.push(format!("'{}' was not made by the host", device.name));
    }
    (!findings.is_empty()).then(|| findings.join("; "))
}

fn is_relu_mask(op: &Op, result: &Snapshot) -> bool {
    result.name == "mask" && [ops::FusedBatchNormElemt::NAME, ops::FusedBatchNormForward::NAME].contains(&&*op.c_name)
}

/// Rounding decides the bit of a value next to 0. So the same share of bits may differ as of an f32's value, or one.
fn differing_bits(host: &Snapshot, device: &Snapshot) -> Option<String> {
    let count = 8 * host.bytes.len();
    let pairs = host.bytes.iter().zip(device.bytes.iter());
    let differing: u64 = pairs.map(|(host, device)| u64::from((host ^ device).count_ones())).sum();
    let allowed = (tolerance(Float::F32) * count as f64).ceil();
    (differing as f64 > allowed).then(|| format!("differs in {differing} of {count} bits"))
}

/// A result as it is judged: in equal parts, each on its own scale.
struct Judged<'a> {
    numbers: Numbers<'a>,
    part_len: usize,
    /// Whether the second part is what rounding lost from the first. Devices may split such a sum as they like.
    is_split: bool,
}

impl<'a> Judged<'a> {
    fn new(op: &Op, result: &'a Snapshot) -> Self {
        let is_split = *op.c_name == *ops::BatchNormMoments::NAME && result.name == "moments";
        let numbers = result.numbers();
        Self { numbers, part_len: numbers.len().div_ceil(if is_split { 3 } else { 1 }), is_split }
    }

    fn at(&self, index: usize) -> f64 {
        match (self.is_split, index / self.part_len) {
            (true, 0) => self.numbers.at(index) + self.numbers.at(index + self.part_len),
            (true, 1) => 0.0,
            _ => self.numbers.at(index),
        }
    }

    /// The root mean square of each part.
    fn scales(&self) -> Vec<f64> {
        let part = |start: usize| (start..self.numbers.len()).take(self.part_len).map(|index| self.at(index));
        (0..self.numbers.len()).step_by(self.part_len).map(|start| finite_moments(part(start), 0.0).1).collect()
    }
}

fn worst_element(op: &Op, host: &Snapshot, device: &Snapshot, noise: Noise) -> Option<String> {
    if host.bytes == device.bytes {
        return None;
    }
    let (expected, actual) = (Judged::new(op, host), Judged::new(op, device));
    let (dtype, count) = (expected.numbers.dtype, expected.numbers.len());
    let floor = noise.floor(expected.part_len);
    let scales = expected.scales();
    // How many times the allowed error an element is off by.
    let excess = |index: usize| {
        let (wanted, got) = (expected.at(index), actual.at(index));
        let Some(float) = Float::new(dtype) else {
            // Large integers are not all distinct as floats.
            let equal = expected.numbers.bytes_at(index) == actual.numbers.bytes_at(index);
            return if equal { 0.0 } else { 2.0 + (got - wanted).abs() };
        };
        let is_noise = (wanted.abs() <= floor && got.abs() <= floor) || (got - wanted).abs() <= floor / 4.0;
        if wanted == got || (wanted.is_nan() && got.is_nan()) || is_noise {
            return 0.0;
        }
        let subnormal_step = if dtype == DType::F16 { 2f64.powi(-24) } else { 0.0 };
        let allowed = tolerance(float) * (wanted.abs() + scales[index / expected.part_len]) + subnormal_step;
        let ratio = (got - wanted).abs() / allowed;
        if ratio.is_nan() { f64::INFINITY } else { ratio }
    };
    let (mut differing, mut worst, mut worst_excess) = (0, 0, 0.0);
    for (index, excess) in (0..count).map(excess).enumerate().filter(|&(_, excess)| excess > 1.0) {
        differing += 1;
        if excess > worst_excess {
            (worst, worst_excess) = (index, excess);
        }
    }
    if differing == 0 {
        return None;
    }
    Some(format!(
        "differs in {differing} of {count} values; the worst is {} at {:?}, where the host has {}",
        show(actual.at(worst), dtype),
        position(worst * dtype.size() / host.dtype.size(), &host.shape),
        show(expected.at(worst), dtype),
    ))
}

fn show(value: f64, dtype: DType) -> String {
    match Float::new(dtype) {
        Some(Float::F64) => format!("{value:?}"),
        Some(Float::F32 | Float::F16 | Float::BF16) => format!("{:?}", value as f32),
        None => value.to_string(),
    }
}

fn position(mut index: usize, shape: &[i64]) -> Vec<usize> {
    let mut position = vec![0; shape.len()];
    for (coordinate, &size) in position.iter_mut().zip(shape).rev() {
        (*coordinate, index) = (index % size as usize, index / size as usize);
    }
    position
}

#[test]
fn only_a_few_bits_of_a_mask_may_differ() {
    let mask = |first| Snapshot { name: "mask".into(), dtype: DType::U8, shape: vec![2], bytes: vec![first, 0] };
    assert_eq!(differing_bits(&mask(0), &mask(0b100)), None);
    assert_eq!(differing_bits(&mask(0), &mask(0b101)).as_deref(), Some("differs in 2 of 16 bits"));
}
