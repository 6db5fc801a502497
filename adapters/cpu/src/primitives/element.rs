//! The Rust types behind a tensor's elements, and behind the numbers that they widen to.

use crate::simd::{self, Memory, Simd, Vector};
use half::{bf16, f16};
use std::ops::{Add, BitAnd, BitOr, Mul};

/// A type that programs compute with. Integers wrap, and bool adds as "or" and multiplies as "and".
pub trait Wide: Copy + PartialOrd + 'static {
    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;

    /// The `cast` instruction from each of these types.
    fn from_f32(value: f32) -> Self;
    fn from_f64(value: f64) -> Self;
    fn from_i32(value: i32) -> Self;
    fn from_i64(value: i64) -> Self;
    fn cast<To: Wide>(self) -> To;

    #[inline(always)]
    fn is_nan(self) -> bool {
        false
    }

    /// NaN if either is.
    #[inline(always)]
    fn least(self, other: Self) -> Self {
        if (self < other) | self.is_nan() { self } else { other }
    }

    /// NaN if either is.
    #[inline(always)]
    fn greatest(self, other: Self) -> Self {
        if (self > other) | self.is_nan() { self } else { other }
    }
}

macro_rules! wide {
    ($type:ty, $plus:path, $times:path, |$value:ident| $convert:expr, |$this:ident| $cast:expr $(, $is_nan:path)?) => {
        impl Wide for $type {
            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                $plus(self, other)
            }

            #[inline(always)]
            fn times(self, other: Self) -> Self {
                $times(self, other)
            }

            wide!(@from |$value| $convert, from_f32: f32, from_f64: f64, from_i32: i32, from_i64: i64);

            #[inline(always)]
            fn cast<To: Wide>(self) -> To {
                let $this = self;
                $cast
            }

            $(#[inline(always)]
            fn is_nan(self) -> bool {
                $is_nan(self)
            })?
        }
    };
    (@from |$value:ident| $convert:expr, $($name:ident: $from:ty),*) => {
        $(#[inline(always)]
        fn $name($value: $from) -> Self {
            $convert
        })*
    };
}

wide!(f32, Add::add, Mul::mul, |value| value as _, |this| To::from_f32(this), f32::is_nan);
wide!(f64, Add::add, Mul::mul, |value| value as _, |this| To::from_f64(this), f64::is_nan);
wide!(i32, i32::wrapping_add, i32::wrapping_mul, |value| value as _, |this| To::from_i32(this));
wide!(i64, i64::wrapping_add, i64::wrapping_mul, |value| value as _, |this| To::from_i64(this));
wide!(bool, BitOr::bitor, BitAnd::bitand, |value| is_nonzero(value), |this| To::from_i32(this.into()));

#[inline(always)]
fn is_nonzero<T: Default + PartialEq>(value: T) -> bool {
    value != T::default()
}

/// A bool in a tensor, which may hold any byte.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct BoolByte(u8);

/// The type of a tensor's elements.
pub trait Stored: Copy + 'static {
    type Wide: Wide;

    fn widen(self) -> Self::Wide;

    /// Floats round, and integers wrap.
    fn narrow(value: Self::Wide) -> Self;

    /// Widens adjacent elements.
    ///
    /// # Safety
    /// Both have `count` elements, and are apart.
    #[inline(always)]
    unsafe fn widen_run<S: Simd>(from: *const Self, to: *mut Self::Wide, count: usize) {
        for index in 0..count {
            // SAFETY: `index` is below `count`, so it is in both.
            unsafe { *to.add(index) = (*from.add(index)).widen() };
        }
    }

    /// Narrows adjacent elements.
    ///
    /// # Safety
    /// As for `widen_run`.
    #[inline(always)]
    unsafe fn narrow_run<S: Simd>(from: *const Self::Wide, to: *mut Self, count: usize) {
        for index in 0..count {
            // SAFETY: `index` is below `count`, so it is in both.
            unsafe { *to.add(index) = Self::narrow(*from.add(index)) };
        }
    }
}

macro_rules! stored {
    ($type:ty, $wide:ty, $widen:expr, $narrow:expr $(, $($runs:tt)+)?) => {
        impl Stored for $type {
            type Wide = $wide;

            #[inline(always)]
            fn widen(self) -> $wide {
                $widen(self)
            }

            #[inline(always)]
            fn narrow(value: $wide) -> Self {
                $narrow(value)
            }

            $($($runs)+)?
        }
    };
}

/// The compiler does not find the instructions for these conversions by itself.
macro_rules! vector_runs {
    () => {
        #[inline(always)]
        unsafe fn widen_run<S: Simd>(from: *const Self, to: *mut f32, count: usize) {
            // SAFETY: both have `count` elements, which is all that `convert` needs.
            unsafe { convert::<S::F32, _, _>(from, to, count) }
        }

        #[inline(always)]
        unsafe fn narrow_run<S: Simd>(from: *const f32, to: *mut Self, count: usize) {
            // SAFETY: both have `count` elements, which is all that `convert` needs.
            unsafe { convert::<S::F32, _, _>(from, to, count) }
        }
    };
}

/// # Safety
/// Both have `count` elements.
#[inline(always)]
unsafe fn convert<V, From, To>(from: *const From, to: *mut To, count: usize)
where
    V: Vector<Scalar = f32> + Memory<From> + Memory<To>,
    From: simd::Element<Scalar = f32>,
    To: simd::Element<Scalar = f32>,
{
    let rest = count % V::LANES;
    let whole = count - rest;
    // SAFETY: the whole vectors end at `whole`, and the last part at `count`.
    unsafe {
        for vector in 0..whole / V::LANES {
            V::load(from.add(vector * V::LANES)).store(to.add(vector * V::LANES));
        }
        if rest > 0 {
            V::load_first(from.add(whole), rest).store_first(to.add(whole), rest);
        }
    }
}

stored!(f32, f32, f32::from, f32::from);
stored!(f64, f64, f64::from, f64::from);
stored!(i64, i64, i64::from, i64::from);
stored!(i32, i32, i32::from, i32::from);
stored!(i16, i32, i32::from, |value| value as i16);
stored!(i8, i32, i32::from, |value| value as i8);
stored!(u8, i32, i32::from, |value| value as u8);
stored!(BoolByte, bool, |byte: BoolByte| byte.0 != 0, |value| BoolByte(u8::from(value)));
stored!(f16, f32, simd::Element::widen, simd::Element::narrow, vector_runs!(););
stored!(bf16, f32, simd::Element::widen, simd::Element::narrow, vector_runs!(););

/// Evaluates `$body` with `$alias` as the `Stored` type of an `Element`.
macro_rules! with_stored {
    ($element:expr, $alias:ident => $body:expr) => {
        $crate::primitives::element::with_type!($element, Element, $alias => $body;
            F32: f32, F64: f64, F16: half::f16, BF16: half::bf16, I64: i64, I32: i32, I16: i16, I8: i8, U8: u8,
            Bool: $crate::primitives::element::BoolByte)
    };
}

/// Evaluates `$body` with `$alias` as the `Wide` type of a `Number`.
macro_rules! with_wide {
    ($number:expr, $alias:ident => $body:expr) => {
        $crate::primitives::element::with_type!($number, Number, $alias => $body;
            F32: f32, F64: f64, I64: i64, I32: i32, Bool: bool)
    };
}

macro_rules! with_type {
    ($value:expr, $enum:ident, $alias:ident => $body:expr; $($variant:ident: $type:ty),*) => {
        match $value {
            $(opdock_sdk::program::$enum::$variant => {
                type $alias = $type;
                $body
            })*
        }
    };
}

pub(crate) use {with_stored, with_type, with_wide};
