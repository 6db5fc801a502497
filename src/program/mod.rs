//! The programs of `map` and `map_reduce`: `validate` refuses a malformed one, `canonical` puts it in the order that
//! kernels rely on, and `table` keeps it for ever. For a kernel that cannot take it as it is, `adapt` has
//! `rewrite` replace the instructions that the kernel lacks, and `split` cut it into single steps.
//! For a chip with a compiler, `source` writes it as text.

mod adapt;
mod canonical;
mod rewrite;
mod source;
mod split;
mod table;
#[cfg(test)]
mod tests;
mod validate;

pub use adapt::{Adapted, adapt, missing, require, suits};
pub use source::{prelude, source};
pub use split::{Place, Step, Steps, conversion};
pub use table::{CALLERS_LIMIT, KERNELS_LIMIT, check_handle, create, create_from_raw};
