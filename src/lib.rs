//! The dispatcher behind `include/opdock.h`. Rust programs use it through [`capi`] too.
//!
//! Each module below imports only those above it. `docs/architecture.md` traces a call through them.

mod ffi;

mod runtime;

mod program;

mod schema;

mod registry;

mod group;

mod dispatch;

mod ops;

mod debug;

mod host;

mod loader;

pub mod capi;

/// For `opdock run`, which defers to a launcher that has already placed it.
pub use runtime::launch::Launch;
/// For the tool's options, which take patterns as the debug switches do.
pub use runtime::pattern::{self, Pattern};
