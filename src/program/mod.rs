//! The programs of `map` and `map_reduce`: `validate` refuses a malformed one, `canonical` puts it in the order that
//! kernels rely on, and `table` keeps it for ever.

mod canonical;
mod table;
mod validate;

pub use table::{check_handle, create, create_from_raw};
