//! The five primitives. Each chooses a launch, and compiles its source from the folder `kernels` on first use.

mod grid;
mod map;
mod map_reduce;
mod nest;
mod source;
mod target;

use crate::runtime::KIND;
use opdock_sdk::ops::{Map, MapReduce};
use opdock_sdk::program::Opcodes;
use opdock_sdk::{Abilities, Registrar, Result};

pub fn register(registrar: &mut Registrar) -> Result {
    let abilities = Abilities { opcodes: Opcodes::ALL, single_steps: false };
    registrar.program_kernel::<Map>(KIND, abilities, map::map)?;
    registrar.program_kernel::<MapReduce>(KIND, abilities, map_reduce::map_reduce)
}
