//! A batch's data, and the statistics that it has for each channel.

use opdock_sdk::compose::{Array, Combine, Pass};
use opdock_sdk::program::{Expr, Number};
use opdock_sdk::{Call, DType, Result, Tensor};

/// A tensor with the channels in dimension 1.
pub struct Data<'a> {
    pub values: Array<'a>,
    /// Elements in each channel.
    pub count: i64,
}

impl<'a> Data<'a> {
    pub fn of(tensor: &'a Tensor) -> Self {
        Self::new(Array::of(tensor))
    }

    pub fn new(values: Array<'a>) -> Self {
        Self { count: values.len().checked_div(values.size(1)).unwrap_or(0), values }
    }

    pub fn channels(&self) -> i64 {
        self.values.size(1)
    }

    /// The type of its statistics.
    pub fn number(&self) -> Number {
        self.values.number()
    }

    /// Every dimension but the channels'.
    pub fn batch_dims(&self) -> Vec<usize> {
        (0..self.values.ndim()).filter(|&dim| dim != 1).collect()
    }

    /// `[C]` as `[1, C, 1...]`, which broadcasts to the data.
    pub fn align<'b>(&self, per_channel: &Array<'b>) -> Array<'b> {
        self.batch_dims().into_iter().fold(per_channel.clone(), |array, dim| array.unsqueeze(dim))
    }

    /// The value of each element's channel, in the statistics' type.
    pub fn load_per_channel<'p>(&self, pass: &'p Pass<'a>, per_channel: &Array<'a>) -> Expr<'p> {
        pass.load(&self.align(per_channel)).cast(self.number())
    }

    /// `N` statistics of shape `[C]`, in one allocation.
    pub fn scratch_statistics<'b, const N: usize>(&self, call: &'b Call) -> Result<[Array<'b>; N]> {
        let rows = Array::scratch(call, self.number().dtype(), &[N as i64, self.channels()])?;
        Ok(std::array::from_fn(|row| rows.select(0, row as i64)))
    }
}

/// Raises a negative value to 0, and keeps a NaN. Rounding can leave a variance just below 0.
pub fn not_negative(value: Expr) -> Expr {
    value.less(0.0).select(value.like(0.0), value)
}

/// The sum of the ranks' counts, as `[1]`.
pub fn total_count<'a>(call: &'a Call, counts: &Array<'a>) -> Result<Array<'a>> {
    if counts.size(0) == 1 {
        return Ok(counts.clone());
    }
    let total = Array::scratch(call, DType::I64, &[1])?;
    let pass = Pass::new(call);
    pass.store(&total, pass.load(counts));
    pass.reduce(Combine::Sum, &[0])?;
    Ok(total)
}
