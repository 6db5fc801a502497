//! Decides whether a device's results differ from the host's by more than rounding, and finds the worst element.

use super::snapshot::Snapshot;
use crate::op::Op;
use opdock_sdk::{DType, Result, ensure};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// The bits of a tolerance for all float dtypes; 0 leaves each its own.
static TOLERANCE: AtomicU64 = AtomicU64::new(0);

pub fn set_tolerance(tolerance: f64) -> Result {
    ensure!(tolerance.is_finite() && tolerance >= 0.0, "a tolerance is finite and not negative, got {tolerance}");
    TOLERANCE.store(tolerance.abs().to_bits(), Relaxed);
    Ok(())
}

fn tolerance(dtype: DType) -> f64 {
    match (TOLERANCE.load(Relaxed), dtype) {
        _ if !dtype.is_float() => 0.0,
        (0, DType::F64) => 1e-10,
        (0, DType::F32) => 1e-4,
        (0, DType::F16) => 2e-3,
        (0, _) => 1.6e-2,
        (bits, _) => f64::from_bits(bits),
    }
}

/// The mean and the root mean square of the finite values.
fn finite_moments(values: &[f64], centre: f64) -> (f64, f64) {
    let finite = values.iter().filter(|value| value.is_finite()).map(|value| value - centre);
    let (count, sum, squares) =
        finite.fold((0.0, 0.0, 0.0), |(n, sum, squares), x| (n + 1.0, sum + x, squares + x * x));
    (sum / f64::max(count, 1.0), (squares / f64::max(count, 1.0)).sqrt())
}

/// What rounding can leave of a sum over a call's first float input whose terms cancel.
#[derive(Clone, Copy, Default)]
pub struct Noise {
    per_term: f64,
    terms: usize,
}

impl Noise {
    pub fn of(inputs: &[Snapshot]) -> Self {
        let Some(input) = inputs.iter().find(|input| input.dtype.is_float()) else { return Self::default() };
        let (_, values) = input.numbers();
        let spread = finite_moments(&values, finite_moments(&values, 0.0).0).1;
        let rounding = if input.dtype == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() };
        Self { per_term: (16.0 * rounding * spread).min(f64::MAX), terms: values.len() }
    }

    fn floor(self, results: usize) -> f64 {
        self.per_term * (self.terms as f64 / results as f64).max(1.0).sqrt()
    }
}

/// Describes each result that differs, or gives `None` if all agree.
pub fn describe(op: &Op, expected: &[Snapshot], actual: &[Snapshot], noise: Noise) -> Option<String> {
    let find = |among: &'_ [Snapshot], name: &str| among.iter().position(|other| other.name == name);
    let extra = actual.iter().filter(|it| find(expected, &it.name).is_none());
    let findings = expected.iter().filter_map(|host| {
        let finding = match find(actual, &host.name).map(|index| &actual[index]) {
            None => Some("was not made".into()),
            Some(Snapshot { dtype, shape, .. }) if (dtype, shape) != (&host.dtype, &host.shape) => {
                Some(format!("is {dtype}{shape:?}, but the host's is {}{:?}", host.dtype, host.shape))
            }
            Some(device) => worst_element(op, host, device, noise),
        };
        finding.map(|finding| format!("'{}' {finding}", host.name))
    });
    let findings: Vec<_> = findings.chain(extra.map(|it| format!("'{}' was not made by the host", it.name))).collect();
    (!findings.is_empty()).then(|| findings.join("; "))
}

fn worst_element(op: &Op, host: &Snapshot, device: &Snapshot, noise: Noise) -> Option<String> {
    if host.bytes == device.bytes {
        return None;
    }
    let ((dtype, mut expected), (_, mut actual)) = (host.numbers(), device.numbers());
    // Each part of a tensor is judged on its own scale.
    let mut part_len = expected.len();
    if (op.name(), host.name.as_str()) == ("batch_norm_moments", "moments") {
        part_len /= 3;
        [&mut expected, &mut actual].into_iter().for_each(|moments| join_means(moments, part_len));
    }
    let (tolerance, floor) = (tolerance(dtype), noise.floor(part_len));
    let scales: Vec<f64> = expected.chunks(part_len).map(|part| finite_moments(part, 0.0).1).collect();
    let excess = |index: usize| {
        let (wanted, got) = (expected[index], actual[index]);
        if !dtype.is_float() {
            // Large integers are not all distinct as floats.
            let bytes = index * dtype.size()..(index + 1) * dtype.size();
            return if host.bytes[bytes.clone()] == device.bytes[bytes] { 0.0 } else { 2.0 + (got - wanted).abs() };
        }
        let subnormal_step = if dtype == DType::F16 { 2f64.powi(-24) } else { 0.0 };
        let allowed = tolerance * (wanted.abs() + scales[index / part_len]) + subnormal_step;
        match (got - wanted).abs() / allowed {
            _ if wanted == got
                || (wanted.is_nan() && got.is_nan())
                || (wanted.abs() <= floor && got.abs() <= floor) =>
            {
                0.0
            }
            ratio if ratio.is_nan() => f64::INFINITY,
            ratio => ratio,
        }
    };
    let differing: Vec<_> = (0..expected.len()).map(|index| (index, excess(index))).filter(|it| it.1 > 1.0).collect();
    let &(worst, _) = differing.iter().rev().max_by(|first, second| first.1.total_cmp(&second.1))?;
    Some(format!(
        "differs in {} of {} values; the worst is {} at {:?}, where the host has {}",
        differing.len(),
        expected.len(),
        show(actual[worst], dtype),
        position(worst * dtype.size() / host.dtype.size(), &host.shape),
        show(expected[worst], dtype),
    ))
}

/// Devices may split a mean into its high and low part as they like; only the sum counts.
fn join_means(moments: &mut [f64], channels: usize) {
    let (high, low) = moments[..2 * channels].split_at_mut(channels);
    high.iter_mut().zip(low).for_each(|(high, low)| *high += std::mem::take(low));
}

fn show(value: f64, dtype: DType) -> String {
    match dtype {
        DType::F64 => format!("{value:?}"),
        _ if dtype.is_float() => format!("{:?}", value as f32),
        _ => value.to_string(),
    }
}

fn position(mut index: usize, shape: &[i64]) -> Vec<usize> {
    let mut position = vec![0; shape.len()];
    for (coordinate, &size) in position.iter_mut().zip(shape).rev() {
        (*coordinate, index) = (index % size as usize, index / size as usize);
    }
    position
}
