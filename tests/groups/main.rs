//! Groups, on real processes. `rank.c` is one rank; these tests start them and judge what they print.

mod calls;
mod job;
mod launchers;
mod meeting;
mod mpi;
mod releases;
mod shrink;
mod soak;
#[path = "../support/mod.rs"]
mod support;
