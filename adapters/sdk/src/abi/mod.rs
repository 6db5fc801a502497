//! The C ABI, field for field. cbindgen turns this module into `opdock_adapter.h`, so its comments address C readers.
#![allow(non_camel_case_types)]

mod collectives;
mod context;
mod device;
mod host;
mod program;
mod status;
mod tensor;
mod transport;

pub use collectives::*;
pub use context::*;
pub use device::*;
pub use host::*;
pub use program::*;
pub use status::*;
pub use tensor::*;
pub use transport::*;
