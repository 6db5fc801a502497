//! Every instruction set that this processor has, against the `half` crate and scalar arithmetic.

use super::*;
use half::{bf16, f16};
use std::marker::PhantomData;

fn on_every_isa(kernel: impl Kernel<Output = ()> + Copy) {
    Isa::available().into_iter().for_each(|isa| isa.run(kernel));
    kernel.run::<Portable<16, 8>>();
}

fn assert_same<T: Element>(actual: &[T], expected: &[T]) {
    for (index, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        let (actual, expected): (f64, f64) = (actual.widen().into(), expected.widen().into());
        let same = actual.to_bits() == expected.to_bits() || actual.is_nan() && expected.is_nan();
        assert!(same, "element {index}: {actual:e} is not {expected:e}");
    }
}

/// Narrows the values and widens them again, as single vectors and as pairs.
#[derive(Clone, Copy)]
struct Conversions<'a, T>(&'a [f32], PhantomData<T>);

impl<T: Element<Scalar = f32>> Kernel for Conversions<'_, T> {
    type Output = ();

    fn run<S: Simd>(self) {
        convert::<T, T::Vector<S>>(self.0);
    }
}

fn convert<T: Element<Scalar = f32>, V: Memory<T> + Memory<f32>>(values: &[f32]) {
    for values in values.chunks_exact(2 * V::LANES) {
        let narrow: Vec<T> = values.iter().map(|&value| T::narrow(value)).collect();
        let wide: Vec<f32> = narrow.iter().map(|value| value.widen()).collect();
        let (mut narrowed, mut widened) = ([T::default(); 2 * MAX_LANES], [0.0; 2 * MAX_LANES]);
        // SAFETY: every array holds two vectors.
        unsafe {
            for start in [0, V::LANES] {
                V::load(values[start..].as_ptr()).store(narrowed[start..].as_mut_ptr());
                V::load(narrow[start..].as_ptr()).store(widened[start..].as_mut_ptr());
            }
            assert_same(&narrowed, &narrow);
            assert_same(&widened, &wide);
            narrowed.fill(T::default());
            V::store_pair(Memory::<T>::to_pair_order(V::load_pair(values.as_ptr())), narrowed.as_mut_ptr());
            V::store_pair(Memory::<T>::from_pair_order(V::load_pair(narrow.as_ptr())), widened.as_mut_ptr());
        }
        assert_same(&narrowed, &narrow);
        assert_same(&widened, &wide);
    }
}

#[test]
fn stores_round_to_nearest_even_and_keep_nan() {
    // Every upper half, with lower halves on and beside the ties of both types.
    let lower_halves = [0, 1, 0x0fff, 0x1000, 0x1001, 0x3000, 0x7fff, 0x8000, 0x8001, 0xf000, 0xffff];
    let bits = (0..=0xffff).flat_map(|upper| lower_halves.map(|lower| upper << 16 | lower));
    // Arithmetic makes a NaN quiet.
    let values: Vec<f32> = bits.map(|bits| f32::from_bits(bits) * std::hint::black_box(1.0)).collect();
    on_every_isa(Conversions::<bf16>(&values, PhantomData));
    on_every_isa(Conversions::<f16>(&values, PhantomData));
    // Beside a subnormal, a pair cannot take the processor's own conversion.
    let mixed: Vec<f32> = values.chunks(31).flat_map(|values| [values, &[f32::MIN_POSITIVE / 2.0]].concat()).collect();
    on_every_isa(Conversions::<bf16>(&mixed, PhantomData));
}

#[derive(Clone, Copy)]
struct PartsAndArithmetic;

impl Kernel for PartsAndArithmetic {
    type Output = ();

    fn run<S: Simd>(self) {
        parts_and_arithmetic::<f16, S::F32>();
        parts_and_arithmetic::<bf16, S::F32>();
        parts_and_arithmetic::<f32, S::F32>();
        parts_and_arithmetic::<f64, S::F64>();
    }
}

fn parts_and_arithmetic<T: Element, V: Memory<T>>() {
    let scalar = |value: usize| T::Scalar::from_f64(value as f64);
    let values: Vec<T> = (1..=V::LANES).map(|value| T::narrow(scalar(value))).collect();
    let (two, three) = (V::splat(scalar(2)), V::splat(scalar(3)));
    for count in 0..=V::LANES {
        let mut stored = [T::narrow(scalar(99)); MAX_LANES + 1];
        let mut expected = stored;
        (1..=count).for_each(|value| expected[value - 1] = T::narrow(scalar(4 * value + 3)));
        // SAFETY: both arrays hold a whole vector.
        unsafe {
            let part = V::load_first(values.as_ptr(), count);
            assert_eq!(part.sum().into(), (count * (count + 1) / 2) as f64);
            (part.mul_add(two, three) + part * three - part).store_first(stored.as_mut_ptr(), count);
        }
        assert_same(&stored, &expected);
    }
}

#[test]
fn partial_vectors_touch_only_their_lanes() {
    on_every_isa(PartsAndArithmetic);
}
