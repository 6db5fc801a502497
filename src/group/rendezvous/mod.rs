//! How ranks find each other and make a group.
//!
//! `create`, `split` and `shrink` each open a `channel`, on which the ranks talk in `rounds`. `assemble` does the rest
//! for all three: the ranks exchange a `hello`, learn who shares a host, and `connect` their transports.

mod assemble;
mod channel;
mod connect;
mod create;
mod engine_queue;
mod errors;
mod hello;
mod identity;
mod options;
mod roster;
mod rounds;
mod shrink;
mod split;
#[cfg(test)]
mod tests;
mod wait;
mod wire;

pub use options::{Description, Options, duration};
