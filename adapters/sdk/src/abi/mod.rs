//! The C ABI, field for field. cbindgen turns this module into `opdock_adapter.h`, so its comments address C readers.
#![allow(non_camel_case_types)]

mod batch_norm;
mod call;
mod collectives;
mod device;
mod embedding;
mod host;
mod status;
mod tensor;
mod transport;

pub use batch_norm::*;
pub use call::*;
pub use collectives::*;
pub use device::*;
pub use embedding::*;
pub use host::*;
pub use status::*;
pub use tensor::*;
pub use transport::*;
