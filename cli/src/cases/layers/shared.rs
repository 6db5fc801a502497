//! What the layers' cases have in common.

use crate::client::DType;
use crate::harness::{Array, Expected, Placement, Precision, Sample, Suite, Sum, Trial};
use fastrand::Rng;

const LAYOUTS: [Placement; 2] = [Placement::Contiguous, Placement::ChannelsLast];

/// Some shapes and numbers, of which each operator of a family can make a call.
pub trait Layer: Clone + 'static {
    /// For the cases that every operator shares.
    fn sample(sample: Sample) -> Self;

    fn trial(&self, op: &'static str, dtype: DType, random: &mut Rng) -> Trial;
}

/// Adds each operator's shared cases, and a case for each of the `variants`, which a kernel may well decline.
pub fn add_family<L: Layer>(suite: &mut Suite, ops: &[&'static str], variants: &[(&str, Vec<L>)]) {
    for &op in ops {
        let make = move |sample: Sample, random: &mut Rng| L::sample(sample).trial(op, sample.dtype, random);
        suite.add_operator(op, &[DType::F32, DType::F16], make);
        for dtype in [DType::BF16, DType::F64] {
            suite.add(format!("{op}/{dtype}/contiguous"), move |session| {
                make(Sample::new(dtype), &mut session.random).run_all(session, LAYOUTS)?;
                make(Sample::new(dtype).with_round_sizes(), &mut session.random).run_all(session, LAYOUTS)
            });
        }
        for (name, layers) in variants {
            let layers = layers.clone();
            suite.add(format!("{op}/{name}"), move |session| {
                layers.iter().try_for_each(|it| it.trial(op, DType::F32, &mut session.random).run_all(session, LAYOUTS))
            });
        }
        suite.add_if_native(format!("{op}/repeatable"), make, Placement::Contiguous, move |session, dtype| {
            let trial = make(Sample::new(dtype).with_round_sizes(), &mut session.random);
            Ok(trial.run_repeatedly(session, Placement::Contiguous, 3)?)
        });
    }
}

/// From -1 to 1.
pub fn data(random: &mut Rng, dtype: DType, shape: &[i64]) -> Array {
    Array::uniform(random, dtype, shape, -1.0, 1.0)
}

pub fn count(shape: &[i64]) -> usize {
    shape.iter().product::<i64>() as usize
}

/// The elements of a tensor of `shape`, each the sum of the terms that name its row-major position.
pub fn sums(dtype: DType, shape: &[i64], terms: impl IntoIterator<Item = (usize, f64)>) -> Vec<Expected> {
    let mut sums = vec![Sum::default(); count(shape)];
    terms.into_iter().for_each(|(position, term)| sums[position].add(term));
    sums.into_iter().map(|sum| sum.computed_in(Precision::of(dtype))).collect()
}
