//! A typical call of every built-in operator, and the bytes that it must move.

use crate::client::{Context, DType, Group, Layout, Op, Place, Result, Tensor, Value};
use indicatif::BinaryBytes;
use opdock::capi::{OPDOCK_TYPE_F64, OPDOCK_TYPE_TENSOR};
use opdock_sdk::abi::*;
use std::collections::HashSet;

const CHANNELS: i64 = 256;
const SIDE: i64 = 28;
const MERGED_RANKS: i64 = 8;

const TABLES: i64 = 8;
const WIDTH: i64 = 64;
const BAG: i64 = 20;

pub struct Setup {
    pub context: Context,
    /// Of the main tensor.
    pub bytes: i64,
    pub place: Place,
    pub group: Option<Group>,
}

type Build = Box<dyn Fn(&Setup) -> Result<Work>>;

pub struct Workload {
    pub name: String,
    pub op: &'static str,
    pub needs_group: bool,
    pub build: Build,
}

pub struct Work {
    pub values: Vec<(String, Value)>,
    pub bytes: usize,
    /// For people.
    pub size: String,
}

/// Those that need a group come last.
pub fn all() -> Vec<Workload> {
    let mut all = Vec::new();
    let mut add = |op, variant: String, needs_group, build| {
        all.push(Workload { name: format!("{op}/{variant}"), op, needs_group, build });
    };
    let layers = ["sync_batch_norm_forward", "sync_batch_norm_backward"];
    let pieces = ["batch_norm_stats", "batch_norm_moments", "batch_norm_elemt"];
    for op in pieces.into_iter().chain(["batch_norm_backward_reduce", "batch_norm_backward_elemt"]).chain(layers) {
        for dtype in [DType::F32, DType::BF16] {
            for (layout, last) in [("contiguous", false), ("channels_last", true)] {
                add(op, format!("{dtype}/{layout}"), false, boxed(move |setup| batch_norm(setup, op, dtype, last)));
            }
        }
    }
    for op in ["batch_norm_gather_stats_with_counts", "batch_norm_merge_moments"] {
        add(op, "f32".into(), false, boxed(move |setup| batch_norm(setup, op, DType::F32, false)));
    }
    for op in
        ["embedding_bags_forward", "embedding_bags_backward", "embedding_bags_apply", "embedding_bags_backward_apply"]
    {
        for dtype in [DType::F32, DType::F16] {
            add(op, dtype.to_string(), false, boxed(move |setup| embedding(setup, op, dtype)));
        }
    }
    for op in layers {
        add(op, "f32/ranks".into(), true, boxed(move |setup| batch_norm(setup, op, DType::F32, false)));
    }
    for op in ["all_reduce", "reduce", "reduce_scatter", "broadcast", "all_gather", "all_to_all", "send_receive"] {
        add(op, "f32/small".into(), true, boxed(move |setup| collective(setup, op, 4096)));
        add(op, "f32/large".into(), true, boxed(move |setup| collective(setup, op, setup.bytes)));
    }
    add("barrier", "ranks".into(), true, boxed(|setup| collective(setup, "barrier", 0)));
    all
}

fn boxed(build: impl Fn(&Setup) -> Result<Work> + 'static) -> Build {
    Box::new(build)
}

impl Setup {
    fn work(&self, size: String) -> Work {
        let values = self.group.iter().map(|group| ("group".into(), Value::Group(group.clone())));
        Work { values: values.collect(), bytes: 0, size }
    }

    /// Values from 0.5 to 1.5 suit any float argument.
    fn floats(&self, dtype: DType, shape: &[i64]) -> Result<Tensor> {
        let mut random = fastrand::Rng::with_seed(0);
        Tensor::of_values(&self.context, dtype, shape, &[(); 1021].map(|()| 0.5 + random.f64()))
    }

    fn integers(&self, values: &[i64]) -> Result<Tensor> {
        let values: Vec<_> = values.iter().map(|&value| value as f64).collect();
        Tensor::of_values(&self.context, DType::I64, &[values.len() as i64], &values)
    }
}

impl Work {
    /// An argument whose bytes the caller counts, if it has any.
    fn value(&mut self, name: &str, value: Value) {
        self.values.push((name.into(), value));
    }

    /// An argument that is read or written whole.
    fn tensor(&mut self, name: &str, tensor: Tensor) {
        self.bytes += tensor.layout().extent().map_or(0, |extent| extent.len());
        self.value(name, Value::Tensor(tensor));
    }
}

/// An argument's name means the same in every batch-norm operator, so the schema is enough to fill in a call.
fn batch_norm(setup: &Setup, op: &str, dtype: DType, channels_last: bool) -> Result<Work> {
    let row = CHANNELS * SIDE * SIDE;
    let shape = [(setup.bytes / (row * dtype.size() as i64)).max(1), CHANNELS, SIDE, SIDE];
    let mut layout = Layout::row_major(dtype, &shape);
    if channels_last {
        layout.strides = vec![row, 1, SIDE * CHANNELS, CHANNELS];
    }
    let (arguments, count) = (Op::find(op)?.arguments, shape[0] * SIDE * SIDE);
    let merges = !arguments.iter().any(|argument| argument.name == "input");
    let mut work = setup.work(if merges { format!("[{MERGED_RANKS}, {CHANNELS}]") } else { format!("{shape:?}") });
    for argument in arguments {
        let tensor = match (argument.name.as_str(), argument.value_type) {
            ("input" | "output" | "grad_output" | "grad_input", _) => {
                Tensor::new(setup.floats(dtype, &shape)?.buffer().clone(), layout.clone())
            }
            ("means" | "invstds", _) => setup.floats(DType::F32, &[MERGED_RANKS, CHANNELS]),
            ("moments", _) => setup.floats(DType::F32, &[MERGED_RANKS, 3, CHANNELS][usize::from(!merges)..]),
            ("counts", _) => setup.integers(&[count; MERGED_RANKS as usize]),
            ("count", _) => setup.integers(&[count]),
            (_, OPDOCK_TYPE_TENSOR) => setup.floats(DType::F32, &[CHANNELS]),
            (name, OPDOCK_TYPE_F64) => {
                work.value(name, Value::Real(if name == "eps" { 1e-5 } else { 0.1 }));
                continue;
            }
            _ => continue,
        };
        work.tensor(&argument.name, tensor?);
    }
    Ok(work)
}

/// Uniform look-ups of `setup.bytes` of rows, in tables that hold four times as much, with sum pooling and SGD.
fn embedding(setup: &Setup, op: &str, dtype: DType) -> Result<Work> {
    let row_bytes = WIDTH * dtype.size() as i64;
    let rows = 4 * setup.bytes / row_bytes / TABLES;
    let (batch, mut random) = (rows / 4 / BAG, fastrand::Rng::with_seed(0));
    let indices: Vec<Vec<i64>> = (0..TABLES).map(|_| (0..batch * BAG).map(|_| random.i64(0..rows)).collect()).collect();
    let distinct = indices.iter().map(|rows| HashSet::<_>::from_iter(rows).len()).sum::<usize>();
    let each_table = |make: &dyn Fn(&[i64]) -> Result<Tensor>| {
        indices.iter().map(|rows| make(rows)).collect::<Result<_>>().map(Value::Tensors)
    };
    let mut work = setup.work(format!("{} look-ups", TABLES * batch * BAG));
    work.value("weights", each_table(&|_| setup.floats(dtype, &[rows, WIDTH]))?);
    if op == "embedding_bags_apply" {
        work.value("rows", each_table(&|rows| setup.integers(rows))?);
        work.value("gradients", each_table(&|_| setup.floats(DType::F32, &[batch * BAG, WIDTH]))?);
        work.bytes += (TABLES * batch * BAG * (8 + 4 * WIDTH)) as usize;
    } else {
        work.tensor("indices", setup.integers(&indices.concat())?);
        work.tensor("offsets", setup.integers(&Vec::from_iter((0..=TABLES * batch).map(|bag| bag * BAG)))?);
        let pooled = if op == "embedding_bags_forward" { "output" } else { "grad_output" };
        work.tensor(pooled, setup.floats(DType::F32, &[batch, TABLES * WIDTH])?);
    }
    let bytes_per_row = match op {
        "embedding_bags_forward" => row_bytes,
        "embedding_bags_backward" => {
            work.tensor("row_counts", Tensor::empty(&Context::host()?, DType::I64, &[TABLES])?);
            8 + 4 * WIDTH
        }
        _ => {
            work.value("learning_rate", Value::Real(1e-6));
            2 * row_bytes
        }
    };
    work.bytes += distinct * bytes_per_row as usize;
    Ok(work)
}

/// The first rank is the root, and its bytes are those counted.
fn collective(setup: &Setup, op: &str, bytes: i64) -> Result<Work> {
    let (rank, ranks) = (setup.place.rank as i64, setup.place.ranks as i64);
    let (part, mut work) =
        (bytes / 4 / ranks, setup.work(format!("{:.0} on {ranks} ranks", BinaryBytes(bytes as u64))));
    let parts = |count: i64| setup.floats(DType::F32, &[count * part]);
    match op {
        "barrier" => work.size = format!("{ranks} ranks"),
        "broadcast" => work.tensor("data", parts(ranks)?),
        "send_receive" => {
            work.value("sends", Value::Tensors(vec![parts(ranks)?]));
            work.value("send_peers", Value::Integers(vec![(rank + 1) % ranks]));
            work.value("receives", Value::Tensors(vec![parts(ranks)?]));
            work.value("receive_peers", Value::Integers(vec![(rank + ranks - 1) % ranks]));
            work.bytes = (2 * 4 * ranks * part) as usize;
        }
        _ => {
            work.tensor("input", parts(if op == "all_gather" { 1 } else { ranks })?);
            work.tensor("output", parts(if op == "reduce_scatter" { 1 } else { ranks })?);
        }
    }
    if op.contains("reduce") {
        work.value("reduction", Value::Integer(OPDOCK_REDUCE_SUM));
    }
    Ok(work)
}

#[test]
fn every_built_in_operator_is_measured() {
    for op in Op::all().unwrap().iter().filter(|op| op.is_built_in()) {
        assert!(all().iter().any(|workload| workload.op == op.name), "`opdock bench` has no case for {}", op.name);
    }
}
