//! The built-in operators: each one's struct of arguments, its schema, and the type that ties the two together.
//!
//! cbindgen puts the structs into `opdock_adapter.h`, so their comments address C readers.
#![allow(non_camel_case_types)]

/// cbindgen:ignore
pub(crate) mod operator;

mod attention;
mod batch_norm;
mod collectives;
mod convolution;
mod embedding;
mod fused_batch_norm;
mod norm;
mod order;
mod pool;
mod primitives;
mod softmax;

pub use attention::*;
pub use batch_norm::*;
pub use collectives::*;
pub use convolution::*;
pub use embedding::*;
pub use fused_batch_norm::*;
pub use norm::*;
pub use order::*;
pub use pool::*;
pub use primitives::*;
pub use softmax::*;
