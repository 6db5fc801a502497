//! Safe wrappers over the C API, for every subcommand. The tool's `unsafe` calls to the library live here.

mod adapter;
mod context;
mod device;
mod dispatch;
mod ffi;
mod group;
mod log;
mod memory;
mod op;
mod replay;
mod route;
mod scratch;
mod tensor;

pub use adapter::Adapter;
pub use context::{Context, Event};
pub use device::{Device, Feature, Identity};
pub use dispatch::{Call, NewTensor, Value};
pub use ffi::{Result, status_name, unless_empty};
pub use group::{Group, Member};
pub use log::silence_warnings;
pub use memory::Buffer;
pub use op::{Argument, Op, forbid_fallback};
pub use opdock_sdk::{DType, Error, MemoryKind};
pub use replay::Replay;
pub use route::{PRIMITIVES, Route, RouteCounter, RouteTaken};
pub use scratch::{Scratch, ScratchContents, ScratchMisuse};
pub use tensor::{Layout, Tensor};
