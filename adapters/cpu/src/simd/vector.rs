//! The traits that a kernel is written against: instruction sets, their vectors, and the elements that those load.

use half::{bf16, f16};
use std::ops::{Add, Mul, Sub};

/// The most lanes that any vector has.
pub const MAX_LANES: usize = 16;

/// Code to compile once for each instruction set. Mark `run` as `#[inline(always)]`.
pub trait Kernel {
    type Output;
    fn run<S: Simd>(self) -> Self::Output;
}

/// An instruction set.
pub trait Simd: 'static {
    /// Whether `f32::mul_add` is one instruction, rather than a slow call.
    const FUSES: bool;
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

    /// Makes +0 of the lanes that are at most 0. Also gives a bit for each lane, which is set for the others.
    fn rectify(self) -> (Self, u32);

    /// Makes +0 of each lane whose bit is clear.
    fn keep(self, bits: u32) -> Self;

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
    /// `finish_streaming` before anything else uses that memory.
    #[inline(always)]
    unsafe fn stream_pair(pair: [Self; 2], to: *mut T) {
        // SAFETY: the caller's promise.
        unsafe { Self::store_pair(pair, to) }
    }

    /// Loads the first `count` elements of a pair. The others are 0.
    ///
    /// # Safety
    /// `count <= 2 * LANES`, and that many elements at `from` are readable.
    #[inline(always)]
    unsafe fn load_pair_first(from: *const T, count: usize) -> [Self; 2] {
        let low = count.min(Self::LANES);
        // SAFETY: the caller's promise.
        unsafe { [Self::load_first(from, low), Self::load_first(from.add(low), count - low)] }
    }

    /// Stores the first `count` elements of a pair, and touches nothing past them.
    ///
    /// # Safety
    /// `count <= 2 * LANES`, and that many elements at `to` are writable.
    #[inline(always)]
    unsafe fn store_pair_first(pair: [Self; 2], to: *mut T, count: usize) {
        let low = count.min(Self::LANES);
        // SAFETY: the caller's promise.
        unsafe {
            pair[0].store_first(to, low);
            pair[1].store_first(to.add(low), count - low);
        }
    }

    /// `rectify` on a pair, with the bits in the order of the elements.
    #[inline(always)]
    fn rectify_pair(pair: [Self; 2]) -> ([Self; 2], u32) {
        let [(low, low_bits), (high, high_bits)] = [pair[0].rectify(), pair[1].rectify()];
        ([low, high], low_bits | high_bits << Self::LANES)
    }

    /// `keep` on a pair as it was loaded, with the bits in the order of the elements.
    #[inline(always)]
    fn keep_pair(pair: [Self; 2], bits: u32) -> [Self; 2] {
        [pair[0].keep(bits), pair[1].keep(bits >> Self::LANES)]
    }

    /// Arranges two vectors of adjacent elements as a pair holds them.
    #[inline(always)]
    fn to_pair_order(halves: [Self; 2]) -> [Self; 2] {
        halves
    }

    /// Undoes `to_pair_order`.
    #[inline(always)]
    fn from_pair_order(pair: [Self; 2]) -> [Self; 2] {
        pair
    }
}

/// Copies at most `MAX_LANES` elements in pieces of fixed sizes, since a call to `memcpy` would spill every vector.
///
/// # Safety
/// Both ranges are valid, and separate.
#[inline(always)]
pub(super) unsafe fn copy_few<T>(from: *const T, to: *mut T, count: usize) {
    for piece in [16, 8, 4, 2, 1] {
        if count & piece != 0 {
            let done = count & !(2 * piece - 1);
            // SAFETY: the pieces are the binary digits of `count`.
            unsafe { from.add(done).copy_to_nonoverlapping(to.add(done), piece) };
        }
    }
}

/// f16, bf16, f32 or f64.
pub trait Element: Copy + Default + Send + Sync + 'static {
    /// f64 for f64, and f32 for the others.
    type Scalar: Real;
    type Vector<S: Simd>: Memory<Self> + Memory<Self::Scalar>;

    fn widen(self) -> Self::Scalar;

    /// Rounds to the nearest even value.
    fn narrow(value: Self::Scalar) -> Self;
}

/// f32 or f64.
pub trait Real:
    Element<Scalar = Self> + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Into<f64>
{
    fn from_f64(value: f64) -> Self;
}

macro_rules! element {
    ($element:ty, $scalar:ty, $vector:ident, $widen:expr, $narrow:expr) => {
        impl Element for $element {
            type Scalar = $scalar;
            type Vector<S: Simd> = S::$vector;

            #[inline(always)]
            fn widen(self) -> $scalar {
                $widen(self)
            }

            #[inline(always)]
            fn narrow(value: $scalar) -> Self {
                $narrow(value)
            }
        }
    };
}

element!(f64, f64, F64, f64::from, f64::from);
element!(f32, f32, F32, f32::from, f32::from);
element!(f16, f32, F32, f16::to_f32, f16::from_f32);
element!(bf16, f32, F32, |value: bf16| f32::from_bits(u32::from(value.to_bits()) << 16), bf16::from_f32);

impl Real for f32 {
    #[inline(always)]
    fn from_f64(value: f64) -> Self {
        value as f32
    }
}

impl Real for f64 {
    #[inline(always)]
    fn from_f64(value: f64) -> Self {
        value
    }
}
