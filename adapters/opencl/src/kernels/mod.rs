//! The five primitives. Each chooses a launch, and compiles its source from the folder `kernels` on first use.

mod grid;
mod index;
mod map;
mod map_reduce;
mod matmul;
mod nest;
mod source;
mod target;

use crate::runtime::KIND;
use opdock_sdk::ops::{Gather, Map, MapReduce, Matmul, Scatter};
use opdock_sdk::program::Opcodes;
use opdock_sdk::{Abilities, Registrar, Result};

pub fn register(registrar: &mut Registrar) -> Result {
    let abilities = Abilities { opcodes: Opcodes::ALL, single_steps: false };
    registrar.program_kernel::<Map>(KIND, abilities, map::map)?;
    registrar.program_kernel::<MapReduce>(KIND, abilities, map_reduce::map_reduce)?;
    registrar.kernel::<Matmul>(KIND, matmul::matmul)?;
    registrar.kernel::<Gather>(KIND, index::gather)?;
    registrar.kernel::<Scatter>(KIND, index::scatter)
}
