//! Operators as types: each ties a name and a schema to the struct of its arguments.

use std::ffi::CStr;

/// # Safety
/// `Args` is `#[repr(C)]`: a `u64` size, then one field for each argument of `SCHEMA`, of the matching type:
///
/// | Schema | Field |
/// | --- | --- |
/// | `i64`, `f64` | `i64`, `f64` |
/// | `tensor` | `&Tensor` |
/// | `out tensor`, `inout tensor` | `&Output` |
/// | `new tensor` | `Option<&Output>`, which is `None` |
/// | `i64[]`, `f64[]`, `tensor[]` | `&IntegerList`, `&FloatList`, `&TensorList` |
/// | `out tensor[]`, `inout tensor[]` | `&OutputList` |
/// | `scalar`, `group`, `program` | `&opdock_scalar`, `&opdock_group`, `&Program` |
/// | A type with `?` | An `Option` of its field |
pub unsafe trait Operator: 'static {
    const NAME: &'static CStr;
    const SCHEMA: &'static str;
    type Args<'a>: Copy;
    /// The value of `struct_size`.
    const ARGS_SIZE: u64 = size_of::<Self::Args<'static>>() as u64;
}

/// Declares the type `$marker`, which stands for the built-in operator `$name($arguments)`.
macro_rules! operator {
    ($marker:ident, $args:ident, $name:literal, $arguments:literal) => {
        #[doc = concat!("`", $name, "(", $arguments, ")`")]
        pub struct $marker;

        // SAFETY: tests compare each struct with its schema, field by field, in Rust and in C.
        unsafe impl $crate::ops::operator::Operator for $marker {
            const NAME: &'static std::ffi::CStr =
                match std::ffi::CStr::from_bytes_with_nul(concat!($name, "\0").as_bytes()) {
                    Ok(name) => name,
                    Err(_) => unreachable!(),
                };
            const SCHEMA: &'static str = concat!($name, "(", $arguments, ")");
            type Args<'a> = $args<'a>;
        }
    };
}
pub(super) use operator;
