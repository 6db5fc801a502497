//! The opdock ABI, and safe wrappers for writing an adapter in Rust.
//!
//! [`abi`] is the raw layer, and [`ops`] has the built-in operators' arguments.
//! Everything else here checks or wraps it: an adapter passes a function to
//! [`export_adapter!`], and registers [`Device`]s, kernels and [`Transport`]s on the [`Registrar`] it is given.

pub mod abi;
mod call;
pub mod compose;
pub mod composite;
mod device;
mod dtype;
mod elements;
pub mod embedding;
mod error;
mod fallible;
pub mod fork;
mod handles;
mod host;
pub mod index;
mod list;
mod mask;
mod memory;
pub mod ops;
pub mod program;
mod registrar;
pub mod strided;
mod tensor;
mod transport;

pub use call::{Call, Scratch};
pub use device::{AsyncDevice, Device, DeviceInfo};
pub use dtype::{DType, Float, Opaque};
pub use error::{Error, Result, c_text, catch_panic};
pub use fallible::{try_collect, try_filled, try_reserve};
pub use handles::{EventHandle, StreamHandle};
pub use host::{guard, log};
pub use list::{FloatList, IntegerList, List, OutputList, TensorList};
pub use mask::Packing;
pub use memory::{Address, Direction, MemoryKind, Native, Transfer};
pub use ops::operator::Operator;
pub use registrar::{Abilities, Registrar, run_entry};
pub use tensor::{HOST, Output, Tensor, TensorArgument, View, row_major_strides};
pub use transport::*;
