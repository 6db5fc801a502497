//! Runs a program one tile at a time. Each instruction is a vector loop over the tile, so interpreting it costs little.

mod lanes;
mod machine;
mod math;
mod plan;
mod steps;

pub use machine::{Machine, Operands};
