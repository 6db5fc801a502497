// Loads and stores of `count` lanes that lie `step` elements apart, from element `at` of a buffer on.
// Nothing else is touched. Lanes past `count` hold some valid value.

#if LANES == 1

#define LOAD_STORED(TYPE, buffer, at, step, count) ((__global const ITEM_##TYPE *)(buffer))[at]
#define STORE_STORED(TYPE, buffer, at, step, count, lanes) ((__global ITEM_##TYPE *)(buffer))[at] = (lanes)

#else

// Adjacent elements as a vector, with no more alignment than one of them.
#define RUN_OF(length, type, first) ((__global type##_run##length *)(first))->lanes

// The tests of `step` go the same way all through a launch, so they cost little, and one kernel serves every layout.
// The other cases are functions, so that they are compiled once and not for each tensor. A short run is moved in
// pieces of 8, 4, 2 and 1 elements, which stay in registers. `volatile` keeps the compiler from a CPU's gather and
// scatter instructions, which are slower than single loads and stores.
#define DEFINE_ACCESS(type)                                                                                            \
    typedef struct __attribute__((packed)) { type##16 lanes; } type##_run16;                                           \
    typedef struct __attribute__((packed)) { type##8 lanes; } type##_run8;                                             \
    typedef struct __attribute__((packed)) { type##4 lanes; } type##_run4;                                             \
    typedef struct __attribute__((packed)) { type##2 lanes; } type##_run2;                                             \
    static __attribute__((noinline)) type##16 gather_##type(__global const type *items, long step, int count) {        \
        type##16 lanes = (type##16)(items[(count - 1) * step]);                                                        \
        if (step == 1) {                                                                                               \
            if (count & 2) lanes.s01 = RUN_OF(2, type, items + (count & 12));                                          \
            if (count & 4) lanes.lo = (type##8)(RUN_OF(4, type, items + (count & 8)), lanes.s0123);                    \
            if (count & 8) lanes = (type##16)(RUN_OF(8, type, items), lanes.lo);                                       \
            return lanes;                                                                                              \
        }                                                                                                              \
        volatile __global const type *singly = items;                                                                  \
        NO_UNROLL for (int lane = (count - 1) & 12, last = count - 1; lane >= 0; lane -= 4) {                          \
            const type##4 four = (type##4)(singly[lane * step], singly[AT_MOST(lane + 1, last) * step],                \
                singly[AT_MOST(lane + 2, last) * step], singly[AT_MOST(lane + 3, last) * step]);                       \
            lanes = (type##16)(four, lanes.lo, lanes.s89ab);                                                           \
        }                                                                                                              \
        return lanes;                                                                                                  \
    }                                                                                                                  \
    static __attribute__((noinline)) void scatter_##type(__global type *items, long step, int count, type##16 lanes) { \
        if (step != 1) {                                                                                               \
            const type##16 copy = lanes;                                                                               \
            volatile __global type *singly = items;                                                                    \
            NO_UNROLL for (int lane = 0; lane < count; lane++) singly[lane * step] = ((const type *)&copy)[lane];      \
            return;                                                                                                    \
        }                                                                                                              \
        if (count & 8) RUN_OF(8, type, items) = lanes.lo;                                                              \
        const type##8 eight = count & 8 ? lanes.hi : lanes.lo;                                                         \
        if (count & 4) RUN_OF(4, type, items + (count & 8)) = eight.lo;                                                \
        const type##4 four = count & 4 ? eight.hi : eight.lo;                                                          \
        if (count & 2) RUN_OF(2, type, items + (count & 12)) = four.lo;                                                \
        if (count & 1) items[count - 1] = count & 2 ? four.s2 : four.s0;                                               \
    }                                                                                                                  \
    static inline type##16 load_##type(__global const type *items, long step, int count) {                             \
        if (LIKELY(step == 1 && count == 16)) return RUN_OF(16, type, items);                                          \
        return LIKELY(step == 0) ? (type##16)(items[0]) : gather_##type(items, step, count);                           \
    }                                                                                                                  \
    static inline void store_##type(__global type *items, long step, int count, type##16 lanes) {                      \
        if (LIKELY(step == 1 && count == 16)) {                                                                        \
            RUN_OF(16, type, items) = lanes;                                                                           \
        } else {                                                                                                       \
            scatter_##type(items, step, count, lanes);                                                                 \
        }                                                                                                              \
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
