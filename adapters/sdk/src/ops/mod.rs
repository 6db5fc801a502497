//! The built-in operators: each one's struct of arguments, its schema, and the type that ties the two together.
//!
//! cbindgen puts the structs into `opdock_adapter.h`, so their comments address C readers.
#![allow(non_camel_case_types)]

/// cbindgen:ignore
pub(crate) mod operator;

mod batch_norm;
mod collectives;
mod embedding;
mod order;
mod primitives;

pub use batch_norm::*;
pub use collectives::*;
pub use embedding::*;
pub use order::*;
pub use primitives::*;
