// OpenCL as a dialect of the library's prelude, which follows this file. Every value has LANES lanes: 1 or 16.

#pragma OPENCL FP_CONTRACT OFF
#ifndef OPDOCK_NO_F64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif

#define JOIN_EXPANDED(a, b) a##b
#define JOIN(a, b) JOIN_EXPANDED(a, b)
#define AT_MOST(a, b) ((a) < (b) ? (a) : (b))
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

#if LANES == 1
#define VECTOR(type) type
#define LANE_NUMBERS 0
#else
#define VECTOR(type) type##16
#define LANE_NUMBERS ((int16)(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15))
#define OPDOCK_EXP_F32(a) vector_exp(a)
#define OPDOCK_LOG_F32(a) vector_log(a)
#define OPDOCK_TANH_F32(a) vector_tanh(a)
#define OPDOCK_ERF_F32(a) vector_erf(a)
#define OPDOCK_SIN_F32(a) vector_sin(a)
#define OPDOCK_COS_F32(a) vector_cos(a)
#define OPDOCK_TAN_F32(a) vector_tan(a)
#ifdef __clang__
// The library's conversions split a vector into halves, which the optimiser does not always join again.
#define OPDOCK_CONVERT(type, a) __builtin_convertvector(a, type)
#define LIKELY(condition) __builtin_expect(condition, 1)
#else
#define OPDOCK_CONVERT(type, a) JOIN(convert_, type)(a)
#define LIKELY(condition) (condition)
#endif
#if defined(__clang__) && !defined(OPDOCK_NO_PREFETCH)
#define PREFETCH(address) __builtin_prefetch((const void *)(size_t)(address), 0, 2)
#else
#define PREFETCH(address) prefetch(address, 1)
#endif
#endif

#define OPDOCK_VALUE_F32 VECTOR(float)
#define OPDOCK_VALUE_F64 VECTOR(double)
#define OPDOCK_VALUE_I8 VECTOR(char)
#define OPDOCK_VALUE_I16 VECTOR(short)
#define OPDOCK_VALUE_I32 VECTOR(int)
#define OPDOCK_VALUE_I64 VECTOR(long)
#define OPDOCK_VALUE_U8 VECTOR(uchar)
#define OPDOCK_VALUE_U16 VECTOR(ushort)
#define OPDOCK_VALUE_U32 VECTOR(uint)
#define OPDOCK_VALUE_U64 VECTOR(ulong)
#define OPDOCK_MATH_F32(name) name
#define OPDOCK_MATH_F64(name) name

// Every driver has these conversions, even without f16 arithmetic, and most chips have an instruction for each.
// Only bytes may alias halves: a compiler may move an access to any other type past the conversion.
typedef union {
    OPDOCK_VALUE_U16 bits;
    uchar bytes[2 * LANES];
} Halves;
static inline OPDOCK_VALUE_F32 widen_half(OPDOCK_VALUE_U16 bits) {
    const Halves halves = {bits};
    return VECTOR(vload_half)(0, (const half *)halves.bytes);
}
static inline OPDOCK_VALUE_U16 narrow_half(OPDOCK_VALUE_F32 value) {
#if LANES == 16 && defined(__F16C__)
    // PoCL's own works lane by lane.
    const ushort8 low = __builtin_astype(__builtin_ia32_vcvtps2ph256(value.lo, 0), ushort8);
    return (ushort16)(low, __builtin_astype(__builtin_ia32_vcvtps2ph256(value.hi, 0), ushort8));
#else
    Halves halves;
    VECTOR(vstore_half)(value, 0, (half *)halves.bytes);
    return halves.bits;
#endif
}
#define OPDOCK_WIDEN_F16(a) widen_half(a)
#define OPDOCK_NARROW_F16(a) narrow_half(a)

// One element in memory.
#define ITEM_BOOL uchar
#define ITEM_U8 uchar
#define ITEM_I8 char
#define ITEM_I16 short
#define ITEM_I32 int
#define ITEM_I64 long
#define ITEM_F16 ushort
#define ITEM_BF16 ushort
#define ITEM_F32 float
#define ITEM_F64 double
