//! Convolution, pooling, softmax, norms and attention. Their references follow the header's formulas term by term in
//! f64, and share nothing with the composites.

mod attention;
mod convolution;
mod norm;
mod pool;
mod shared;
mod softmax;
mod workloads;

use crate::harness::Suite;

pub fn add(suite: &mut Suite) {
    convolution::add(suite);
    pool::add(suite);
    softmax::add(suite);
    norm::add(suite);
    attention::add(suite);
    workloads::add(suite);
}
