//! Takes a call from a caller's pointers to a kernel: `validate` checks it, `route` chooses who runs it, `prepare`
//! simplifies a primitive's call, and `kernel` makes the C call.

mod call;
pub mod fallback;
mod kernel;
mod on_device;
mod prepare;
mod reasons;
pub mod redirect;
mod route;
#[cfg(test)]
mod tests;
pub mod validate;

pub use call::ValidCall;
pub use kernel::{raw_call, run_validators};
pub use on_device::Route;
pub use route::{direct_kernel, first_choice, run, run_direct};
