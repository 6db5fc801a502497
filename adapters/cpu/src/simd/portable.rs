//! Vectors as arrays, which the compiler maps to whatever the target always has.

use super::vector::{Element, Memory, Real, Simd, Vector};

/// `SINGLES` and `DOUBLES` are the lanes for f32 and f64. A pair has at least eight, whose bits fill a byte. Tests also
/// use AVX-512's numbers, to try its shapes on any processor.
pub struct Portable<const SINGLES: usize = 4, const DOUBLES: usize = 4>;

impl<const SINGLES: usize, const DOUBLES: usize> Simd for Portable<SINGLES, DOUBLES> {
    const FUSES: bool = false;
    type F32 = Lanes<f32, SINGLES>;
    type F64 = Lanes<f64, DOUBLES>;
}

#[derive(Clone, Copy)]
pub struct Lanes<R, const N: usize>([R; N]);

macro_rules! operator {
    ($trait:ident, $method:ident) => {
        impl<R: Real, const N: usize> std::ops::$trait for Lanes<R, N> {
            type Output = Self;

            #[inline]
            fn $method(mut self, other: Self) -> Self {
                for lane in 0..N {
                    self.0[lane] = self.0[lane].$method(other.0[lane]);
                }
                self
            }
        }
    };
}

operator!(Add, add);
operator!(Sub, sub);
operator!(Mul, mul);

impl<R: Real, const N: usize> Vector for Lanes<R, N> {
    type Scalar = R;
    const LANES: usize = N;

    #[inline]
    fn splat(value: R) -> Self {
        Self([value; N])
    }

    #[inline]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        self * factor + addend
    }

    #[inline]
    fn if_negative(self, then: Self, otherwise: Self) -> Self {
        Self(std::array::from_fn(|lane| if self.0[lane].into() < 0.0 { then.0[lane] } else { otherwise.0[lane] }))
    }

    #[inline]
    fn rectify(self) -> (Self, u32) {
        let bit = |lane: usize| if self.0[lane].into() <= 0.0 { 0 } else { 1 << lane };
        let bits = (0..N).map(bit).sum();
        (self.keep(bits), bits)
    }

    #[inline]
    fn keep(self, bits: u32) -> Self {
        Self(std::array::from_fn(|lane| if bits >> lane & 1 == 1 { self.0[lane] } else { R::default() }))
    }

    #[inline]
    fn sum(self) -> R {
        self.0.into_iter().fold(R::default(), R::add)
    }
}

impl<T: Element, const N: usize> Memory<T> for Lanes<T::Scalar, N> {
    #[inline]
    unsafe fn load(from: *const T) -> Self {
        // SAFETY: the caller's promise, and an array is aligned as its elements are.
        Self(unsafe { from.cast::<[T; N]>().read() }.map(T::widen))
    }

    #[inline]
    unsafe fn store(self, to: *mut T) {
        // SAFETY: as in `load`.
        unsafe { to.cast::<[T; N]>().write(self.0.map(T::narrow)) }
    }
}
