//! A program as C-like source, for chips that have a compiler.

mod body;
mod prelude;

pub use body::source;
pub use prelude::prelude;
