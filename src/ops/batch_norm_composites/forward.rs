//! One rank's statistics, and normalising with them.

use super::channels::{Data, not_negative};
use super::mask::Flags;
use super::parameter::Parameter;
use opdock_sdk::compose::{Array, Combine, Pass, fill};
use opdock_sdk::ops::*;
use opdock_sdk::program::{Expr, Number};
use opdock_sdk::{Call, Output, Result};

/// The centre is the mean of at least this share of a channel. So its squared distance from the true mean is less than
/// this many variances, which bounds what cancels in `squares - sum^2 / count`, whatever the data.
const SAMPLE_ONE_IN: i64 = 8;

/// The mean of a sample of each channel, held as its distance from the first element. That is exact for a constant.
struct Centre<'a> {
    first: Array<'a>,
    distance: Array<'a>,
}

impl<'a> Centre<'a> {
    fn find(call: &'a Call, data: &Data<'a>, distance: Array<'a>) -> Result<Self> {
        let dims = data.batch_dims();
        let first = dims.iter().rev().fold(data.values.clone(), |array, &dim| array.select(dim, 0));
        let long_dims = dims.iter().copied().filter(|&dim| data.values.size(dim) >= SAMPLE_ONE_IN);
        let sample = Data::new(match long_dims.max_by_key(|&dim| data.values.strides()[dim].abs()) {
            Some(dim) => data.values.narrow(dim, 0, (data.values.size(dim) + SAMPLE_ONE_IN - 1) / SAMPLE_ONE_IN),
            None => data.values.clone(),
        });
        let pass = Pass::new(call);
        let share = pass.real(data.number(), (sample.count as f64).recip());
        pass.store(&data.align(&distance), (pass.load(&sample.values) - pass.load(&data.align(&first))) * share);
        pass.reduce(Combine::Sum, &dims)?;
        Ok(Self { first, distance })
    }

    fn load<'p>(&self, pass: &'p Pass<'a>, shaped: impl Fn(&Array<'a>) -> Array<'a>) -> Expr<'p> {
        pass.load(&shaped(&self.first)) + pass.load(&shaped(&self.distance))
    }
}

/// Reads data that is not empty, and runs a pass over the channels in which `store` is given the three moments.
fn with_moments<'a>(call: &'a Call, data: &Data<'a>, store: impl for<'p> Fn(&'p Pass<'a>, [Expr<'p>; 3])) -> Result {
    let [to_centre, sum, squares] = data.scratch_statistics(call)?;
    let centre = Centre::find(call, data, to_centre)?;

    let pass = Pass::new(call);
    let distance = pass.load(&data.values) - centre.load(&pass, |array| data.align(array));
    pass.store(&data.align(&sum), distance);
    pass.store(&data.align(&squares), distance * distance);
    pass.reduce(Combine::Sum, &data.batch_dims())?;

    let pass = Pass::new(call);
    let centre = centre.load(&pass, Array::clone);
    let sum = pass.load(&sum);
    let offset = sum / pass.integer(data.number(), data.count);
    let mean = centre + offset;
    // Knuth's two-sum, which is exact whichever term is the larger.
    let offset_kept = mean - centre;
    let lost = (centre - (mean - offset_kept)) + (offset - offset_kept);
    store(&pass, [mean, lost, not_negative(pass.load(&squares) - sum * offset)]);
    pass.map()
}

pub fn stats(call: &Call, args: &opdock_batch_norm_stats_args) -> Result {
    let data = Data::of(args.input);
    let [means, invstds] = [args.mean, args.invstd].map(Array::of_output);
    if data.count == 0 {
        fill(call, &means, 0.0)?;
        return fill(call, &invstds, 0.0);
    }
    with_moments(call, &data, |pass, [mean, _, m2]| {
        let variance = m2 / pass.integer(data.number(), data.count);
        pass.store(&means, mean);
        pass.store(&invstds, 1.0 / (variance + pass.real(data.number(), args.eps)).sqrt());
    })
}

pub fn moments(call: &Call, args: &opdock_batch_norm_moments_args) -> Result {
    let data = Data::of(args.input);
    if data.count == 0 {
        fill(call, &Array::of_output(args.moments), 0.0)?;
    } else {
        with_moments(call, &data, |pass, moments| store_moments(pass, args.moments, moments))?;
    }
    write_count(call, args.count, data.count)
}

pub fn store_moments<'a>(pass: &Pass<'a>, output: &'a Output, moments: [Expr; 3]) {
    for (row, moment) in (0..).zip(moments) {
        pass.store(&Array::of_output(output).select(0, row), moment);
    }
}

pub fn write_count(call: &Call, output: &Output, count: i64) -> Result {
    let pass = Pass::new(call);
    pass.store(&Array::of_output(output), pass.integer(Number::I64, count));
    pass.map()
}

/// Runs a pass over the data, in which `store` is given the normalised value.
fn with_normalised<'a>(
    call: &'a Call,
    args: &opdock_batch_norm_elemt_args<'a>,
    store: impl for<'p> Fn(&'p Pass<'a>, Expr<'p>),
) -> Result {
    let data = Data::of(args.input);
    let floats = |tensor| Parameter::new(Array::of(tensor), data.number()).floats(call);
    let weight = args.weight.map(floats).transpose()?;
    let bias = args.bias.map(floats).transpose()?;

    let pass = Pass::new(call);
    let load = |per_channel| data.load_per_channel(&pass, &per_channel);
    let mut scale = load(Array::of(args.invstd));
    if let Some(weight) = weight {
        scale = scale * load(weight);
    }
    let mut output = (pass.load(&data.values) - load(Array::of(args.mean))) * scale;
    if let Some(bias) = bias {
        output = output + load(bias);
    }
    store(&pass, output);
    pass.map()
}

pub fn elemt(call: &Call, args: &opdock_batch_norm_elemt_args) -> Result {
    with_normalised(call, args, |pass, normalised| pass.store(&Array::of_output(args.output), normalised))
}

pub fn fused_elemt(call: &Call, args: &opdock_fused_batch_norm_elemt_args) -> Result {
    if args.input.is_empty() {
        return Ok(());
    }
    let flags = args.mask.map(|mask| Flags::new(call, args.input, mask)).transpose()?;
    with_normalised(call, &args.unfused(), |pass, normalised| {
        let sum = args.residual.map_or(normalised, |residual| normalised + pass.load(&Array::of(residual)));
        let is_kept = !sum.less_equal(0.0);
        pass.store(&Array::of_output(args.output), is_kept.select(sum, 0.0));
        if let Some(flags) = &flags {
            pass.store(&flags.of_elements, is_kept);
        }
    })?;
    let (Some(flags), Some(mask)) = (flags, args.mask) else { return Ok(()) };
    flags.pack(call, &Array::of_output(mask))
}
