//! Elementwise reduction of any number of inputs, in their order, with one rounding at the end.

use half::f16;
use opdock_sdk::DType;
use opdock_sdk::abi::*;

type Kernel = unsafe fn(output: *mut u8, sources: &[*const u8], bytes: usize, average: bool);

pub struct Reducer {
    kernel: Kernel,
    average: bool,
}

impl Reducer {
    /// `None` if the reduction is not defined for the type.
    #[inline]
    pub fn new(dtype: DType, reduction: i64) -> Option<Self> {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c") {
            return Self::select::<avx2::Avx2>(dtype, reduction);
        }
        Self::select::<Portable>(dtype, reduction)
    }

    /// Types share a kernel wherever their bits come out the same.
    fn select<T: Target>(dtype: DType, reduction: i64) -> Option<Self> {
        fn arithmetic<T: Target, Wrapping: Element, Ordered: Element>(reduction: i64) -> Option<Kernel> {
            Some(match reduction {
                OPDOCK_REDUCE_SUM => T::kernel::<Wrapping, Sum>,
                OPDOCK_REDUCE_PRODUCT => T::kernel::<Wrapping, Product>,
                OPDOCK_REDUCE_MIN => T::kernel::<Ordered, Min>,
                OPDOCK_REDUCE_MAX => T::kernel::<Ordered, Max>,
                _ => return None,
            })
        }
        let average = reduction == OPDOCK_REDUCE_AVERAGE && dtype.is_float();
        let reduction = if average { OPDOCK_REDUCE_SUM } else { reduction };
        let integer = matches!(dtype, DType::I8 | DType::U8 | DType::I32 | DType::I64);
        let kernel = match (dtype, reduction) {
            (DType::F32, _) => arithmetic::<T, f32, f32>(reduction)?,
            (DType::F64, _) => arithmetic::<T, f64, f64>(reduction)?,
            (DType::F16, _) => arithmetic::<T, T::F16, T::F16>(reduction)?,
            (DType::BF16, _) => arithmetic::<T, Bf16, Bf16>(reduction)?,
            (DType::BOOL, OPDOCK_REDUCE_SUM | OPDOCK_REDUCE_MAX | OPDOCK_REDUCE_OR) => T::kernel::<Bool, Or>,
            (DType::BOOL, OPDOCK_REDUCE_PRODUCT | OPDOCK_REDUCE_MIN | OPDOCK_REDUCE_AND) => T::kernel::<Bool, And>,
            (DType::BOOL, OPDOCK_REDUCE_XOR) => T::kernel::<Bool, Xor>,
            (_, OPDOCK_REDUCE_AND) if integer => T::kernel::<u8, And>,
            (_, OPDOCK_REDUCE_OR) if integer => T::kernel::<u8, Or>,
            (_, OPDOCK_REDUCE_XOR) if integer => T::kernel::<u8, Xor>,
            (DType::I8, _) => arithmetic::<T, u8, i8>(reduction)?,
            (DType::U8, _) => arithmetic::<T, u8, u8>(reduction)?,
            (DType::I32, _) => arithmetic::<T, i32, i32>(reduction)?,
            (DType::I64, _) => arithmetic::<T, i64, i64>(reduction)?,
            _ => return None,
        };
        Some(Self { kernel, average })
    }

    /// # Safety
    /// `output` and each of the `sources`, at least one, hold `bytes`. `output` is one of them or overlaps none.
    #[inline]
    pub unsafe fn run(&self, output: *mut u8, sources: &[*const u8], bytes: usize) {
        // SAFETY: the caller vouches for the buffers, and `new` chose a kernel that this processor runs.
        unsafe { (self.kernel)(output, sources, bytes, self.average) }
    }
}

/// An instruction set.
trait Target {
    type F16: Element;

    /// # Safety
    /// As for `Reducer::run`, on a processor that has these instructions.
    unsafe fn kernel<E: Element, O: Operation<E::Wide>>(
        output: *mut u8,
        sources: &[*const u8],
        bytes: usize,
        average: bool,
    );
}

struct Portable;

impl Target for Portable {
    type F16 = f16;

    unsafe fn kernel<E: Element, O: Operation<E::Wide>>(
        output: *mut u8,
        sources: &[*const u8],
        bytes: usize,
        average: bool,
    ) {
        // SAFETY: the caller vouches for the buffers.
        unsafe { reduce::<E, O>(output, sources, bytes, average) }
    }
}

/// Elements that are reduced together in registers. The compiler turns each loop over them into vector instructions.
const LANES: usize = 32;

/// # Safety
/// As for `Reducer::run`.
#[inline(always)]
unsafe fn reduce<E: Element, O: Operation<E::Wide>>(
    output: *mut u8,
    sources: &[*const u8],
    bytes: usize,
    average: bool,
) {
    let (output, count) = (output.cast::<E>(), bytes / size_of::<E>());
    let (&first, others) = sources.split_first().expect("a group has a rank");
    let whole = count - count % LANES;
    for index in (0..whole).step_by(LANES) {
        // SAFETY: these elements lie within every buffer, and all are read before any is written.
        unsafe {
            let load = |source: *const u8| source.cast::<E>().add(index).cast::<[E; LANES]>().read_unaligned();
            let mut totals = E::widen_all(load(first));
            for &source in others {
                let values = E::widen_all(load(source));
                for lane in 0..LANES {
                    totals[lane] = O::apply(totals[lane], values[lane]);
                }
            }
            if average {
                for total in &mut totals {
                    *total = total.divide(sources.len());
                }
            }
            output.add(index).cast::<[E; LANES]>().write_unaligned(E::narrow_all(totals));
        }
    }
    for index in whole..count {
        // SAFETY: as above.
        unsafe {
            let load = |source: *const u8| source.cast::<E>().add(index).read_unaligned().widen();
            let total = others.iter().fold(load(first), |total, &source| O::apply(total, load(source)));
            output.add(index).write_unaligned(E::narrow(if average { total.divide(sources.len()) } else { total }));
        }
    }
}

/// A type in which totals are kept.
trait Number: Copy + Default + PartialOrd {
    fn add(self, other: Self) -> Self;
    fn multiply(self, other: Self) -> Self;

    /// Only floats are averaged.
    #[inline(always)]
    fn divide(self, _count: usize) -> Self {
        self
    }

    #[inline(always)]
    fn is_nan(self) -> bool {
        self.partial_cmp(&self).is_none()
    }
}

/// A type as it lies in memory.
trait Element: Copy + Default {
    type Wide: Number;

    fn widen(self) -> Self::Wide;
    fn narrow(wide: Self::Wide) -> Self;

    #[inline(always)]
    fn widen_all(elements: [Self; LANES]) -> [Self::Wide; LANES] {
        convert(elements, Self::widen)
    }

    #[inline(always)]
    fn narrow_all(totals: [Self::Wide; LANES]) -> [Self; LANES] {
        convert(totals, Self::narrow)
    }
}

/// `array::map`, but always inlined, and so compiled for the caller's instruction set.
#[inline(always)]
fn convert<From: Copy, To: Copy + Default>(values: [From; LANES], each: impl Fn(From) -> To) -> [To; LANES] {
    let mut converted = [To::default(); LANES];
    for lane in 0..LANES {
        converted[lane] = each(values[lane]);
    }
    converted
}

macro_rules! element {
    ($type:ty as $wide:ty, |$element:ident| $widen:expr, |$total:ident| $narrow:expr) => {
        impl Element for $type {
            type Wide = $wide;

            #[inline(always)]
            fn widen(self) -> $wide {
                let $element = self;
                $widen
            }

            #[inline(always)]
            fn narrow($total: $wide) -> Self {
                $narrow
            }
        }
    };
}

macro_rules! integers {
    ($($type:ty),+) => {$(
        element!($type as $type, |element| element, |total| total);

        impl Number for $type {
            #[inline(always)]
            fn add(self, other: Self) -> Self {
                self.wrapping_add(other)
            }

            #[inline(always)]
            fn multiply(self, other: Self) -> Self {
                self.wrapping_mul(other)
            }
        }
    )+};
}

macro_rules! floats {
    ($($type:ty),+) => {$(
        element!($type as $type, |element| element, |total| total);

        impl Number for $type {
            #[inline(always)]
            fn add(self, other: Self) -> Self {
                self + other
            }

            #[inline(always)]
            fn multiply(self, other: Self) -> Self {
                self * other
            }

            #[inline(always)]
            fn divide(self, count: usize) -> Self {
                self / count as Self
            }
        }
    )+};
}

/// Any byte but 0 is true.
#[repr(transparent)]
#[derive(Clone, Copy, Default)]
struct Bool(u8);

/// `half::bf16` converts with branches, which do not vectorise.
#[repr(transparent)]
#[derive(Clone, Copy, Default)]
struct Bf16(u16);

integers!(i8, u8, i32, i64);
floats!(f32, f64);
element!(Bool as u8, |element| u8::from(element.0 != 0), |total| Bool(total));
element!(f16 as f32, |element| element.to_f32_const(), |total| f16::from_f32_const(total));
element!(Bf16 as f32, |element| f32::from_bits(u32::from(element.0) << 16), |total| {
    // To nearest, ties to even. A NaN here came from 16-bit inputs or is the default one, so its low half is zero.
    let bits = total.to_bits();
    Bf16((bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16) as u16)
});

trait Operation<N> {
    fn apply(total: N, value: N) -> N;
}

macro_rules! operation {
    ($name:ident<$($generic:ident)?> on $type:ty, |$total:ident, $value:ident| $result:expr) => {
        struct $name;

        impl<$($generic: Number)?> Operation<$type> for $name {
            #[inline(always)]
            fn apply($total: $type, $value: $type) -> $type {
                $result
            }
        }
    };
}

operation!(Sum<N> on N, |total, value| total.add(value));
operation!(Product<N> on N, |total, value| total.multiply(value));
operation!(Min<N> on N, |total, value| if (value < total) | value.is_nan() { value } else { total });
operation!(Max<N> on N, |total, value| if (value > total) | value.is_nan() { value } else { total });
operation!(And<> on u8, |total, value| total & value);
operation!(Or<> on u8, |total, value| total | value);
operation!(Xor<> on u8, |total, value| total ^ value);

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use super::*;
    use std::arch::x86_64::*;
    use std::mem::transmute;

    pub struct Avx2;

    impl Target for Avx2 {
        type F16 = F16c;

        #[target_feature(enable = "avx2,f16c")]
        unsafe fn kernel<E: Element, O: Operation<E::Wide>>(
            output: *mut u8,
            sources: &[*const u8],
            bytes: usize,
            average: bool,
        ) {
            // SAFETY: the caller vouches for the buffers.
            unsafe { reduce::<E, O>(output, sources, bytes, average) }
        }
    }

    /// An f16 that the processor converts. Only the kernel above uses it.
    #[repr(transparent)]
    #[derive(Clone, Copy, Default)]
    pub struct F16c(f16);

    impl Element for F16c {
        type Wide = f32;

        #[inline(always)]
        fn widen(self) -> f32 {
            self.0.widen()
        }

        #[inline(always)]
        fn narrow(total: f32) -> Self {
            Self(f16::narrow(total))
        }

        #[inline(always)]
        fn widen_all(elements: [Self; LANES]) -> [f32; LANES] {
            // SAFETY: the processor has F16C, and any bits are valid in these arrays and vectors.
            unsafe {
                let [a, b, c, d] = transmute::<[Self; LANES], [__m128i; 4]>(elements);
                transmute([_mm256_cvtph_ps(a), _mm256_cvtph_ps(b), _mm256_cvtph_ps(c), _mm256_cvtph_ps(d)])
            }
        }

        #[inline(always)]
        fn narrow_all(totals: [f32; LANES]) -> [Self; LANES] {
            // SAFETY: as above.
            unsafe {
                let [a, b, c, d] = transmute::<[f32; LANES], [__m256; 4]>(totals);
                let narrow = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>;
                transmute([narrow(a), narrow(b), narrow(c), narrow(d)])
            }
        }
    }
}
