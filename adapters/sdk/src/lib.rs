//! The opdock ABI, and safe wrappers for writing an adapter in Rust.
//!
//! [`abi`] is the raw layer. Everything else here checks or wraps it: an adapter passes a function to
//! [`export_adapter!`], and registers [`Device`]s, kernels and [`Transport`]s on the [`Registrar`] it is given.

pub mod abi;
mod call;
pub mod composite;
mod device;
mod dtype;
mod elements;
pub mod embedding;
mod error;
mod fallible;
mod host;
mod operator;
mod registrar;
mod tensor;
mod transport;

pub use call::{Call, Scratch};
pub use device::{AsyncDevice, Device, DeviceInfo, Native, Transfer};
pub use dtype::DType;
pub use error::{Error, Result, catch_panic};
pub use fallible::{try_collect, try_filled, try_reserve};
pub use host::{c_text, guard, log};
pub use operator::{Operator, ops};
pub use registrar::{Registrar, run_entry};
pub use tensor::{List, Tensor, View, row_major_strides};
pub use transport::{Connection, Setup, Transport, reduction_name, transport_desc};
