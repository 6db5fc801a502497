//! The programs that `map` and `map_reduce` run: reading one in a kernel, and building one.

mod builder;
mod instruction;
mod valid;

pub use builder::{Builder, Expr, Operand};
pub use instruction::{Element, Instruction, Number, Opcode, Opcodes};
pub use valid::Program;
