//! AVX2, with FMA and F16C. Partial stores take the default way, since masked stores are slow on AMD.

use super::register::{plain_memory, register_vector};
use super::vector::{Kernel, Memory, Simd, Vector, copy_few};
use half::{bf16, f16};
use std::arch::x86_64::*;

struct Avx2;

impl Simd for Avx2 {
    const FUSES: bool = true;
    type F32 = F32;
    type F64 = F64;
}

pub fn is_available() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c")
}

#[target_feature(enable = "avx2,fma,f16c")]
pub fn run<K: Kernel>(kernel: K) -> K::Output {
    kernel.run::<Avx2>()
}

register_vector! {
    F32(__m256), [f32; 8],
    _mm256_set1_ps, _mm256_add_ps, _mm256_sub_ps, _mm256_mul_ps, _mm256_fmadd_ps, _mm256_blendv_ps,
    rectify_ps, keep_ps, sum_ps
}
register_vector! {
    F64(__m256d), [f64; 4],
    _mm256_set1_pd, _mm256_add_pd, _mm256_sub_pd, _mm256_mul_pd, _mm256_fmadd_pd, _mm256_blendv_pd,
    rectify_pd, keep_pd, sum_pd
}

#[inline]
#[target_feature(enable = "avx2")]
fn sum_ps(eight: __m256) -> f32 {
    let four = _mm_add_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps::<1>(eight));
    let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
    _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
}

#[inline]
#[target_feature(enable = "avx2")]
fn sum_pd(four: __m256d) -> f64 {
    let two = _mm_add_pd(_mm256_castpd256_pd128(four), _mm256_extractf128_pd::<1>(four));
    _mm_cvtsd_f64(_mm_add_sd(two, _mm_unpackhi_pd(two, two)))
}

#[inline]
#[target_feature(enable = "avx2")]
fn rectify_ps(value: __m256) -> (__m256, u32) {
    let kept = _mm256_cmp_ps::<_CMP_NLE_UQ>(value, _mm256_setzero_ps());
    (_mm256_and_ps(kept, value), _mm256_movemask_ps(kept) as u32)
}

#[inline]
#[target_feature(enable = "avx2")]
fn rectify_pd(value: __m256d) -> (__m256d, u32) {
    let kept = _mm256_cmp_pd::<_CMP_NLE_UQ>(value, _mm256_setzero_pd());
    (_mm256_and_pd(kept, value), _mm256_movemask_pd(kept) as u32)
}

/// Zeroes each 32-bit lane whose bit in `bit_of_lane` is clear in `bits`.
#[inline]
#[target_feature(enable = "avx2")]
fn keep_lanes(bits: u32, bit_of_lane: __m256i, value: __m256) -> __m256 {
    let is_set = _mm256_cmpeq_epi32(_mm256_and_si256(_mm256_set1_epi32(bits as i32), bit_of_lane), bit_of_lane);
    _mm256_and_ps(_mm256_castsi256_ps(is_set), value)
}

#[inline]
#[target_feature(enable = "avx2")]
fn keep_ps(bits: u32, value: __m256) -> __m256 {
    keep_lanes(bits, _mm256_setr_epi32(1, 2, 4, 8, 16, 32, 64, 128), value)
}

#[inline]
#[target_feature(enable = "avx2")]
fn keep_pd(bits: u32, value: __m256d) -> __m256d {
    _mm256_castps_pd(keep_lanes(bits, _mm256_setr_epi32(1, 1, 2, 2, 4, 4, 8, 8), _mm256_castpd_ps(value)))
}

/// Swaps the middle two quarters, since most shuffles keep to each half of a register.
#[inline]
#[target_feature(enable = "avx2")]
fn swap_middle(value: __m256) -> __m256 {
    _mm256_castpd_ps(_mm256_permute4x64_pd::<0xd8>(_mm256_castps_pd(value)))
}

/// All ones in the first `count` 32-bit lanes.
#[inline]
#[target_feature(enable = "avx2")]
fn first_lanes(count: usize) -> __m256i {
    _mm256_cmpgt_epi32(_mm256_set1_epi32(count as i32), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7))
}

/// Up to eight 16-bit elements, and then zeros.
///
/// # Safety
/// `count` elements at `from` are readable.
#[inline]
#[target_feature(enable = "avx2")]
unsafe fn load_first_halves(from: *const i16, count: usize) -> __m128i {
    // SAFETY: the mask covers only whole pairs of the `count` elements.
    let pairs = unsafe { _mm_maskload_epi32(from.cast(), _mm256_castsi256_si128(first_lanes(count / 2))) };
    if count.is_multiple_of(2) {
        return pairs;
    }
    let last_lane = _mm_cmpeq_epi16(_mm_set1_epi16(count as i16), _mm_setr_epi16(1, 2, 3, 4, 5, 6, 7, 8));
    // SAFETY: this is the last of the `count` elements.
    _mm_or_si128(pairs, _mm_and_si128(last_lane, _mm_set1_epi16(unsafe { from.add(count - 1).read() })))
}

#[inline]
#[target_feature(enable = "avx2")]
fn widen_bf16(halves: __m128i) -> F32 {
    F32(_mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(halves))))
}

#[inline]
#[target_feature(enable = "avx2")]
fn widen_pair_from_bf16(bits: __m256i) -> [F32; 2] {
    let (even, odd) = (_mm256_slli_epi32::<16>(bits), _mm256_and_si256(bits, _mm256_set1_epi32(!0xffff)));
    [F32(_mm256_castsi256_ps(even)), F32(_mm256_castsi256_ps(odd))]
}

/// The nearest bf16 in the upper half of each lane.
#[inline]
#[target_feature(enable = "avx2")]
fn round_to_bf16(value: __m256) -> __m256i {
    let bits = _mm256_castps_si256(value);
    let odd = _mm256_and_si256(_mm256_srli_epi32::<16>(bits), _mm256_set1_epi32(1));
    let rounded = _mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7fff)), odd);
    // The carry could turn a NaN into a number. All ones is a NaN.
    _mm256_or_si256(rounded, _mm256_castps_si256(_mm256_cmp_ps::<_CMP_UNORD_Q>(value, value)))
}

/// Rounds all sixteen at once, as 16-bit halves.
#[inline]
#[target_feature(enable = "avx2")]
fn narrow_pair_to_bf16([even, odd]: [F32; 2]) -> __m256i {
    let (even, odd) = (_mm256_castps_si256(even.0), _mm256_castps_si256(odd.0));
    let upper = _mm256_blend_epi16::<0xaa>(_mm256_srli_epi32::<16>(even), odd);
    let lower = _mm256_blend_epi16::<0xaa>(even, _mm256_slli_epi32::<16>(odd));
    // Under an even upper half, a tie falls just short of carrying.
    let is_even = _mm256_andnot_si256(upper, _mm256_set1_epi16(1));
    let carry = _mm256_srli_epi16::<15>(_mm256_subs_epu16(lower, is_even));
    // The NaNs 0x7fff and 0xffff must not wrap around to 0.
    _mm256_max_epu16(_mm256_adds_epi16(upper, carry), upper)
}

#[inline]
#[target_feature(enable = "f16c")]
fn narrow_to_f16(value: __m256) -> __m128i {
    _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(value)
}

impl Memory<f64> for F64 {
    plain_memory!(f64, _mm256_loadu_pd, _mm256_storeu_pd, _mm256_stream_pd);

    #[inline(always)]
    unsafe fn load_first(from: *const f64, count: usize) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Self(_mm256_maskload_pd(from, first_lanes(2 * count))) }
    }
}

impl Memory<f32> for F32 {
    plain_memory!(f32, _mm256_loadu_ps, _mm256_storeu_ps, _mm256_stream_ps);

    #[inline(always)]
    unsafe fn load_first(from: *const f32, count: usize) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Self(_mm256_maskload_ps(from, first_lanes(count))) }
    }
}

impl Memory<f16> for F32 {
    #[inline(always)]
    unsafe fn load(from: *const f16) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Self(_mm256_cvtph_ps(_mm_loadu_si128(from.cast()))) }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f16) {
        // SAFETY: the caller's promise.
        unsafe { _mm_storeu_si128(to.cast(), narrow_to_f16(self.0)) }
    }

    #[inline(always)]
    unsafe fn load_first(from: *const f16, count: usize) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Self(_mm256_cvtph_ps(load_first_halves(from.cast(), count))) }
    }

    #[inline(always)]
    unsafe fn stream_pair(pair: [Self; 2], to: *mut f16) {
        // SAFETY: the caller's promise.
        unsafe { _mm256_stream_si256(to.cast(), _mm256_setr_m128i(narrow_to_f16(pair[0].0), narrow_to_f16(pair[1].0))) }
    }
}

/// A pair holds the even elements, and then the odd ones.
impl Memory<bf16> for F32 {
    #[inline(always)]
    unsafe fn load(from: *const bf16) -> Self {
        // SAFETY: the caller's promise.
        unsafe { widen_bf16(_mm_loadu_si128(from.cast())) }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut bf16) {
        // SAFETY: the caller's promise.
        unsafe {
            let wide = _mm256_srli_epi32::<16>(round_to_bf16(self.0));
            let halves = _mm_packus_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256::<1>(wide));
            _mm_storeu_si128(to.cast(), halves)
        }
    }

    #[inline(always)]
    unsafe fn load_first(from: *const bf16, count: usize) -> Self {
        // SAFETY: the caller's promise.
        unsafe { widen_bf16(load_first_halves(from.cast(), count)) }
    }

    #[inline(always)]
    unsafe fn load_pair(from: *const bf16) -> [Self; 2] {
        // SAFETY: the caller's promise.
        unsafe { widen_pair_from_bf16(_mm256_loadu_si256(from.cast())) }
    }

    #[inline(always)]
    unsafe fn store_pair(pair: [Self; 2], to: *mut bf16) {
        // SAFETY: the caller's promise.
        unsafe { _mm256_storeu_si256(to.cast(), narrow_pair_to_bf16(pair)) }
    }

    #[inline(always)]
    unsafe fn stream_pair(pair: [Self; 2], to: *mut bf16) {
        // SAFETY: the caller's promise.
        unsafe { _mm256_stream_si256(to.cast(), narrow_pair_to_bf16(pair)) }
    }

    #[inline(always)]
    unsafe fn load_pair_first(from: *const bf16, count: usize) -> [Self; 2] {
        let low = count.min(Self::LANES);
        // SAFETY: the caller's promise.
        unsafe {
            let halves = [load_first_halves(from.cast(), low), load_first_halves(from.add(low).cast(), count - low)];
            widen_pair_from_bf16(_mm256_setr_m128i(halves[0], halves[1]))
        }
    }

    #[inline(always)]
    unsafe fn store_pair_first(pair: [Self; 2], to: *mut bf16, count: usize) {
        let mut elements = [bf16::ZERO; 16];
        // SAFETY: the caller's promise, and `elements` holds a whole pair.
        unsafe {
            Self::store_pair(pair, elements.as_mut_ptr());
            copy_few(elements.as_ptr(), to, count);
        }
    }

    #[inline(always)]
    fn rectify_pair([even, odd]: [Self; 2]) -> ([Self; 2], u32) {
        // SAFETY: this type is reached only on a processor with its instruction set.
        unsafe {
            let even_kept = _mm256_castps_si256(_mm256_cmp_ps::<_CMP_NLE_UQ>(even.0, _mm256_setzero_ps()));
            let odd_kept = _mm256_castps_si256(_mm256_cmp_ps::<_CMP_NLE_UQ>(odd.0, _mm256_setzero_ps()));
            let halves = _mm256_blend_epi16::<0xaa>(even_kept, odd_kept);
            let bytes = _mm_packs_epi16(_mm256_castsi256_si128(halves), _mm256_extracti128_si256::<1>(halves));
            ([even.rectify().0, odd.rectify().0], _mm_movemask_epi8(bytes) as u32)
        }
    }

    #[inline(always)]
    fn keep_pair([even, odd]: [Self; 2], bits: u32) -> [Self; 2] {
        // SAFETY: as in `rectify_pair`.
        unsafe {
            let even_bits = _mm256_setr_epi32(1, 1 << 2, 1 << 4, 1 << 6, 1 << 8, 1 << 10, 1 << 12, 1 << 14);
            let odd_bits = _mm256_slli_epi32::<1>(even_bits);
            [Self(keep_lanes(bits, even_bits, even.0)), Self(keep_lanes(bits, odd_bits, odd.0))]
        }
    }

    #[inline(always)]
    fn to_pair_order([low, high]: [Self; 2]) -> [Self; 2] {
        // SAFETY: as in `rectify_pair`.
        unsafe {
            let (even, odd) = (_mm256_shuffle_ps::<0x88>(low.0, high.0), _mm256_shuffle_ps::<0xdd>(low.0, high.0));
            [Self(swap_middle(even)), Self(swap_middle(odd))]
        }
    }

    #[inline(always)]
    fn from_pair_order([even, odd]: [Self; 2]) -> [Self; 2] {
        // SAFETY: as in `rectify_pair`.
        unsafe {
            let (even, odd) = (swap_middle(even.0), swap_middle(odd.0));
            [Self(_mm256_unpacklo_ps(even, odd)), Self(_mm256_unpackhi_ps(even, odd))]
        }
    }
}
