//! Convolution, pooling, softmax, norms and attention: their validators, and their composites of the five primitives.

mod accumulator;
mod attention;
mod convolution;
mod norm;
mod pool;
mod register;
mod rows;
mod scratch;
mod softmax;
mod unfold;
mod window;

use opdock_sdk::{Registrar, Result};

pub fn register(registrar: &mut Registrar) -> Result {
    convolution::register(registrar)?;
    pool::register(registrar)?;
    softmax::register(registrar)?;
    norm::register(registrar)?;
    attention::register(registrar)
}
