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
mod element;
mod isa;
mod portable;
#[cfg(test)]
mod tests;

pub use element::{Element, Real};
pub use isa::{Isa, run};
#[cfg(test)]
pub use portable::Portable;

use half::{bf16, f16};
use std::ops::{Add, Mul, Sub};

/// The most lanes that any vector has.
pub const MAX_LANES: usize = 16;
pub const CACHE_LINE: usize = 64;

/// Code to compile once for each instruction set. Mark `run` as `#[inline(always)]`.
pub trait Kernel {
    type Output;
    fn run<S: Simd>(self) -> Self::Output;
}

/// An instruction set.
pub trait Simd: 'static {
    type F32: Vector<Scalar = f32> + Memory<f32> + Memory<f16> + Memory<bf16>;
    type F64: Vector<Scalar = f64> + Memory<f64>;
}

pub trait Vector: Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> {
    type Scalar: Real;
    const LANES: usize;

    fn splat(value: Self::Scalar) -> Self;

    /// `self * factor + addend`, rounded once where the instruction set can.
    fn mul_add(self, factor: Self, addend: Self) -> Self;

    /// Takes each lane from `then` where `self` is below 0, and from `otherwise` where it is +0 or above.
    fn if_negative(self, then: Self, otherwise: Self) -> Self;

    /// The sum of the lanes, in a fixed order.
    fn sum(self) -> Self::Scalar;

    #[inline(always)]
    fn zero() -> Self {
        Self::splat(Self::Scalar::default())
    }
}

/// A vector's loads and stores of elements of type `T`, which need only that type's alignment.
/// Stores round to the nearest even value, and a NaN stays a NaN.
pub trait Memory<T: Element>: Vector<Scalar = T::Scalar> {
    /// # Safety
    /// `LANES` elements at `from` are readable.
    unsafe fn load(from: *const T) -> Self;

    /// # Safety
    /// `LANES` elements at `to` are writable.
    unsafe fn store(self, to: *mut T);

    /// Loads the first `count` lanes. The others are 0.
    ///
    /// # Safety
    /// `count <= LANES`, and that many elements at `from` are readable.
    #[inline(always)]
    unsafe fn load_first(from: *const T, count: usize) -> Self {
        let mut lanes = [T::default(); MAX_LANES];
        // SAFETY: the caller's promise, and `lanes` holds a whole vector.
        unsafe {
            copy_few(from, lanes.as_mut_ptr(), count);
            Self::load(lanes.as_ptr())
        }
    }

    /// Stores the first `count` lanes, and touches nothing past them.
    ///
    /// # Safety
    /// `count <= LANES`, and that many elements at `to` are writable.
    #[inline(always)]
    unsafe fn store_first(self, to: *mut T, count: usize) {
        let mut lanes = [T::default(); MAX_LANES];
        // SAFETY: the caller's promise, and `lanes` holds a whole vector.
        unsafe {
            self.store(lanes.as_mut_ptr());
            copy_few(lanes.as_ptr(), to, count);
        }
    }

    /// Loads `2 * LANES` elements in the order that is cheapest for `T`, which `store_pair` undoes.
    ///
    /// # Safety
    /// That many elements at `from` are readable.
    #[inline(always)]
    unsafe fn load_pair(from: *const T) -> [Self; 2] {
        // SAFETY: the caller's promise.
        unsafe { [Self::load(from), Self::load(from.add(Self::LANES))] }
    }

    /// Only a quiet NaN, which is what arithmetic makes, is sure to stay a NaN.
    ///
    /// # Safety
    /// `2 * LANES` elements at `to` are writable.
    #[inline(always)]
    unsafe fn store_pair(pair: [Self; 2], to: *mut T) {
        // SAFETY: the caller's promise.
        unsafe {
            pair[0].store(to);
            pair[1].store(to.add(Self::LANES));
        }
    }

    /// As `store_pair`, but straight to memory where the processor can. That saves reading the line first.
    ///
    /// # Safety
    /// As for `store_pair`; `to` is aligned to the size of the pair or to a cache line; and this thread calls
    /// [`finish_streaming`] before anything else uses that memory.
    #[inline(always)]
    unsafe fn stream_pair(pair: [Self; 2], to: *mut T) {
        // SAFETY: the caller's promise.
        unsafe { Self::store_pair(pair, to) }
    }

    /// Whether a pair holds the even elements and then the odd ones, rather than two halves.
    const PAIR_IS_EVEN_ODD: bool = false;
}

/// Copies at most `MAX_LANES` elements in pieces of fixed sizes, since a call to `memcpy` would spill every vector.
///
/// # Safety
/// Both ranges are valid, and separate.
#[inline(always)]
unsafe fn copy_few<T>(from: *const T, to: *mut T, count: usize) {
    for piece in [16, 8, 4, 2, 1] {
        if count & piece != 0 {
            let done = count & !(2 * piece - 1);
            // SAFETY: the pieces are the binary digits of `count`.
            unsafe { from.add(done).copy_to_nonoverlapping(to.add(done), piece) };
        }
    }
}

/// Orders this thread's [`Memory::stream_pair`] stores before its later ones.
#[inline(always)]
pub fn finish_streaming() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has it.
    unsafe {
        std::arch::x86_64::_mm_sfence()
    };
}

/// Asks for the cache line at `address`, which need not be valid.
#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and every x86-64 processor has it.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast())
    };
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// Defines a vector type over one register, from the names of its intrinsics.
#[cfg(target_arch = "x86_64")]
macro_rules! register_vector {
    ($name:ident($register:ty), [$scalar:ty; $lanes:literal],
     $splat:ident, $add:ident, $sub:ident, $mul:ident, $mul_add:ident,
     $if_negative:ident, $sum:ident) => {
        #[derive(Clone, Copy)]
        pub struct $name($register);

        register_vector!(@operator $name, Add, add, $add);
        register_vector!(@operator $name, Sub, sub, $sub);
        register_vector!(@operator $name, Mul, mul, $mul);

        impl Vector for $name {
            type Scalar = $scalar;
            const LANES: usize = $lanes;

            #[inline(always)]
            fn splat(value: $scalar) -> Self {
                // SAFETY: this type is reached only on a processor with its instruction set.
                Self(unsafe { $splat(value) })
            }

            #[inline(always)]
            fn mul_add(self, factor: Self, addend: Self) -> Self {
                // SAFETY: as in `splat`.
                Self(unsafe { $mul_add(self.0, factor.0, addend.0) })
            }

            #[inline(always)]
            fn if_negative(self, then: Self, otherwise: Self) -> Self {
                // SAFETY: as in `splat`.
                Self(unsafe { $if_negative(otherwise.0, then.0, self.0) })
            }

            #[inline(always)]
            fn sum(self) -> $scalar {
                // SAFETY: as in `splat`.
                unsafe { $sum(self.0) }
            }
        }
    };
    (@operator $name:ident, $trait:ident, $method:ident, $intrinsic:ident) => {
        impl std::ops::$trait for $name {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                // SAFETY: this type is reached only on a processor with its instruction set.
                Self(unsafe { $intrinsic(self.0, other.0) })
            }
        }
    };
}
#[cfg(target_arch = "x86_64")]
use register_vector;
