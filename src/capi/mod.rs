//! The exported functions. cbindgen turns this module into `opdock.h`, so its comments address C readers.
//!
//! Every function has the same safety contract, stated at the top of `opdock_adapter.h`: a pointer is NULL or valid.
#![allow(non_camel_case_types, clippy::missing_safety_doc)]

mod adapters;
mod batch_norm;
/// cbindgen:ignore
mod builtin;
mod collectives;
mod debug;
mod devices;
mod groups;
mod library;
mod metrics;
mod operators;
mod programs;
mod streams;

pub use crate::ffi::abi::*;
pub use adapters::*;
pub use batch_norm::*;
pub use collectives::*;
pub use debug::*;
pub use devices::*;
pub use groups::*;
pub use library::*;
pub use metrics::*;
pub use operators::*;
pub use programs::*;
pub use streams::*;
