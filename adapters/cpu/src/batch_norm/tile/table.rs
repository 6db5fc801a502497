//! What a kernel keeps for each channel of a tile, and the way between that and bundles.

use super::form::{Form, Pair};
use crate::batch_norm::bundle::{Bundle, WIDTH};
use crate::simd::{MAX_LANES, Memory, Real, Vector};
use std::mem::MaybeUninit;

/// Room on the stack for `N` scalars. It is not cleared, which would take longer than a small tile's work.
#[repr(align(64))]
pub struct Room<R, const N: usize>(MaybeUninit<[R; N]>);

impl<R, const N: usize> Room<R, N> {
    #[inline(always)]
    pub fn new() -> Self {
        Self(MaybeUninit::uninit())
    }

    #[inline(always)]
    pub fn entries<E>(&mut self, count: usize) -> &mut [MaybeUninit<E>] {
        assert!(count <= size_of::<[R; N]>() / size_of::<E>() && align_of::<E>() <= align_of::<Self>());
        // SAFETY: they fit, are aligned, and may hold anything.
        unsafe { std::slice::from_raw_parts_mut(self.0.as_mut_ptr().cast(), count) }
    }
}

/// Rounds a `field` of the channels from `first` on into a pair. Channels past the last bundle are 0.
#[inline(always)]
pub fn pair_from_bundles<F: Form, B>(bundles: &[B], field: impl Fn(&B) -> &Bundle, first: usize) -> Pair<F> {
    let piece = F::PAIR.min(WIDTH);
    let mut scalars = [F::Scalar::default(); 2 * MAX_LANES];
    for (index, scalars) in scalars[..F::PAIR].chunks_exact_mut(piece).enumerate() {
        let channel = first + index * piece;
        if let Some(bundle) = bundles.get(channel / WIDTH) {
            let values = &field(bundle).0[channel % WIDTH..][..piece];
            for lane in 0..piece {
                scalars[lane] = Real::from_f64(values[lane]);
            }
        }
    }
    // SAFETY: the array holds two vectors.
    let halves = unsafe { [F::Vector::load(scalars.as_ptr()), F::Vector::load(scalars[F::Vector::LANES..].as_ptr())] };
    Memory::<F::Element>::to_pair_order(halves)
}

/// Widens a `field` of the bundle at `index`. Channels past the last pair are 0.
#[inline(always)]
pub fn bundle_from_pairs<F: Form, const N: usize>(pairs: &[[Pair<F>; N]], field: usize, index: usize) -> Bundle {
    let piece = F::PAIR.min(WIDTH);
    let mut bundle = Bundle::default();
    for (part, values) in bundle.0.chunks_exact_mut(piece).enumerate() {
        let channel = index * WIDTH + part * piece;
        if let Some(fields) = pairs.get(channel / F::PAIR) {
            let halves = Memory::<F::Element>::from_pair_order(fields[field]);
            let mut scalars = [F::Scalar::default(); 2 * MAX_LANES];
            // SAFETY: the array holds two vectors.
            unsafe {
                halves[0].store(scalars.as_mut_ptr());
                halves[1].store(scalars[F::Vector::LANES..].as_mut_ptr());
            }
            let scalars = &scalars[channel % F::PAIR..][..piece];
            for lane in 0..piece {
                values[lane] = scalars[lane].into();
            }
        }
    }
    bundle
}
