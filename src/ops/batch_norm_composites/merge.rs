//! The statistics of the whole batch, from those of each rank.

use super::channels::{not_negative, total_count};
use super::parameter::Parameter;
use opdock_sdk::compose::{Array, Combine, Pass, copy, fill, gather};
use opdock_sdk::ops::*;
use opdock_sdk::program::Expr;
use opdock_sdk::{Call, DType, Output, Result};

/// The statistics of some parts of a batch. Each is `[parts, C]`, and may hold anything for an empty part.
struct Parts<'a> {
    /// `[parts, 1]`.
    counts: Array<'a>,
    means: Array<'a>,
    /// What must be added to `means`.
    corrections: Option<Array<'a>>,
    spread: Spread<'a>,
}

enum Spread<'a> {
    M2(Array<'a>),
    Invstd { invstds: Array<'a>, eps: f64 },
}

impl<'a> Parts<'a> {
    /// `mean` plus its correction.
    fn corrected<'p>(&self, pass: &'p Pass<'a>, mean: Expr<'p>) -> Expr<'p> {
        self.corrections.as_ref().map_or(mean, |corrections| mean + pass.load(corrections))
    }

    fn m2<'p>(&self, pass: &'p Pass<'a>, count: Expr<'p>) -> Expr<'p> {
        match &self.spread {
            Spread::M2(m2) => pass.load(m2),
            Spread::Invstd { invstds, eps } => {
                let deviation = 1.0 / pass.load(invstds);
                not_negative(deviation * deviation - pass.real(count.number(), *eps)) * count
            }
        }
    }

    /// All of them as one part. Distances are taken from the mean of the largest, so equal means merge exactly.
    fn merged(self, call: &'a Call) -> Result<Self> {
        if self.counts.size(0) == 1 {
            return Ok(self);
        }
        let number = self.means.number();
        let total = total_count(call, &self.counts.select(1, 0))?.unsqueeze(1);
        let rows = Array::scratch(call, number.dtype(), &[3, self.means.size(1)])?;
        let [origin, offset, m2] = [0, 1, 2].map(|row| rows.narrow(0, row, 1));
        if self.counts.is_empty() {
            fill(call, &rows, 0.0)?;
            return Ok(Self { counts: total, means: origin, corrections: Some(offset), spread: Spread::M2(m2) });
        }
        gather(call, &origin, &self.means.unsqueeze(1), &[&self.largest(call)?], 0)?;

        let pass = Pass::new(call);
        let count = pass.load(&self.counts).cast(number);
        let distance = self.corrected(&pass, pass.load(&self.means) - pass.load(&origin));
        pass.store(&offset, count.greater(0.0).select(distance * (count / pass.load(&total).cast(number)), 0.0));
        pass.reduce(Combine::Sum, &[0])?;

        let pass = Pass::new(call);
        let count = pass.load(&self.counts).cast(number);
        let distance = self.corrected(&pass, pass.load(&self.means) - pass.load(&origin)) - pass.load(&offset);
        pass.store(&m2, count.greater(0.0).select(self.m2(&pass, count) + distance * distance * count, 0.0));
        pass.reduce(Combine::Sum, &[0])?;
        Ok(Self { counts: total, means: origin, corrections: Some(offset), spread: Spread::M2(m2) })
    }

    /// The position of the part with the most elements, as `[1, 1]`.
    fn largest(&self, call: &'a Call) -> Result<Array<'a>> {
        let results = Array::scratch(call, DType::I64, &[2, 1])?;
        let position = results.narrow(0, 1, 1);
        let pass = Pass::new(call);
        pass.store(&results.narrow(0, 0, 1), pass.load(&self.counts));
        pass.reduce_with_positions(Combine::Max, &[0], Some(&position))?;
        Ok(position)
    }
}

/// Where both operators put the whole batch's statistics, and the numbers that they compute those with.
struct MergeOutputs<'a> {
    momentum: f64,
    eps: f64,
    running_mean: Option<&'a Output>,
    running_var: Option<&'a Output>,
    mean: &'a Output,
    invstd: &'a Output,
}

impl<'a> MergeOutputs<'a> {
    fn write(&self, call: &'a Call, whole: &Parts<'a>) -> Result {
        let number = whole.means.number();
        let row = |output| Array::of_output(output).unsqueeze(0);
        let pass = Pass::new(call);
        let count = pass.load(&whole.counts).cast(number);
        let mean = whole.corrected(&pass, pass.load(&whole.means));
        let m2 = whole.m2(&pass, count);
        let invstd = 1.0 / (m2 / count + pass.real(number, self.eps)).sqrt();
        let has_any = count.greater(0.0);
        pass.store(&row(self.mean), has_any.select(mean, 0.0));
        pass.store(&row(self.invstd), has_any.select(invstd, 0.0));

        let updates = [(self.running_mean, has_any, mean), (self.running_var, count.greater(1.0), m2 / (count - 1.0))];
        for (running, is_updated, new) in updates {
            let Some(running) = running else { continue };
            let [kept, taken] = [1.0 - self.momentum, self.momentum].map(|share| pass.real(number, share));
            Parameter::new(row(running), number).update_if(&pass, is_updated, |old| old * kept + new * taken);
        }
        pass.map()
    }
}

pub fn gather_stats(call: &Call, args: &opdock_batch_norm_gather_stats_with_counts_args) -> Result {
    let opdock_batch_norm_gather_stats_with_counts_args {
        momentum, eps, running_mean, running_var, mean, invstd, ..
    } = *args;
    let ranks = Parts {
        counts: Array::of(args.counts).unsqueeze(1),
        means: Array::of(args.means),
        corrections: None,
        spread: Spread::Invstd { invstds: Array::of(args.invstds), eps },
    };
    MergeOutputs { momentum, eps, running_mean, running_var, mean, invstd }.write(call, &ranks.merged(call)?)
}

pub fn merge_moments(call: &Call, args: &opdock_batch_norm_merge_moments_args) -> Result {
    let opdock_batch_norm_merge_moments_args { momentum, eps, running_mean, running_var, mean, invstd, .. } = *args;
    let [means, corrections, m2] = [0, 1, 2].map(|moment| Array::of(args.moments).select(1, moment));
    let counts = Array::of(args.counts).unsqueeze(1);
    let whole = Parts { counts, means, corrections: Some(corrections), spread: Spread::M2(m2) }.merged(call)?;
    MergeOutputs { momentum, eps, running_mean, running_var, mean, invstd }.write(call, &whole)?;
    copy(call, &Array::of_output(args.count), &whole.counts.select(1, 0))
}
