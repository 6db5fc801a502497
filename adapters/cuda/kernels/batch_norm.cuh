// How the batch-norm kernels see their tensors; src/batch_norm/layout.rs fills these in.
//
// Each operator has three kernels, and the host picks by layout:
//   planes   contiguous [N, C, plane]. Packets are aligned in memory, so one may span two channels.
//   rows     [positions, C] with adjacent channels. A thread keeps one packet's worth of channels.
//   strided  anything else, an element at a time.
#pragma once

#include "common.cuh"

constexpr u32 THREADS = 256;
// The 16-byte loads that a thread has in flight, over all its inputs.
constexpr int LOADS = 4;
constexpr int POSITION_DIMS = 4;

// One value for each channel. `base` is null if the tensor is absent, and `stride` is in bytes.
struct PerChannel {
    char *base;
    i64 stride;
    FloatType type;

    // For statistics, whose type follows from the data's.
    template <class S>
    DEVICE S &at(i64 channel) const {
        return *reinterpret_cast<S *>(base + channel * stride);
    }
    template <class S>
    DEVICE S load(i64 channel) const {
        return load_float<S>(base + channel * stride, type);
    }
    template <class S>
    DEVICE S load_or(i64 channel, S absent) const {
        return base ? load<S>(channel) : absent;
    }
    template <class S>
    DEVICE void store(i64 channel, S value) const {
        store_float(base + channel * stride, type, value);
    }
};

// Each rank's elements per channel.
struct Counts {
    const i64 *base;
    i64 stride;
    i64 ranks;

    DEVICE i64 operator[](i64 rank) const { return max(base[rank * stride], 0ll); }
    DEVICE i64 total() const {
        i64 sum = 0;
#pragma unroll 1
        for (i64 rank = 0; rank < ranks; ++rank) sum += (*this)[rank];
        return sum;
    }
};

// A tensor of the input's shape. Strides are in bytes, and those of positions run from the innermost outwards.
struct Data {
    char *base;
    i64 channel_stride;
    i64 strides[POSITION_DIMS];
};

struct Shape {
    i64 channels;
    // Elements per channel: the product of `sizes`.
    i64 positions;
    i64 sizes[POSITION_DIMS];
    i64 plane;
    i32 dims;
    FloatType type;
};

// Moves each tensor's address from position 0 to `position`.
template <int COUNT>
DEVICE void seek(const Shape &shape, const Data *tensors, i64 position, char *(&addresses)[COUNT]) {
#pragma unroll 1
    for (i32 dim = 0; dim < shape.dims; ++dim) {
        const i64 outer = dim + 1 < shape.dims ? u64(position) / u64(shape.sizes[dim]) : 0;
        const i64 index = position - outer * shape.sizes[dim];
#pragma unroll
        for (int tensor = 0; tensor < COUNT; ++tensor) addresses[tensor] += index * tensors[tensor].strides[dim];
        position = outer;
    }
}

// Spreads a grid over columns and positions: a block is `1 << width_bits` columns wide, and blockIdx.y splits the rest.
struct Tile {
    i64 column;
    i64 position;
    i64 step;

    DEVICE explicit Tile(u32 width_bits)
        : column((i64(blockIdx.x) << width_bits) + (threadIdx.x & ((1u << width_bits) - 1))),
          position((blockIdx.y * THREADS + threadIdx.x) >> width_bits),
          step((gridDim.y * THREADS) >> width_bits) {}
};

// Rounding may leave a sum of squares below zero. A NaN stays.
DEVICE f64 not_negative(f64 value) { return value < 0 ? 0 : value; }

// The ten kernels of an operator, from the templates `planes`, `rows` and `strided`.
#define KERNELS_OF_TYPE(name, Op, Params, blocks, T)                               \
    KERNEL(name##_planes_##T, Params, THREADS, blocks) { planes<Op, T>(params); } \
    KERNEL(name##_rows_##T, Params, THREADS, blocks) { rows<Op, T>(params); }
#define KERNELS(name, Op, Params, blocks)                                             \
    KERNELS_OF_TYPE(name, Op, Params, blocks, f16)                                    \
    KERNELS_OF_TYPE(name, Op, Params, blocks, bf16)                                   \
    KERNELS_OF_TYPE(name, Op, Params, blocks, f32)                                    \
    KERNELS_OF_TYPE(name, Op, Params, blocks, f64)                                    \
    KERNEL(name##_strided_f32, Params, THREADS, blocks) { strided<Op, f32>(params); } \
    KERNEL(name##_strided_f64, Params, THREADS, blocks) { strided<Op, f64>(params); }
