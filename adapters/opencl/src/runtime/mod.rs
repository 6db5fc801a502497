//! A device and what belongs to it: memory, queues, compiled kernels and faults.

mod chip;
mod discovery;
mod faults;
mod kernel;
mod mapper;
mod pinned;
mod pool;
mod program;

pub use chip::{Chip, KIND, LazyChip};
pub use discovery::{Properties, discover};
pub use kernel::{Argument, Grid, Kernel, Key};
