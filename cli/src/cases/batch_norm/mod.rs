//! The batch-norm operators.

mod cases;
mod fusion;
mod layer;
pub mod reference;
mod trials;
mod workloads;

pub use cases::add;
