//! Writes an operator in terms of the five primitives: views of the call's tensors, scratch memory, and launches.
//!
//! ```
//! # use opdock_sdk::{Call, Output, Result, Tensor, compose::*};
//! fn centre_rows(call: &Call, input: &Tensor, output: &Output) -> Result {
//!     let (input, output) = (Array::of(input), Array::of_output(output));
//!     let sums = Array::scratch(call, input.number().dtype(), &[input.size(0), 1])?;
//!     let pass = Pass::new(call);
//!     pass.store(&sums, pass.load(&input));
//!     pass.reduce(Combine::Sum, &[1])?;
//!
//!     let pass = Pass::new(call);
//!     let count = pass.real(input.number(), input.size(1) as f64);
//!     pass.store(&output, pass.load(&input) - pass.load(&sums) / count);
//!     pass.map()
//! }
//! ```

mod array;
mod buffer;
mod dims;
mod launch;
mod pass;
mod tile;

pub use array::Array;
pub use buffer::Buffer;
pub use dims::Dims;
pub use launch::{copy, fill, gather, matmul, reshape, scan, scatter, sort};
pub use pass::{Combine, Pass};
pub use tile::{Tile, parts, tiles};
