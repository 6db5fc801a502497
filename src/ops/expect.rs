//! Checks of one argument's shape and dtype, with messages that name it.

use opdock_sdk::{DType, Result, Tensor, TensorArgument, ensure};
use std::ops::RangeInclusive;

/// Requires an optional tensor, if present, to have exactly this dtype and shape.
#[inline]
pub fn exactly<'a>(name: &str, tensor: impl TensorArgument<'a>, dtype: DType, shape: &[i64]) -> Result {
    if let Some(tensor) = tensor.present() {
        ensure!(
            tensor.dtype() == dtype && tensor.shape() == shape,
            "argument '{name}': expected {dtype}{shape:?}, got {tensor}"
        );
    }
    Ok(())
}

/// Requires an optional tensor, if present, to have this shape and any float dtype.
#[inline]
pub fn any_float<'a>(name: &str, tensor: impl TensorArgument<'a>, shape: &[i64]) -> Result {
    if let Some(tensor) = tensor.present() {
        ensure!(
            tensor.dtype().is_float() && tensor.shape() == shape,
            "argument '{name}': expected f16, bf16, f32 or f64 of shape {shape:?}, got {tensor}"
        );
    }
    Ok(())
}

#[inline]
pub fn finite_and_not_negative(name: &str, value: f64) -> Result {
    ensure!(
        value.is_finite() && value >= 0.0,
        "argument '{name}': expected a finite number of at least 0, got {value}"
    );
    Ok(())
}

/// Requires any float dtype, and a number of dimensions in this range.
pub fn floats(name: &str, tensor: &Tensor, ndim: RangeInclusive<usize>) -> Result {
    let (least, most) = (ndim.start(), ndim.end());
    ensure!(
        tensor.dtype().is_float() && ndim.contains(&tensor.shape().len()),
        "argument '{name}': expected f16, bf16, f32 or f64 with {} dimensions, got {tensor}",
        if least == most { least.to_string() } else { format!("{least} to {most}") }
    );
    Ok(())
}

pub fn known_flags(flags: i64, known: i64) -> Result {
    ensure!(flags & !known == 0, "argument 'flags': unknown flags {:#x}", flags & !known);
    Ok(())
}

/// Whether one shape can be broadcast to another, as in NumPy.
pub fn broadcasts(from: &[i64], to: &[i64]) -> bool {
    from.len() <= to.len() && from.iter().rev().zip(to.iter().rev()).all(|(from, to)| from == to || *from == 1)
}
