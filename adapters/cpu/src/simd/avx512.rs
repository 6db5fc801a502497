//! AVX-512 F, BW, DQ and VL, and the conversion to bf16 where the processor has it.

use super::register::{plain_memory, register_vector};
use super::vector::{Kernel, Memory, Simd, Vector};
use half::{bf16, f16};
use std::arch::x86_64::*;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

struct Avx512;

impl Simd for Avx512 {
    const FUSES: bool = true;
    type F32 = F32;
    type F64 = F64;
}

/// One instruction does not repay compiling every kernel for another instruction set, so each store asks.
static CONVERTS_TO_BF16: AtomicBool = AtomicBool::new(false);

pub fn is_available() -> bool {
    CONVERTS_TO_BF16.store(is_x86_feature_detected!("avx512bf16"), Relaxed);
    is_x86_feature_detected!("avx512f")
        && is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512dq")
        && is_x86_feature_detected!("avx512vl")
}

#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
pub fn run<K: Kernel>(kernel: K) -> K::Output {
    kernel.run::<Avx512>()
}

register_vector! {
    F32(__m512), [f32; 16],
    _mm512_set1_ps, _mm512_add_ps, _mm512_sub_ps, _mm512_mul_ps, _mm512_fmadd_ps, blendv_ps,
    rectify_ps, _mm512_maskz_mov_ps, _mm512_reduce_add_ps
}
register_vector! {
    F64(__m512d), [f64; 8],
    _mm512_set1_pd, _mm512_add_pd, _mm512_sub_pd, _mm512_mul_pd, _mm512_fmadd_pd, blendv_pd,
    rectify_pd, _mm512_maskz_mov_pd, _mm512_reduce_add_pd
}

#[inline(always)]
fn first_lanes(count: usize) -> __mmask16 {
    ((1u32 << count) - 1) as __mmask16
}

#[inline(always)]
fn first_halves(count: usize) -> __mmask32 {
    ((1u64 << count) - 1) as __mmask32
}

#[inline]
#[target_feature(enable = "avx512f")]
fn widen_pair_from_bf16(bits: __m512i) -> [F32; 2] {
    let (even, odd) = (_mm512_slli_epi32::<16>(bits), _mm512_and_si512(bits, _mm512_set1_epi32(!0xffff)));
    [F32(_mm512_castsi512_ps(even)), F32(_mm512_castsi512_ps(odd))]
}

/// Lane `i` of each result is lane `indices[i]` of the thirty-two.
#[inline]
#[target_feature(enable = "avx512f")]
fn permute_pair([low, high]: [F32; 2], indices: [__m512i; 2]) -> [F32; 2] {
    [F32(_mm512_permutex2var_ps(low.0, indices[0], high.0)), F32(_mm512_permutex2var_ps(low.0, indices[1], high.0))]
}

#[inline]
#[target_feature(enable = "avx512f")]
fn widen_bf16(halves: __m256i) -> F32 {
    F32(_mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(halves))))
}

/// The nearest bf16 in the upper half of each lane.
#[inline]
#[target_feature(enable = "avx512f")]
fn round_to_bf16(value: __m512) -> __m512i {
    let bits = _mm512_castps_si512(value);
    let odd = _mm512_and_si512(_mm512_srli_epi32::<16>(bits), _mm512_set1_epi32(1));
    let is_number = _mm512_cmp_ps_mask::<_CMP_ORD_Q>(value, value);
    // The carry could turn a NaN into a number. All ones is a NaN.
    _mm512_mask_add_epi32(_mm512_set1_epi32(-1), is_number, _mm512_add_epi32(bits, _mm512_set1_epi32(0x7fff)), odd)
}

#[inline]
#[target_feature(enable = "avx512f")]
fn narrow_to_bf16(value: __m512) -> __m256i {
    _mm512_cvtepi32_epi16(_mm512_srli_epi32::<16>(round_to_bf16(value)))
}

#[inline]
#[target_feature(enable = "avx512f")]
fn narrow_to_f16(value: __m512) -> __m256i {
    _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(value)
}

#[inline]
#[target_feature(enable = "avx512f,avx512bw,avx512dq")]
fn narrow_pair_to_bf16([even, odd]: [F32; 2]) -> __m512i {
    const SUBNORMAL: i32 = 0x20;
    let subnormals = [_mm512_fpclass_ps_mask::<SUBNORMAL>(even.0), _mm512_fpclass_ps_mask::<SUBNORMAL>(odd.0)];
    // The instruction flushes subnormals to 0.
    if !CONVERTS_TO_BF16.load(Relaxed) || _mm512_kortestz(subnormals[0], subnormals[1]) == 0 {
        return round_pair_to_bf16([even, odd]);
    }
    let halves: __m512i;
    // SAFETY: the processor has the instruction, which touches only these registers.
    unsafe {
        std::arch::asm!(
            "vcvtne2ps2bf16 {}, {}, {}", lateout(zmm_reg) halves, in(zmm_reg) odd.0, in(zmm_reg) even.0,
            options(nomem, nostack, preserves_flags),
        )
    };
    let lanes = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    let from_both_halves =
        _mm512_add_epi32(_mm512_mullo_epi32(lanes, _mm512_set1_epi32(0x1_0001)), _mm512_set1_epi32(16 << 16));
    _mm512_permutexvar_epi16(from_both_halves, halves)
}

/// Rounds all thirty-two at once with integer arithmetic, as 16-bit halves.
#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
fn round_pair_to_bf16([even, odd]: [F32; 2]) -> __m512i {
    const ODD_HALVES: __mmask32 = 0xaaaa_aaaa;
    let (even, odd) = (_mm512_castps_si512(even.0), _mm512_castps_si512(odd.0));
    let upper = _mm512_mask_blend_epi16(ODD_HALVES, _mm512_srli_epi32::<16>(even), odd);
    let lower = _mm512_mask_blend_epi16(ODD_HALVES, even, _mm512_slli_epi32::<16>(odd));
    // An odd upper half lifts a tie past the middle.
    let one = _mm512_set1_epi16(1);
    let carries =
        _mm512_cmpgt_epu16_mask(_mm512_or_si512(lower, _mm512_and_si512(upper, one)), _mm512_set1_epi16(i16::MIN));
    // The NaNs 0x7fff and 0xffff must not wrap around to 0.
    _mm512_max_epu16(_mm512_mask_adds_epi16(upper, carries, upper, one), upper)
}

#[inline]
#[target_feature(enable = "avx512f")]
fn blendv_ps(otherwise: __m512, then: __m512, signs: __m512) -> __m512 {
    _mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_LT_OQ>(signs, _mm512_setzero_ps()), otherwise, then)
}

#[inline]
#[target_feature(enable = "avx512f")]
fn blendv_pd(otherwise: __m512d, then: __m512d, signs: __m512d) -> __m512d {
    _mm512_mask_blend_pd(_mm512_cmp_pd_mask::<_CMP_LT_OQ>(signs, _mm512_setzero_pd()), otherwise, then)
}

#[inline]
#[target_feature(enable = "avx512f")]
fn rectify_ps(value: __m512) -> (__m512, u32) {
    let bits = _mm512_cmp_ps_mask::<_CMP_NLE_UQ>(value, _mm512_setzero_ps());
    (_mm512_maskz_mov_ps(bits, value), bits.into())
}

#[inline]
#[target_feature(enable = "avx512f")]
fn rectify_pd(value: __m512d) -> (__m512d, u32) {
    let bits = _mm512_cmp_pd_mask::<_CMP_NLE_UQ>(value, _mm512_setzero_pd());
    (_mm512_maskz_mov_pd(bits, value), bits.into())
}

impl Memory<f64> for F64 {
    plain_memory!(f64, _mm512_loadu_pd, _mm512_storeu_pd, _mm512_stream_pd);

    #[inline(always)]
    unsafe fn load_first(from: *const f64, count: usize) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Self(_mm512_maskz_loadu_pd(first_lanes(count) as __mmask8, from)) }
    }

    #[inline(always)]
    unsafe fn store_first(self, to: *mut f64, count: usize) {
        // SAFETY: the caller's promise.
        unsafe { _mm512_mask_storeu_pd(to, first_lanes(count) as __mmask8, self.0) }
    }
}

impl Memory<f32> for F32 {
    plain_memory!(f32, _mm512_loadu_ps, _mm512_storeu_ps, _mm512_stream_ps);

    #[inline(always)]
    unsafe fn load_first(from: *const f32, count: usize) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Self(_mm512_maskz_loadu_ps(first_lanes(count), from)) }
    }

    #[inline(always)]
    unsafe fn store_first(self, to: *mut f32, count: usize) {
        // SAFETY: the caller's promise.
        unsafe { _mm512_mask_storeu_ps(to, first_lanes(count), self.0) }
    }
}

impl Memory<f16> for F32 {
    #[inline(always)]
    unsafe fn load(from: *const f16) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Self(_mm512_cvtph_ps(_mm256_loadu_si256(from.cast()))) }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f16) {
        // SAFETY: the caller's promise.
        unsafe { _mm256_storeu_si256(to.cast(), narrow_to_f16(self.0)) }
    }

    #[inline(always)]
    unsafe fn load_first(from: *const f16, count: usize) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Self(_mm512_cvtph_ps(_mm256_maskz_loadu_epi16(first_lanes(count), from.cast()))) }
    }

    #[inline(always)]
    unsafe fn store_first(self, to: *mut f16, count: usize) {
        // SAFETY: the caller's promise.
        unsafe { _mm256_mask_storeu_epi16(to.cast(), first_lanes(count), narrow_to_f16(self.0)) }
    }

    #[inline(always)]
    unsafe fn stream_pair(pair: [Self; 2], to: *mut f16) {
        // SAFETY: the caller's promise.
        unsafe {
            _mm256_stream_si256(to.cast(), narrow_to_f16(pair[0].0));
            _mm256_stream_si256(to.add(Self::LANES).cast(), narrow_to_f16(pair[1].0));
        }
    }
}

/// A pair holds the even elements, and then the odd ones.
impl Memory<bf16> for F32 {
    #[inline(always)]
    unsafe fn load(from: *const bf16) -> Self {
        // SAFETY: the caller's promise.
        unsafe { widen_bf16(_mm256_loadu_si256(from.cast())) }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut bf16) {
        // SAFETY: the caller's promise.
        unsafe { _mm256_storeu_si256(to.cast(), narrow_to_bf16(self.0)) }
    }

    #[inline(always)]
    unsafe fn load_first(from: *const bf16, count: usize) -> Self {
        // SAFETY: the caller's promise.
        unsafe { widen_bf16(_mm256_maskz_loadu_epi16(first_lanes(count), from.cast())) }
    }

    #[inline(always)]
    unsafe fn store_first(self, to: *mut bf16, count: usize) {
        // SAFETY: the caller's promise.
        unsafe { _mm256_mask_storeu_epi16(to.cast(), first_lanes(count), narrow_to_bf16(self.0)) }
    }

    #[inline(always)]
    unsafe fn load_pair(from: *const bf16) -> [Self; 2] {
        // SAFETY: the caller's promise.
        unsafe { widen_pair_from_bf16(_mm512_loadu_si512(from.cast())) }
    }

    #[inline(always)]
    unsafe fn store_pair(pair: [Self; 2], to: *mut bf16) {
        // SAFETY: the caller's promise.
        unsafe { _mm512_storeu_si512(to.cast(), narrow_pair_to_bf16(pair)) }
    }

    #[inline(always)]
    unsafe fn stream_pair(pair: [Self; 2], to: *mut bf16) {
        // SAFETY: the caller's promise.
        unsafe { _mm512_stream_si512(to.cast(), narrow_pair_to_bf16(pair)) }
    }

    #[inline(always)]
    unsafe fn load_pair_first(from: *const bf16, count: usize) -> [Self; 2] {
        // SAFETY: the caller's promise.
        unsafe { widen_pair_from_bf16(_mm512_maskz_loadu_epi16(first_halves(count), from.cast())) }
    }

    #[inline(always)]
    unsafe fn store_pair_first(pair: [Self; 2], to: *mut bf16, count: usize) {
        // SAFETY: the caller's promise.
        unsafe { _mm512_mask_storeu_epi16(to.cast(), first_halves(count), narrow_pair_to_bf16(pair)) }
    }

    #[inline(always)]
    fn rectify_pair(pair: [Self; 2]) -> ([Self; 2], u32) {
        let [(even, even_bits), (odd, odd_bits)] = [pair[0].rectify(), pair[1].rectify()];
        // SAFETY: this type is reached only on a processor with its instruction set.
        unsafe {
            let lower = _mm512_maskz_set1_epi32(even_bits as __mmask16, 0xffff);
            let halves = _mm512_mask_or_epi32(lower, odd_bits as __mmask16, lower, _mm512_set1_epi32(!0xffff));
            ([even, odd], _mm512_movepi16_mask(halves))
        }
    }

    #[inline(always)]
    fn keep_pair([even, odd]: [Self; 2], bits: u32) -> [Self; 2] {
        // A value that was loaded lies in the upper half of its lane.
        // SAFETY: as in `rectify_pair`.
        unsafe {
            let even = _mm512_maskz_mov_epi16(bits << 1, _mm512_castps_si512(even.0));
            let odd = _mm512_maskz_mov_epi16(bits, _mm512_castps_si512(odd.0));
            [Self(_mm512_castsi512_ps(even)), Self(_mm512_castsi512_ps(odd))]
        }
    }

    #[inline(always)]
    fn to_pair_order(halves: [Self; 2]) -> [Self; 2] {
        // SAFETY: as in `rectify_pair`.
        unsafe {
            let even = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
            permute_pair(halves, [even, _mm512_add_epi32(even, _mm512_set1_epi32(1))])
        }
    }

    #[inline(always)]
    fn from_pair_order(pair: [Self; 2]) -> [Self; 2] {
        // SAFETY: as in `rectify_pair`.
        unsafe {
            let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            permute_pair(pair, [low, _mm512_add_epi32(low, _mm512_set1_epi32(8))])
        }
    }
}
