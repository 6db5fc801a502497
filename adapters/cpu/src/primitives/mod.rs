//! The five primitives, for every instruction and dtype.
//!
//! All but `matmul` walk their shape in tiles of a few hundred elements. What depends on a type is a small loop over
//! one tile, reached through a function pointer, so the walks are compiled once.

mod buffer;
pub(crate) mod element;
mod index;
mod interpreter;
mod map;
mod matmul;
mod reduce;
mod tiling;
mod transfer;

use opdock_sdk::ops::{Gather, Map, MapReduce, Matmul, Scatter};
use opdock_sdk::program::Opcodes;
use opdock_sdk::{Abilities, Registrar, Result};

pub fn register(registrar: &mut Registrar) -> Result {
    let abilities = Abilities { opcodes: Opcodes::ALL, single_steps: false };
    registrar.program_kernel::<Map>("cpu", abilities, map::run)?;
    registrar.program_kernel::<MapReduce>("cpu", abilities, reduce::run)?;
    registrar.kernel::<Matmul>("cpu", matmul::run)?;
    registrar.kernel::<Gather>("cpu", index::gather)?;
    registrar.kernel::<Scatter>("cpu", index::scatter)
}
