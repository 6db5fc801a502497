//! One call of an operator with its right results, and the ways to run it.

mod allowed;
mod array;
mod calls;
mod expected;
mod far;
mod huge;
mod image;
mod operands;
mod placement;
mod run;
mod tiled;
mod verify;

pub use allowed::Allowed;
pub use array::{Array, RawArray, bits_of};
pub use calls::TrialCalls;
pub use expected::{Expected, Precision, Sum, round, spacing};
pub use operands::{Operand, Trial};
pub use placement::Placement;
