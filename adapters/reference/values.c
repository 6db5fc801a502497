// Elements: how they are loaded, stored, cast and combined.

#include <math.h>

#include "reference.h"

typedef union word { float real; uint32_t bits; } word;

element_type type_of(opdock_dtype dtype) {
    int bits = dtype.bits;
    if (dtype.code == OPDOCK_DTYPE_FLOAT) return bits == 16 ? F16 : bits == 32 ? F32 : F64;
    if (dtype.code == OPDOCK_DTYPE_INT) return bits == 8 ? I8 : bits == 16 ? I16 : bits == 32 ? I32 : I64;
    return dtype.code == OPDOCK_DTYPE_BFLOAT ? BF16 : dtype.code == OPDOCK_DTYPE_UINT ? U8 : BOOL;
}

element_type widened(element_type type) {
    if (type == F16 || type == BF16) return F32;
    if (type == U8 || type == I8 || type == I16) return I32;
    return type;
}

static float from_f16(uint32_t half) {
    uint32_t exponent = half >> 10 & 31, fraction = half & 1023;
    word normal = {.bits = (exponent == 31 ? 255 : exponent + 112) << 23 | fraction << 13};
    return (exponent ? normal.real : (float)fraction * 0x1p-24f) * (half >> 15 ? -1.0f : 1.0f);
}

// Drops the low `count` bits, rounding to the nearest, and ties to even.
static uint32_t round_off(uint32_t bits, int count) {
    return (bits + (1u << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

static uint16_t to_f16(float real) {
    word size = {.real = fabsf(real)};
    uint32_t sign = signbit(real) ? 0x8000 : 0;
    if (!(size.real < 65520)) return sign | (isnan(real) ? 0x7e00 : 0x7c00);
    if (size.real < 0x1p-14f) return sign | (uint32_t)rintf(size.real * 0x1p24f);
    return sign | round_off(size.bits - (112 << 23), 13);
}

static float from_bf16(uint32_t half) { return (word){.bits = half << 16}.real; }
static uint16_t to_bf16(float real) { return isnan(real) ? 0x7fc0 : round_off((word){.real = real}.bits, 16); }

// Each row has a type, how C holds it, its field in a `value`, and the conversions to and from that.
#define FOR_EACH_TYPE(ROW)                         \
    ROW(BOOL, uint8_t, integer, !!, )              \
    ROW(U8, uint8_t, integer, , )                  \
    ROW(I8, int8_t, integer, , )                   \
    ROW(I16, int16_t, integer, , )                 \
    ROW(I32, int32_t, integer, , )                 \
    ROW(I64, int64_t, integer, , )                 \
    ROW(F16, uint16_t, f32, from_f16, to_f16)      \
    ROW(BF16, uint16_t, f32, from_bf16, to_bf16)   \
    ROW(F32, float, f32, , )                       \
    ROW(F64, double, f64, , )

#define LOAD(TYPE, held, field, widen, narrow) \
    case TYPE: for (int64_t i = 0; i < count; i++) values[i].field = widen(((const held *)from)[i * step]); break;
#define STORE(TYPE, held, field, widen, narrow) \
    case TYPE: for (int64_t i = 0; i < count; i++) ((held *)to)[i * step] = (held)narrow(values[i].field); break;
#define NARROW(TYPE, held, field, widen, narrow) case TYPE: wide.field = widen((held)narrow(wide.field)); break;

void load(element_type type, const void *from, int64_t step, int64_t count, value *values) {
    switch (type) { FOR_EACH_TYPE(LOAD) }
}

void store(element_type type, void *to, int64_t step, int64_t count, const value *values) {
    switch (type) { FOR_EACH_TYPE(STORE) }
}

// Truncates to an integer of at most `most`. C leaves the conversion undefined for NaN, and outside the range.
static int64_t saturate(double real, int64_t most) {
    int64_t least = -most - 1;
    if (isnan(real)) return 0;
    if (real >= (double)most) return most;
    if (real <= (double)least) return least;
    return (int64_t)real;
}

value cast(value from, element_type from_type, element_type to_type) {
    int is_real = is_float(from_type);
    double real = !is_real ? (double)from.integer : from_type == F64 ? from.f64 : from.f32;
    value wide = from;
    if (to_type == BOOL) wide.integer = real != 0;
    else if (to_type == F64) wide.f64 = real;
    else if (is_float(to_type)) wide.f32 = is_real ? (float)real : (float)from.integer;
    else if (is_real) wide.integer = saturate(real, to_type == I64 ? INT64_MAX : INT32_MAX);
    switch (to_type) { FOR_EACH_TYPE(NARROW) }
    return wide;
}

// `a != a` keeps a NaN that came first, and a NaN that comes second fails the comparison.
#define COMBINE(a, b, sum, product)                               \
    (reduction == OPDOCK_REDUCE_SUM       ? (sum)                 \
     : reduction == OPDOCK_REDUCE_PRODUCT ? (product)             \
     : a != a || (reduction == OPDOCK_REDUCE_MIN ? a <= b : a >= b) ? a : b)

value combine(int64_t reduction, element_type type, value a, value b) {
    if (type == F64) return (value){.f64 = COMBINE(a.f64, b.f64, a.f64 + b.f64, a.f64 * b.f64)};
    if (is_float(type)) return (value){.f32 = COMBINE(a.f32, b.f32, a.f32 + b.f32, a.f32 * b.f32)};
    int64_t x = a.integer, y = b.integer;
    int64_t sum = type == BOOL ? x | y : (int64_t)((uint64_t)x + y);
    return (value){.integer = COMBINE(x, y, sum, (int64_t)((uint64_t)x * y))};
}
