//! What every implementation of the embedding operators shares: the layout of a call, its errors, and its rounding.

mod batch;
mod fault;
mod update;

pub use batch::{Batch, Block, Pooling};
pub use fault::Fault;
pub use update::{Noise, Piece, Update};

/// The positions of the `new tensor` arguments of `embedding_bags_backward`.
pub const ROWS_ARGUMENT: usize = 12;
pub const GRADIENTS_ARGUMENT: usize = 13;

/// Implements `From<&Args>` for each of several argument structs with the same fields.
macro_rules! from_args {
    ($target:ident: $($source:ident),+ => |$args:ident| $body:expr) => {
        $(impl<'a> From<&crate::abi::$source<'a>> for $target<'a> {
            fn from($args: &crate::abi::$source<'a>) -> Self {
                $body
            }
        })+
    };
}
use from_args;
