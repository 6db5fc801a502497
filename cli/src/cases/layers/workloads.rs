//! The layers in shapes from a ResNet and a GPT. The batch sets the size.

use super::convolution::{self, Convolution};
use super::norm::{self, Runs};
use super::pool::{self, Pool};
use super::shared::count;
use crate::client::{DType, Result, Tensor, Value};
use crate::harness::{Setup, Suite, Work};
use opdock_sdk::ops::OPDOCK_ATTENTION_CAUSAL;

type Build = fn(&Setup, &str) -> Result<Work>;

pub fn add(suite: &mut Suite) {
    let families: [(&[&'static str], &str, Build); 5] = [
        (&convolution::OPERATORS.map(|(op, _)| op), "3x3", convolve),
        (&pool::OPERATORS, "3x3", pool),
        (&["softmax", "softmax_backward"], "rows", softmax),
        (&norm::OPERATORS, "contiguous", normalize),
        (&["attention", "attention_backward"], "causal", attend),
    ];
    for (ops, name, build) in families {
        for &op in ops {
            suite.add_workload(format!("{op}/f32/{name}"), move |setup| build(setup, op));
        }
    }
}

/// The shape of as many items as fill a share of the setup's bytes, and at least one.
fn batch_of(setup: &Setup, share: i64, item: &[i64]) -> Vec<i64> {
    [&[(setup.bytes / share / 4 / count(item) as i64).max(1)], item].concat()
}

fn add_floats(work: &mut Work, setup: &Setup, names: &[&str], shape: &[i64]) -> Result {
    names.iter().try_for_each(|name| setup.floats(DType::F32, shape).map(|tensor| work.tensor(name, tensor)))
}

fn convolve(setup: &Setup, op: &str) -> Result<Work> {
    // Arithmetic bounds its time, so it needs less data than the others to be measured.
    let layer = Convolution::new(&batch_of(setup, 16, &[64, 14, 14]), &[64, 64, 3, 3]);
    let shapes = layer.shapes();
    let mut work = setup.work(format!("{:?} * {:?}", shapes[0], shapes[1]));
    let (_, names) = convolution::OPERATORS.iter().find(|(name, _)| *name == op).expect("it is of this family");
    for (name, shape) in names.iter().zip(&shapes) {
        add_floats(&mut work, setup, &[name], shape)?;
    }
    layer.numbers().into_iter().for_each(|(name, value)| work.value(name, value));
    work.operations = Some((2 * count(&shapes[2]) * count(&shapes[1][1..])) as u64);
    Ok(work)
}

fn pool(setup: &Setup, op: &str) -> Result<Work> {
    let layer = Pool::overlapping(&batch_of(setup, 1, &[16, 64, 64]), &[32, 32]);
    let mut work = setup.work(format!("{:?}", layer.input));
    let [input, output] = if op.ends_with("backward") { ["grad_input", "grad_output"] } else { ["input", "output"] };
    add_floats(&mut work, setup, &[input], &layer.input)?;
    add_floats(&mut work, setup, &[output], &layer.output)?;
    if op.starts_with("max") {
        let mut random = fastrand::Rng::with_seed(0);
        let plane = Vec::from_iter(std::iter::repeat_with(|| random.f64()).take(count(&layer.input[2..])));
        let positions = Vec::from_iter(layer.positions(&plane).into_iter().map(|at| at as f64));
        work.tensor("positions", Tensor::of_values(&setup.context, DType::I64, &layer.output, &positions)?);
    }
    layer.numbers(op).into_iter().for_each(|(name, value)| work.value(name, value));
    Ok(work)
}

fn softmax(setup: &Setup, op: &str) -> Result<Work> {
    let shape = batch_of(setup, 1, &[1024]);
    let mut work = setup.work(format!("{shape:?}"));
    let names: &[_] = if op == "softmax" { &["input", "output"] } else { &["grad_output", "output", "grad_input"] };
    add_floats(&mut work, setup, names, &shape)?;
    work.value("dimension", Value::Integer(1));
    Ok(work)
}

fn normalize(setup: &Setup, op: &str) -> Result<Work> {
    let shape = batch_of(setup, 1, &[64, 768]);
    let runs = Runs::new(op, &shape, 32);
    let mut work = setup.work(format!("{shape:?}"));
    let (data, parameters): (&[_], &[_]) = if op.ends_with("backward") {
        (&["grad_output", "input", "grad_input"], &["weight", "grad_weight", "grad_bias"])
    } else {
        work.value("eps", Value::Real(1e-5));
        (&["input", "output"], &["weight", "bias"])
    };
    add_floats(&mut work, setup, data, &shape)?;
    add_floats(&mut work, setup, &parameters[..parameters.len() - usize::from(!runs.has_mean())], &runs.parameters)?;
    add_floats(&mut work, setup, runs.names, &runs.statistics)?;
    Ok(work)
}

fn attend(setup: &Setup, op: &str) -> Result<Work> {
    let (length, width) = (256, 64);
    let shape = batch_of(setup, 16, &[1, length, width]);
    let mut work = setup.work(format!("{shape:?}"));
    add_floats(&mut work, setup, &["query", "key", "value", "output"], &shape)?;
    // About what the forward call would save for these values.
    work.tensor("log_sum_exp", Tensor::of_values(&setup.context, DType::F32, &shape[..3], &[13.0])?);
    let is_backward = op.ends_with("backward");
    if is_backward {
        add_floats(&mut work, setup, &["grad_output", "grad_query", "grad_key", "grad_value"], &shape)?;
    }
    work.value("scale", Value::Real(0.125));
    work.value("flags", Value::Integer(OPDOCK_ATTENTION_CAUSAL));
    // Each product needs only the scores that the mask leaves.
    work.operations = Some(if is_backward { 5 } else { 2 } * (count(&shape) * (length as usize + 1)) as u64);
    Ok(work)
}
