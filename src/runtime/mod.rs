//! Devices, streams and tensors, and what the process knows of itself: its log, variables and launcher.

mod context;
mod descriptor;
mod device;
pub mod environment;
mod event;
mod fault_note;
mod host_buffer;
pub mod launch;
pub mod log;
pub mod pattern;
pub mod process;
pub mod scratch;
#[cfg(test)]
pub mod strategies;
mod stream;
mod sync;

pub use context::Context;
pub use descriptor::{Descriptor, Extent, Space};
pub use device::{DEFAULT_ALIGNMENT, Device, Kind, MAX_KINDS, cpu};
pub use event::Event;
pub use fault_note::NOTE_WORDS;
pub use host_buffer::HostBuffer;
pub use stream::Stream;
pub use sync::lock;
