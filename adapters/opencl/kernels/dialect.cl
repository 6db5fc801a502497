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
#ifdef __clang__
// The library's conversions split a vector into halves, which the optimiser does not always join again.
#define OPDOCK_CONVERT(type, a) __builtin_convertvector(a, type)
#else
#define OPDOCK_CONVERT(type, a) JOIN(convert_, type)(a)
#endif
#endif

#define OPDOCK_F32 VECTOR(float)
#define OPDOCK_F64 VECTOR(double)
#define OPDOCK_I8 VECTOR(char)
#define OPDOCK_I16 VECTOR(short)
#define OPDOCK_I32 VECTOR(int)
#define OPDOCK_I64 VECTOR(long)
#define OPDOCK_U8 VECTOR(uchar)
#define OPDOCK_U16 VECTOR(ushort)
#define OPDOCK_U32 VECTOR(uint)
#define OPDOCK_U64 VECTOR(ulong)
#define OPDOCK_MATH_F32(name) name
#define OPDOCK_MATH_F64(name) name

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
