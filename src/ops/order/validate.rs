//! What makes a call of `scan` or `sort` valid.

use crate::ops::expect::exactly;
use opdock_sdk::compose::Combine;
use opdock_sdk::ops::*;
use opdock_sdk::program::Element;
use opdock_sdk::{Call, DType, Result, Tensor, ensure};

fn lines(input: &Tensor, dimension: i64) -> Result {
    ensure!(
        Element::new(input.dtype()).is_some() && !input.shape().is_empty(),
        "argument 'input': expected bool, u8, a signed integer or a float, with at least 1 dimension; got {input}"
    );
    ensure!((0..input.shape().len() as i64).contains(&dimension), "argument 'dimension': {input} has no {dimension}");
    Ok(())
}

pub fn scan(_: &Call, args: &opdock_scan_args) -> Result {
    let opdock_scan_args { input, dimension, reduction, output, positions, .. } = *args;
    lines(input, dimension)?;
    let is_float = input.dtype().is_float();
    let combine = Combine::new(reduction);
    ensure!(
        combine.is_some() || reduction == OPDOCK_SCAN_LOG_SUM_EXP && is_float,
        "argument 'reduction': expected a sum, product, minimum or maximum, or for floats log-sum-exp; got {reduction}"
    );
    let dtype = if output.dtype() == DType::I64 && !is_float { DType::I64 } else { input.dtype() };
    exactly("output", output, dtype, input.shape())?;
    ensure!(
        positions.is_none() || matches!(combine, Some(Combine::Min | Combine::Max)),
        "argument 'positions': it needs a minimum or maximum"
    );
    exactly("positions", positions, DType::I64, input.shape())
}

pub fn sort(_: &Call, args: &opdock_sort_args) -> Result {
    let opdock_sort_args { input, dimension, flags, values, positions, .. } = *args;
    lines(input, dimension)?;
    let unknown = flags & !OPDOCK_SORT_DESCENDING;
    ensure!(unknown == 0, "argument 'flags': unknown flags {unknown:#x}");
    ensure!(values.is_some() || positions.is_some(), "argument 'values': it and 'positions' are both NULL");
    let mut shape = input.shape().to_vec();
    if let Some(&kept) = args.output_shape().get(dimension as usize) {
        shape[dimension as usize] = kept.min(shape[dimension as usize]);
    }
    exactly("values", values, input.dtype(), &shape)?;
    exactly("positions", positions, DType::I64, &shape)
}
