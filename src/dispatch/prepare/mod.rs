//! Gives a primitive's kernel the simple form that the header promises it: broadcast, merged and never empty.

mod index;
mod map;
mod map_reduce;
mod matmul;
mod nest;
mod operands;
mod pieces;
mod row_major;
mod run_map;
mod run_map_reduce;
mod target;

use super::call::ValidCall;
use crate::registry::{Kernel, Primitive};
use opdock_sdk::{Result, ops};
use target::Target;

pub fn run(primitive: Primitive, kernel: &Kernel, call: ValidCall) -> Result {
    let target = Target::new(kernel, call);
    match primitive {
        Primitive::Map => run_map::run(&target, call.args.typed::<ops::Map>()),
        Primitive::MapReduce => run_map_reduce::run(&target, call.args.typed::<ops::MapReduce>()),
        Primitive::Matmul => matmul::run(&target, call.args.typed::<ops::Matmul>()),
        Primitive::Gather => index::gather(&target, call.args.typed::<ops::Gather>()),
        Primitive::Scatter => index::scatter(&target, call.args.typed::<ops::Scatter>()),
    }
}
