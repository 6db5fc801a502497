// Loads and stores of `count` lanes that lie `step` elements apart, from element `at` of a buffer on.
// Nothing else is touched. Lanes past `count` hold some valid value.

#if LANES == 1

#define LOAD_STORED(TYPE, buffer, at, step, count) ((__global const ITEM_##TYPE *)(buffer))[at]
#define STORE_STORED(TYPE, buffer, at, step, count, lanes) ((__global ITEM_##TYPE *)(buffer))[at] = (lanes)

#else

// The tests of `step` go the same way all through a launch, so they cost little, and one kernel serves every layout.
#define DEFINE_ACCESS(type)                                                                       \
    typedef struct __attribute__((packed)) {                                                      \
        type##16 lanes;                                                                           \
    } unaligned_##type;                                                                           \
    static inline type##16 load_##type(__global const type *items, long step, int count) {        \
        if (step == 1 && count == 16) return ((__global const unaligned_##type *)items)->lanes;   \
        if (step == 0) return (type##16)(items[0]);                                               \
        type##16 lanes = (type##16)(0);                                                           \
        NO_UNROLL for (int lane = 0; lane < count; lane++) ((type *)&lanes)[lane] = items[lane * step]; \
        return lanes;                                                                             \
    }                                                                                             \
    static inline void store_##type(__global type *items, long step, int count, type##16 lanes) { \
        if (step == 1 && count == 16) {                                                           \
            ((__global unaligned_##type *)items)->lanes = lanes;                                  \
            return;                                                                               \
        }                                                                                         \
        const type##16 copy = lanes;                                                              \
        NO_UNROLL for (int lane = 0; lane < count; lane++) items[lane * step] = ((const type *)&copy)[lane]; \
    }

DEFINE_ACCESS(char)
DEFINE_ACCESS(uchar)
DEFINE_ACCESS(short)
DEFINE_ACCESS(ushort)
DEFINE_ACCESS(int)
DEFINE_ACCESS(long)
DEFINE_ACCESS(float)
#ifndef OPDOCK_NO_F64
DEFINE_ACCESS(double)
#endif

#define LOAD_STORED(TYPE, buffer, at, step, count) \
    JOIN(load_, ITEM_##TYPE)((__global const ITEM_##TYPE *)(buffer) + (at), step, count)
#define STORE_STORED(TYPE, buffer, at, step, count, lanes) \
    JOIN(store_, ITEM_##TYPE)((__global ITEM_##TYPE *)(buffer) + (at), step, count, lanes)

#endif

// The same, with values of the widened type.
#define LOAD(TYPE, buffer, at, step, count) OPDOCK_WIDEN_##TYPE(LOAD_STORED(TYPE, buffer, at, step, count))
#define STORE(TYPE, buffer, at, step, count, value) \
    STORE_STORED(TYPE, buffer, at, step, count, OPDOCK_NARROW_##TYPE(value))

// Takes the next digit of `*rest`, in base `size`. Dividing is slow, above all in 64 bits, and seldom needed.
static inline long take_digit(long *rest, long size) {
    const long whole = *rest;
    if (whole < size) {
        *rest = 0;
    } else if (size > 1) {
        *rest = whole >> 32 ? whole / size : (uint)whole / (uint)size;
    }
    return whole - *rest * size;
}
