//! The shared-memory transport, for ranks on one host. `docs/shared-memory.md` describes the protocol.
//!
//! `segment` lays out the memory, `handover` shares it, and a `member` is one rank's view of it. On that, `collectives`
//! are made of `step`s, and `messages` arrive in a `mailbox`. `transport` offers both to the library.

mod buffers;
mod chunks;
mod collectives;
mod copy;
mod event_count;
mod handover;
mod liveness;
mod mailbox;
mod member;
mod messages;
mod pair;
mod ranks;
mod reduce;
mod relay;
mod segment;
mod signature;
mod state;
mod step;
mod transport;
mod uneven;
mod wait;

pub use transport::register;
