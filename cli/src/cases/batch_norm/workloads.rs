//! What `opdock bench` times.

use super::fusion::Packing;
use crate::client::{DType, Layout, Op, Result, Tensor, Value};
use crate::harness::{Placement, Setup, Suite, Work};

const CHANNELS: i64 = 256;
const SIDE: i64 = 28;
const MERGED_RANKS: i64 = 8;

/// For an operator that passes over the data.
pub fn add(suite: &mut Suite, op: &'static str) {
    for dtype in [DType::F32, DType::BF16] {
        for placement in [Placement::Contiguous, Placement::ChannelsLast] {
            suite.add_workload(format!("{op}/{dtype}/{}", placement.name()), move |setup| {
                work(setup, op, dtype, placement)
            });
        }
    }
}

pub fn add_merge(suite: &mut Suite, op: &'static str) {
    suite.add_workload(format!("{op}/f32"), move |setup| work(setup, op, DType::F32, Placement::Contiguous));
}

pub fn add_on_ranks(suite: &mut Suite, op: &'static str) {
    let name = format!("{op}/f32/ranks");
    suite.add_workload_on_ranks(name, move |setup| work(setup, op, DType::F32, Placement::Contiguous));
}

/// An argument's name means the same in every batch-norm operator, so the schema is enough to fill in a call.
fn work(setup: &Setup, op: &str, dtype: DType, placement: Placement) -> Result<Work> {
    let row = CHANNELS * SIDE * SIDE;
    let shape = [(setup.bytes / (row * dtype.size() as i64)).max(1), CHANNELS, SIDE, SIDE];
    let count = shape[0] * SIDE * SIDE;
    let mut layout = Layout::row_major(dtype, &shape);
    if placement == Placement::ChannelsLast {
        layout.strides = vec![row, 1, SIDE * CHANNELS, CHANNELS];
    }
    let arguments = Op::find(op)?.arguments;
    let is_merge = !arguments.iter().any(|argument| argument.name == "input");
    let mut work = setup.work(if is_merge { format!("[{MERGED_RANKS}, {CHANNELS}]") } else { format!("{shape:?}") });
    for name in arguments.iter().map(|argument| argument.name.as_str()) {
        match name {
            "group" => {}
            "eps" => work.value(name, Value::Real(1e-5)),
            "momentum" => work.value(name, Value::Real(0.1)),
            "input" | "output" | "grad_output" | "grad_input" | "residual" | "grad_residual" => {
                work.tensor(name, Tensor::new(setup.floats(dtype, &shape)?.buffer().clone(), layout.clone())?)
            }
            "mask" => work.tensor(name, mask(setup, &shape, placement)?),
            "means" | "invstds" => work.tensor(name, setup.floats(DType::F32, &[MERGED_RANKS, CHANNELS])?),
            "moments" if is_merge => work.tensor(name, setup.floats(DType::F32, &[MERGED_RANKS, 3, CHANNELS])?),
            "moments" => work.tensor(name, setup.floats(DType::F32, &[3, CHANNELS])?),
            "counts" => work.tensor(name, setup.integers(&[count; MERGED_RANKS as usize])?),
            "count" => work.tensor(name, setup.integers(&[count])?),
            per_channel => work.tensor(per_channel, setup.floats(DType::F32, &[CHANNELS])?),
        }
    }
    Ok(work)
}

/// Random bits, with the packed dimension last in memory.
fn mask(setup: &Setup, data_shape: &[i64], placement: Placement) -> Result<Tensor> {
    let packing = Packing::suiting(placement, data_shape.len());
    let shape = packing.mask_shape(data_shape);
    let mut layout = Layout::row_major(DType::U8, &shape);
    if packing == Packing::Channels {
        layout.strides = vec![shape[1] * shape[2], 1, shape[1]];
    }
    let mut random = fastrand::Rng::with_seed(0);
    let bytes = Tensor::of_values(&setup.context, DType::U8, &shape, &[(); 1021].map(|()| f64::from(random.u8(..))))?;
    Tensor::new(bytes.buffer().clone(), layout)
}
