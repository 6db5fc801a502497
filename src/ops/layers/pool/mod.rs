//! Maximum and average pools, and their gradients.

mod average;
mod max;
mod max_backward;
mod ranges;
mod reader;
mod validate;

use super::register::layer;
use opdock_sdk::ops::*;
use opdock_sdk::{Registrar, Result};

pub fn register(registrar: &mut Registrar) -> Result {
    layer::<MaxPool>(registrar, |_, args| validate::max(args).map(drop), max::forward)?;
    layer::<MaxPoolBackward>(registrar, |_, args| validate::max_backward(args).map(drop), max_backward::run)?;
    layer::<AveragePool>(registrar, |_, args| validate::average(args).map(drop), average::forward)?;
    layer::<AveragePoolBackward>(registrar, |_, args| validate::average_backward(args).map(drop), average::backward)
}
