//! What the x86 instruction sets share.

/// Defines a vector type over one register, from the names of its intrinsics.
macro_rules! register_vector {
    ($name:ident($register:ty), [$scalar:ty; $lanes:literal],
     $splat:ident, $add:ident, $sub:ident, $mul:ident, $mul_add:ident,
     $if_negative:ident, $rectify:ident, $keep:ident, $sum:ident) => {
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
            fn rectify(self) -> (Self, u32) {
                // SAFETY: as in `splat`.
                let (lanes, bits) = unsafe { $rectify(self.0) };
                (Self(lanes), bits)
            }

            #[inline(always)]
            fn keep(self, bits: u32) -> Self {
                // SAFETY: as in `splat`.
                Self(unsafe { $keep(bits as _, self.0) })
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
pub(super) use register_vector;

/// The methods of `Memory<$scalar>` that move whole vectors with no conversion, from the names of their intrinsics.
macro_rules! plain_memory {
    ($scalar:ty, $load:ident, $store:ident, $stream:ident) => {
        #[inline(always)]
        unsafe fn load(from: *const $scalar) -> Self {
            // SAFETY: the intrinsic reads one vector, at any alignment.
            unsafe { Self($load(from)) }
        }

        #[inline(always)]
        unsafe fn store(self, to: *mut $scalar) {
            // SAFETY: the intrinsic writes one vector, at any alignment.
            unsafe { $store(to, self.0) }
        }

        #[inline(always)]
        unsafe fn stream_pair(pair: [Self; 2], to: *mut $scalar) {
            // SAFETY: the alignment of a pair, or of a cache line, is that of a vector too.
            unsafe {
                $stream(to, pair[0].0);
                $stream(to.add(Self::LANES), pair[1].0);
            }
        }
    };
}
pub(super) use plain_memory;
