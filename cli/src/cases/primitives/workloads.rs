//! What `opdock bench` times.

use super::data::element_of;
use crate::client::{DType, Layout, Result, Tensor, Value};
use crate::harness::{Setup, Suite, Work};
use opdock_sdk::compose::Combine;
use opdock_sdk::program::{Builder, Expr};

/// Of a row of the tensors that `map`, `map_reduce`, `gather` and `scatter` work on.
const WIDTH: i64 = 1024;

#[derive(Clone, Copy)]
enum Second {
    Contiguous,
    Broadcast,
    Transposed,
}

pub fn add(suite: &mut Suite) {
    use DType::{BF16, F32};
    for (name, dtype, second) in [
        ("f32/contiguous", F32, Second::Contiguous),
        ("bf16/contiguous", BF16, Second::Contiguous),
        ("f32/broadcast", F32, Second::Broadcast),
        ("f32/transposed", F32, Second::Transposed),
    ] {
        suite.add_workload(format!("map/{name}"), move |setup| map(setup, dtype, second, |a, b| a + b));
    }
    suite.add_workload("map/f32/gelu", |setup| {
        map(setup, F32, Second::Broadcast, |x, bias| {
            let x = x + bias;
            0.5 * x * (1.0 + (x * std::f64::consts::FRAC_1_SQRT_2).erf())
        })
    });
    for (name, dtype, dimensions) in
        [("f32/all", F32, 0b11), ("f32/rows", F32, 0b10), ("f32/columns", F32, 0b01), ("bf16/rows", BF16, 0b10)]
    {
        suite.add_workload(format!("map_reduce/{name}"), move |setup| sum(setup, dtype, dimensions));
    }
    for (name, dtype, transposed) in [
        ("f32/square", F32, None),
        ("bf16/square", BF16, None),
        ("f32/a_transposed", F32, Some("a")),
        ("f32/b_transposed", F32, Some("b")),
    ] {
        suite.add_workload(format!("matmul/{name}"), move |setup| {
            let side = side(setup);
            matmul(setup, dtype, [1, side, side, side], transposed)
        });
    }
    suite.add_workload("matmul/f32/batched", |setup| matmul(setup, F32, [side(setup) / 16, 128, 64, 128], Some("b")));
    suite.add_workload("matmul/f32/one_row", |setup| matmul(setup, F32, [1, 1, WIDTH, rows(setup, F32)], Some("b")));
    for (name, width) in [("rows", 64), ("elements", 1)] {
        suite.add_workload(format!("gather/f32/{name}"), move |setup| indexing(setup, width, ["input", "output"]));
        suite.add_workload(format!("scatter/f32/{name}"), move |setup| {
            let mut work = indexing(setup, width, ["output", "input"])?;
            work.value("reduction", Value::Integer(Combine::Sum as i64));
            // The table's elements are read as well as written.
            work.bytes += setup.bytes as usize;
            Ok(work)
        });
    }
}

fn rows(setup: &Setup, dtype: DType) -> i64 {
    setup.bytes / dtype.size() as i64 / WIDTH
}

/// 1,024 at the default size. A product's time grows faster than its bytes.
fn side(setup: &Setup) -> i64 {
    (setup.bytes / 64).isqrt()
}

/// With its last two dimensions in each other's place in memory.
fn transpose(tensor: Tensor) -> Result<Tensor> {
    let Layout { shape, mut strides, .. } = tensor.layout().clone();
    let last = shape.len() - 1;
    (strides[last - 1], strides[last]) = (1, shape[last - 1]);
    Tensor::new(tensor.buffer().clone(), Layout { strides, ..tensor.layout().clone() })
}

fn map(setup: &Setup, dtype: DType, second: Second, body: for<'a> fn(Expr<'a>, Expr<'a>) -> Expr<'a>) -> Result<Work> {
    let shape = [rows(setup, dtype), WIDTH];
    let builder = Builder::default();
    let element = element_of(dtype);
    builder.store(0, element, body(builder.load(0, element), builder.load(1, element)));
    let second = match second {
        Second::Contiguous => setup.floats(dtype, &shape)?,
        Second::Broadcast => setup.floats(dtype, &[WIDTH])?,
        Second::Transposed => transpose(setup.floats(dtype, &shape)?)?,
    };
    let mut work = setup.work(format!("{shape:?}"));
    work.value("program", Value::Program(builder.finish()));
    work.tensors("inputs", vec![setup.floats(dtype, &shape)?, second]);
    work.tensors("outputs", vec![setup.floats(dtype, &shape)?]);
    Ok(work)
}

fn sum(setup: &Setup, dtype: DType, dimensions: i64) -> Result<Work> {
    let shape = [rows(setup, dtype), WIDTH];
    let output_shape = [0, 1].map(|dim| if dimensions >> dim & 1 == 1 { 1 } else { shape[dim] });
    let builder = Builder::default();
    builder.store(0, element_of(dtype), builder.load(0, element_of(dtype)));
    let mut work = setup.work(format!("{shape:?}"));
    work.value("program", Value::Program(builder.finish()));
    work.value("reduction", Value::Integer(Combine::Sum as i64));
    work.value("dimensions", Value::Integer(dimensions));
    work.tensors("inputs", vec![setup.floats(dtype, &shape)?]);
    work.tensors("outputs", vec![setup.floats(dtype, &output_shape)?]);
    Ok(work)
}

fn matmul(setup: &Setup, dtype: DType, sizes: [i64; 4], transposed: Option<&str>) -> Result<Work> {
    let [batch, rows, depth, columns] = sizes;
    let mut work = setup.work(format!("{batch} of {rows} x {depth} x {columns}"));
    for (name, matrix) in [("a", [rows, depth]), ("b", [depth, columns]), ("output", [rows, columns])] {
        let tensor = setup.floats(dtype, &[batch, matrix[0], matrix[1]])?;
        work.tensor(name, if transposed == Some(name) { transpose(tensor)? } else { tensor });
    }
    work.value("alpha", Value::Real(1.0));
    work.operations = Some(2 * sizes.iter().product::<i64>() as u64);
    Ok(work)
}

/// Each row of a table once, in a scattered order.
fn indexing(setup: &Setup, width: i64, [table, values]: [&str; 2]) -> Result<Work> {
    let rows = setup.bytes / 4 / width;
    // A prime that divides no size.
    let index = setup.integers(&Vec::from_iter((0..rows).map(|row| row * 1_000_003 % rows)))?;
    let index = Tensor::new(index.buffer().clone(), Layout::row_major(DType::I64, &[rows, 1]))?;
    let mut work = setup.work(format!("{rows} rows of {width}"));
    work.tensor(table, setup.floats(DType::F32, &[rows, 1, width])?);
    work.tensor(values, setup.floats(DType::F32, &[rows, width])?);
    work.tensors("indices", vec![index]);
    Ok(work)
}
