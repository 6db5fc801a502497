//! The five primitives. A device with a compiler builds each program once, so cases use few programs, each with
//! several outputs, and many calls.

mod data;
mod indexing;
mod instructions;
mod map;
mod map_reduce;
mod matmul;
mod program_call;
mod random_programs;
mod reference;
mod workloads;

use crate::harness::Suite;
pub use reference::{broadcast_offset, each_position, philox};

pub fn add(suite: &mut Suite) {
    map::add(suite);
    instructions::add(suite);
    random_programs::add(suite);
    map_reduce::add(suite);
    matmul::add(suite);
    indexing::add(suite);
    workloads::add(suite);
}
