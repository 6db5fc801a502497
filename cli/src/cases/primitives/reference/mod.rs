//! What the header says that programs compute, in f64 and i64. It shares no arithmetic with any kernel.
//!
//! The header lets some results vary, so each float is the interval of all right answers, and each instruction takes
//! intervals to an interval. A right kernel therefore passes with any program, however ill-conditioned.

mod floats;
mod integers;
mod known;
mod operations;
mod positions;

pub use integers::philox;
pub use known::Known;
pub use operations::{apply, combine, reduce};
pub use positions::{broadcast_offset, each_position, position_of};
