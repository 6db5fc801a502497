//! One vector abstraction over AVX-512, AVX2 and plain Rust, so that each kernel is written once.
//!
//! A [`Kernel`] is generic over [`Simd`], and [`run`] calls it with the instruction set chosen for this process. The
//! types that implement `Simd` are private and reached only that way, which is what makes their arithmetic safe.
//!
//! Everything between `Kernel::run` and a vector operation must be an `#[inline(always)]` function. Anything else,
//! closures included, may be compiled without the instruction set: still correct, but many times slower.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod cache;
mod isa;
mod portable;
#[cfg(target_arch = "x86_64")]
mod register;
#[cfg(test)]
mod tests;
mod vector;

pub use cache::{CACHE_LINE, finish_streaming, prefetch, prefetch_to_level_2};
#[cfg(test)]
pub use isa::for_each_isa;
pub use isa::{Isa, run, vectorized};
#[cfg(test)]
pub use portable::Portable;
pub use vector::{Element, Kernel, MAX_LANES, Memory, Real, Simd, Vector};
