//! Each batch-norm operator's call on one rank of a layer.

use super::fusion::relu;
use super::layer::{Layer, Options};
use super::reference::{Channel, Part, Statistics, Sums, channel_of, channels};
use crate::client::DType;
use crate::harness::{Array, Expected, Requirement, Trial, round};

pub fn stats(trial: &mut Trial, layer: &Layer, rank: usize) {
    trial.input("input", &layer.inputs[rank]);
    mean_and_invstd(trial, layer, &layer.statistics(&layer.inputs));
}

pub fn moments(trial: &mut Trial, layer: &Layer, rank: usize) {
    trial.input("input", &layer.inputs[rank]);
    let statistics = layer.statistics(&layer.inputs);
    let rows: [fn(&Statistics) -> Expected; 3] = [|it| it.mean, lost_in_rounding, Statistics::m2];
    let expected = rows.into_iter().flat_map(|row| statistics.iter().map(row));
    trial.output("moments", layer.statistics_dtype, &[3, layer.channel_count()], expected);
    total_count(trial, layer);
}

fn lost_in_rounding(statistics: &Statistics) -> Expected {
    if statistics.mean.value.is_nan() { Expected::ANYTHING } else { Expected::within(0.0, statistics.mean.error()) }
}

pub fn gather_stats(trial: &mut Trial, layer: &Layer, _rank: usize) {
    let means = gathered(layer, |it| it.mean.value);
    let invstds = gathered(layer, |it| it.invstd(layer.eps).value);
    trial.input("means", &means);
    trial.input("invstds", &invstds);
    let statistics = merged(layer, |count, at| Part {
        count,
        mean: means.values[at],
        variance: invstds.values[at].powi(-2) - layer.eps,
    });
    merge(trial, layer, &statistics.iter().map(|it| it.through_invstd(layer.eps)).collect::<Vec<_>>());
}

pub fn merge_moments(trial: &mut Trial, layer: &Layer, _rank: usize) {
    let rounded = gathered(layer, |it| it.mean.value).values;
    let lost = gathered(layer, |it| it.mean.value - round(layer.statistics_dtype, it.mean.value)).values;
    let m2 = gathered(layer, |it| it.m2().value * layer.repeats as f64).values;
    let channels = layer.channel_count() as usize;
    let mut moments = Vec::new();
    for rank in 0..layer.inputs.len() {
        for row in [&rounded, &lost, &m2] {
            moments.extend(&row[rank * channels..][..channels]);
        }
    }
    let shape = [layer.inputs.len() as i64, 3, layer.channel_count()];
    trial.input("moments", &Array::new(layer.statistics_dtype, &shape, moments));
    let part = |count, at: usize| Part { count, mean: rounded[at] + lost[at], variance: m2[at] / count as f64 };
    merge(trial, layer, &merged(layer, part));
    total_count(trial, layer);
}

/// `[ranks, C]` of a figure. An empty rank holds NaN, since a merge must skip it.
fn gathered(layer: &Layer, figure: impl Fn(&Statistics) -> f64) -> Array {
    let statistics = layer.inputs.chunks(1).flat_map(|input| layer.statistics(input));
    let values = statistics.map(|it| if it.count == 0 { f64::NAN } else { figure(&it) });
    Array::new(layer.statistics_dtype, &[layer.inputs.len() as i64, layer.channel_count()], values)
}

/// `part` takes a rank's count and a position in `[ranks, C]`.
fn merged(layer: &Layer, part: impl Fn(usize, usize) -> Part) -> Vec<Statistics> {
    let counts = layer.counts();
    let channels = layer.channel_count() as usize;
    let merge_channel = |channel| {
        let parts = counts.iter().enumerate().map(|(rank, &count)| part(count, rank * channels + channel));
        Statistics::merge(&parts.collect::<Vec<_>>(), layer.precision)
    };
    (0..channels).map(merge_channel).collect()
}

fn merge(trial: &mut Trial, layer: &Layer, statistics: &[Statistics]) {
    trial.input("counts", &Array::vector(DType::I64, layer.counts().into_iter().map(|count| count as f64)));
    mean_and_invstd(trial, layer, statistics);
    running(trial, layer, statistics);
}

pub fn elemt(trial: &mut Trial, layer: &Layer, rank: usize) {
    trial.input("input", &layer.inputs[rank]);
    let normalizers = saved_inputs(trial, layer);
    normalize(trial, layer, rank, &normalizers);
}

pub fn forward(trial: &mut Trial, layer: &Layer, rank: usize) {
    let statistics = layer.statistics(&layer.inputs);
    trial.input("input", &layer.inputs[rank]);
    mean_and_invstd(trial, layer, &statistics);
    normalize(trial, layer, rank, &layer.normalizers());
    total_count(trial, layer);
    running(trial, layer, &statistics);
}

pub fn backward_reduce(trial: &mut Trial, layer: &Layer, rank: usize) {
    let normalizers = gradient_inputs(trial, layer, rank);
    let sums = sums(layer, &normalizers, rank..rank + 1);
    if layer.options != Options::Alternate {
        trial.output("sum_dy", layer.statistics_dtype, &[layer.channel_count()], sums.iter().map(|sums| sums.dy));
        trial.output(
            "sum_dy_xmu",
            layer.statistics_dtype,
            &[layer.channel_count()],
            sums.iter().map(|sums| sums.dy_xmu),
        );
    }
    parameter_gradients(trial, layer, &normalizers, &sums);
}

pub fn backward_elemt(trial: &mut Trial, layer: &Layer, rank: usize) {
    let normalizers = gradient_inputs(trial, layer, rank);
    let saved = |sums: Sums| Sums { dy: layer.saved(sums.dy), dy_xmu: layer.saved(sums.dy_xmu) };
    let sums: Vec<_> = sums(layer, &normalizers, rank..rank + 1).into_iter().map(saved).collect();
    // As if two more ranks had taken part, one of them empty.
    let counts = [layer.counts()[rank], 0, 5];
    if layer.fusions.is_empty() || layer.options != Options::Alternate {
        grad_input(trial, layer, rank, &normalizers, &sums, counts.iter().sum());
    }
    grad_residual(trial, layer, rank);
    trial.optional_input("weight", &layer.weight);
    trial.input("sum_dy", &layer.statistic_array(sums.iter().map(|sums| sums.dy)));
    trial.input("sum_dy_xmu", &layer.statistic_array(sums.iter().map(|sums| sums.dy_xmu)));
    trial.input("counts", &Array::vector(DType::I64, counts.map(|count| count as f64)));
}

pub fn backward(trial: &mut Trial, layer: &Layer, rank: usize) {
    let normalizers = gradient_inputs(trial, layer, rank);
    let count = layer.counts().iter().sum();
    if layer.options != Options::Alternate {
        grad_input(trial, layer, rank, &normalizers, &sums(layer, &normalizers, 0..layer.inputs.len()), count);
    }
    grad_residual(trial, layer, rank);
    trial.optional_input("weight", &layer.weight);
    trial.input("count", &Array::vector(DType::I64, [count as f64]));
    parameter_gradients(trial, layer, &normalizers, &sums(layer, &normalizers, rank..rank + 1));
}

fn mean_and_invstd(trial: &mut Trial, layer: &Layer, statistics: &[Statistics]) {
    let dtype = layer.statistics_dtype;
    let shape = [layer.channel_count()];
    trial.real("eps", layer.eps);
    trial.output("mean", dtype, &shape, statistics.iter().map(|it| it.mean));
    trial.output("invstd", dtype, &shape, statistics.iter().map(|it| it.invstd(layer.eps)));
}

fn total_count(trial: &mut Trial, layer: &Layer) {
    trial.output("count", DType::I64, &[1], [Expected::exactly(layer.counts().iter().sum::<usize>() as f64)]);
}

fn running(trial: &mut Trial, layer: &Layer, statistics: &[Statistics]) {
    trial.real("momentum", layer.momentum);
    let mut buffer = |name, array: &Option<Array>, update: fn(&Statistics, f64, f64) -> Expected| {
        let Some(array) = array else { return };
        let expected = statistics.iter().zip(&array.values).map(|(it, &old)| update(it, old, layer.momentum));
        trial.input(name, array).becomes(expected).citing(Requirement::Running);
    };
    buffer("running_mean", &layer.running_mean, Statistics::running_mean);
    buffer("running_var", &layer.running_var, Statistics::running_variance);
}

fn saved_inputs(trial: &mut Trial, layer: &Layer) -> Vec<Channel> {
    let saved = |it: Channel| Channel { mean: layer.saved(it.mean), invstd: layer.saved(it.invstd), ..it };
    let normalizers: Vec<_> = layer.normalizers().into_iter().map(saved).collect();
    trial.input("mean", &layer.statistic_array(normalizers.iter().map(|it| it.mean)));
    trial.input("invstd", &layer.statistic_array(normalizers.iter().map(|it| it.invstd)));
    normalizers
}

fn normalize(trial: &mut Trial, layer: &Layer, rank: usize, normalizers: &[Channel]) {
    let input = &layer.inputs[rank];
    let channel = channel_of(input);
    let expected = input.values.iter().enumerate().map(|(flat, &x)| normalizers[channel(flat)].output(x));
    let mut expected = Vec::from_iter(expected);
    if let Some(fusion) = layer.fusions.get(rank) {
        fusion.add_residual(trial, &mut expected, layer.precision);
        if layer.options != Options::Alternate {
            fusion.expect_mask(trial, &expected);
        }
        expected = expected.into_iter().map(relu).collect();
    }
    trial.output("output", input.dtype, &input.shape, expected).may_alias("input", 0);
    trial.optional_input("weight", &layer.weight);
    trial.optional_input("bias", &layer.bias);
}

fn gradient_inputs(trial: &mut Trial, layer: &Layer, rank: usize) -> Vec<Channel> {
    trial.input("input", &layer.inputs[rank]);
    if let Some(fusion) = layer.fusions.get(rank) {
        trial.input("grad_output", &fusion.grad_output);
        fusion.give_mask(trial);
    } else {
        trial.input("grad_output", &layer.grad_outputs[rank]);
    }
    saved_inputs(trial, layer)
}

fn grad_residual(trial: &mut Trial, layer: &Layer, rank: usize) {
    if layer.fusions.get(rank).is_some_and(|fusion| fusion.residual.is_some()) {
        let masked = &layer.grad_outputs[rank];
        trial.output(
            "grad_residual",
            masked.dtype,
            &masked.shape,
            masked.values.iter().copied().map(Expected::exactly),
        );
    }
}

fn sums(layer: &Layer, normalizers: &[Channel], ranks: std::ops::Range<usize>) -> Vec<Sums> {
    let dy = channels(&layer.grad_outputs[ranks.clone()]);
    let x = channels(&layer.inputs[ranks]);
    normalizers.iter().enumerate().map(|(channel, it)| it.sums(&dy[channel], &x[channel])).collect()
}

fn parameter_gradients(trial: &mut Trial, layer: &Layer, normalizers: &[Channel], sums: &[Sums]) {
    if let Some(weight) = &layer.weight {
        let expected = normalizers.iter().zip(sums).map(|(it, &sums)| it.grad_weight(sums));
        trial.output("grad_weight", weight.dtype, &weight.shape, expected);
    }
    if let Some(bias) = &layer.bias {
        trial.output("grad_bias", bias.dtype, &bias.shape, sums.iter().map(|sums| sums.dy));
    }
}

fn grad_input(trial: &mut Trial, layer: &Layer, rank: usize, normalizers: &[Channel], sums: &[Sums], count: usize) {
    let input = &layer.inputs[rank];
    let channel = channel_of(input);
    let expected = input.values.iter().enumerate().map(|(flat, &x)| {
        let dy = layer.grad_outputs[rank].values[flat];
        normalizers[channel(flat)].grad_input(dy, x, sums[channel(flat)], count)
    });
    trial.output("grad_input", input.dtype, &input.shape, expected).may_alias("grad_output", 0);
}
