//! `gather` and `scatter`.

mod cases;
mod trials;

pub use cases::add;
