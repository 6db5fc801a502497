// Lets a .cu file compile unchanged as host C++: the build includes this first. Add what a new kernel needs.
#pragma once

#include <cmath>
#include <cstring>

#include "fibers.h"

#define __device__
#define __forceinline__ inline
// Blocks run one after another, so they can take turns with the same memory.
#define __shared__ static

#define KERNEL(name, Params, threads, blocks)                                                                \
    static void name(const Params &params);                                                                  \
    static const bool name##_added = stand_in::add_kernel(                                                   \
        {#name, sizeof(Params), threads, [](const void *raw) { name(*static_cast<const Params *>(raw)); }}); \
    static void name(const Params &params)

using stand_in::blockDim, stand_in::blockIdx, stand_in::gridDim, stand_in::threadIdx;

// Unlike the host's overloads, these refuse mixed types, which CUDA would convert silently.
template <class T>
T min(T first, T second) {
    return second < first ? second : first;
}
template <class T>
T max(T first, T second) {
    return first < second ? second : first;
}

template <class To, class From>
To copy_bits(const From &from) {
    To to{};
    std::memcpy(&to, &from, min(sizeof to, sizeof from));
    return to;
}

inline float __uint_as_float(unsigned bits) { return copy_bits<float>(bits); }
inline unsigned __float_as_uint(float value) { return copy_bits<unsigned>(value); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline unsigned __umulhi(unsigned first, unsigned second) { return 1ull * first * second >> 32; }
template <class T>
T __ldg(const T *address) {
    return *address;
}

// kernels/intrinsics.cuh
inline float f16_bits_to_float(unsigned short bits) { return copy_bits<_Float16>(bits); }
inline unsigned f16_pair_bits(float low, float high) {
    return copy_bits<unsigned>(_Float16(low)) | copy_bits<unsigned>(_Float16(high)) << 16;
}
inline unsigned bf16_pair_bits(float low, float high) {
    const auto round = [](float value) {
        const unsigned bits = __float_as_uint(value);
        return std::isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    };
    return round(low) | round(high) << 16;
}

inline void __syncthreads(const char *file = __builtin_FILE(), int line = __builtin_LINE()) {
    stand_in::block_barrier(file, line);
}
inline void __threadfence_system() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }

inline unsigned own_lane() { return threadIdx.x % 32; }
inline void __syncwarp(unsigned mask = ~0u) { stand_in::warp_exchange(mask, 0); }

template <class T>
T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
    const unsigned lane = own_lane() / width * width + unsigned(source) % width;
    return copy_bits<T>(stand_in::warp_exchange(mask, copy_bits<unsigned long long>(value))[lane]);
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int flip, int width = 32) {
    const unsigned lane = own_lane() ^ flip;
    return __shfl_sync(mask, value, lane / width > own_lane() / width ? own_lane() : lane);
}
template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned distance, int width = 32) {
    return __shfl_sync(mask, value, own_lane() - (own_lane() % width >= distance ? distance : 0));
}
template <class T>
unsigned __match_any_sync(unsigned mask, T value) {
    const auto bits = copy_bits<unsigned long long>(value);
    const unsigned long long *values = stand_in::warp_exchange(mask, bits);
    unsigned lanes = 0;
    for (unsigned lane = 0; lane < 32; ++lane) lanes |= unsigned(values[lane] == bits) << lane;
    return lanes & mask;
}

// Threads switch only at barriers and warp operations, so a plain update is atomic.
#define STAND_IN_ATOMIC(name, updated)              \
    template <class T>                              \
    T name(T *address, decltype(T() + T()) value) { \
        const T old = *address;                     \
        *address = updated;                         \
        return old;                                 \
    }
STAND_IN_ATOMIC(atomicAdd, old + value)
STAND_IN_ATOMIC(atomicMin, min(old, value))

template <class T>
T atomicCAS(T *address, T expected, T value) {
    const T old = *address;
    if (old == expected) *address = value;
    return old;
}
