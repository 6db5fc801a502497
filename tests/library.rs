//! The library as its users meet it. The folders share one test program, since each program costs a link.

mod abi;
mod compatibility;
mod debug;
mod dispatch;
mod fixed;
mod install;
mod loader;
mod operators;
mod runtime;
mod source;
mod support;
