//! Where the windows of a convolution or a pool lie.

use crate::ops::expect::floats;
use opdock_sdk::{Result, Tensor, ensure};

/// The greatest window, stride, padding or dilation. It keeps every position that they give within an i64.
const LIMIT: i64 = i32::MAX as i64;

/// One spatial dimension. Tap `k` of window `p` reads the input's position `p * stride + k * dilation - padding`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Axis {
    /// Of the input.
    pub size: i64,
    /// Of the windows, which is the output's size.
    pub count: i64,
    pub taps: i64,
    pub stride: i64,
    pub padding: i64,
    pub dilation: i64,
}

impl Axis {
    /// The positions from a window's first tap to its last.
    pub fn span(&self) -> i64 {
        (self.taps - 1) * self.dilation + 1
    }
}

/// The sizes after the batch and the channels.
pub fn spatial_sizes<'a>(name: &str, tensor: &'a Tensor) -> Result<&'a [i64]> {
    floats(name, tensor, 3..=5)?;
    Ok(&tensor.shape()[2..])
}

/// Requires a list to have `count` integers, from `least` up to the limit.
pub fn check_list(name: &str, list: &[i64], count: usize, least: i64) -> Result {
    ensure!(
        list.len() == count && list.iter().all(|value| (least..=LIMIT).contains(value)),
        "argument '{name}': expected {count} integers from {least} to {LIMIT}, got {:?}",
        &list[..list.len().min(8)]
    );
    Ok(())
}
