//! Transports: the calls that move memory between ranks, and the traits of what runs them.

mod collective;
mod connection;
mod counts;
mod message;
mod reduction;
mod setup;
mod timeout;

pub use collective::{Collective, CollectiveKind, Operation};
pub use connection::{Connection, Transport, transport_desc};
pub use counts::{Counts, Part};
pub use message::{Message, MessageDirection};
pub use reduction::{Reducible, Reduction};
pub use setup::{Poll, Setup};
pub use timeout::Timeout;
