//! The library as its callers see it: the way into a call, and the table of functions that adapters are given.

mod call;
mod table;

pub use call::call;
pub use table::{HOST, context_synchronize, fail, group_rank, group_size, last_error, memory_copy, with_context};
