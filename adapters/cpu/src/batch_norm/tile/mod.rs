//! The two loops that all of batch norm comes down to, [`reduce`] and [`map`], over one box of elements.
//!
//! Each has a backward form, which also reads the gradient `dy`, and a form fused with an addition and ReLU. There is
//! a kernel for each [`Orientation`].

mod bounds;
mod channel;
mod columns;
mod form;
mod passes;
mod planes;
mod run;
mod table;
mod widen;

pub use bounds::{DATA, INPUT, MASK, OUTPUTS, Operand, Orientation, SECOND_INPUT, STREAMS, Tile};
pub use channel::{Affine, Sums};
pub use passes::{map, reduce};
pub use widen::{MAX_JOINED_PLANE, has_dense_rows, joined_rows};
