// What only NVIDIA's compiler understands. The tests' stand-in driver has a host version of each.
#pragma once

// A kernel takes one struct, `params`. `blocks` of `threads` must fit on a multiprocessor, which caps its registers.
#define KERNEL(name, Params, threads, blocks) \
    extern "C" __global__ void __launch_bounds__(threads, blocks) name(const __grid_constant__ Params params)

__device__ __forceinline__ float f16_bits_to_float(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

// Both round to the nearest even value. The instruction puts its first source in the upper half.
__device__ __forceinline__ unsigned f16_pair_bits(float low, float high) {
    unsigned bits;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    return bits;
}

__device__ __forceinline__ unsigned bf16_pair_bits(float low, float high) {
    unsigned bits;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    return bits;
}
