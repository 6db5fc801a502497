//! A value for each of several adjacent channels, so that the arithmetic between the passes is vectorised too.
//!
//! With many channels and few rows, that arithmetic would otherwise take as long as the passes.

use std::ops::{Add, Mul, Range, Sub};

/// How many channels a bundle has.
pub const WIDTH: usize = 16;

/// Past a tensor's last channel the values mean nothing. Each operation rounds as it does on one f64.
#[derive(Clone, Copy, Debug, Default)]
#[repr(align(64))]
pub struct Bundle(pub [f64; WIDTH]);

/// The channels of each bundle of `channels`.
pub fn bundles(channels: Range<usize>) -> impl ExactSizeIterator<Item = Range<usize>> {
    let end = channels.end;
    channels.step_by(WIDTH).map(move |first| first..end.min(first + WIDTH))
}

impl Bundle {
    #[inline(always)]
    pub fn splat(value: f64) -> Self {
        Self([value; WIDTH])
    }

    #[inline(always)]
    pub fn from_fn(mut value: impl FnMut(usize) -> f64) -> Self {
        let mut bundle = Self::default();
        for lane in 0..WIDTH {
            bundle.0[lane] = value(lane);
        }
        bundle
    }

    #[inline(always)]
    pub fn map(self, function: impl Fn(f64) -> f64) -> Self {
        Self::from_fn(|lane| function(self.0[lane]))
    }
}

/// Evaluates arithmetic on bundles with the chosen instruction set. Whatever it calls must be `#[inline(always)]`.
///
/// Keep a simple loop over bundles outside it. The compiler would vectorise that loop instead, with slow gathers.
macro_rules! on_bundles {
    ($($body:tt)+) => {
        $crate::simd::vectorized(#[inline(always)] || { $($body)+ })
    };
}
pub(super) use on_bundles;

macro_rules! operators {
    ($($trait:ident::$method:ident),+) => {
        $(impl $trait for Bundle {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self::from_fn(|lane| self.0[lane].$method(other.0[lane]))
            }
        }

        impl $trait<f64> for Bundle {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: f64) -> Self {
                self.map(|value| value.$method(other))
            }
        })+
    };
}

operators!(Add::add, Sub::sub, Mul::mul);
