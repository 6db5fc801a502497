//! Groups of ranks. `rendezvous` makes a `Group`, whose calls `transport` moves.

#[allow(clippy::module_inception, reason = "the type has a file of its own, below `rendezvous`")]
mod group;
mod membership;
mod metrics;
mod packing;
mod rendezvous;
mod settings;
mod store;
mod transport;

pub use group::Group;
pub use metrics::Metrics;
pub use rendezvous::{Description, Options, duration};
