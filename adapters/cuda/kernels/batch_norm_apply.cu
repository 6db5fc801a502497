// The elementwise steps: the output of the forward call and the input's gradient in the backward call.
// The output may be an input, so a thread reads each element before it writes it, and touches no other thread's.
#include "batch_norm.cuh"

struct ApplyParams {
    Shape shape;
    // The output, the input, then the gradient of the output.
    Data data[3];
    // Log2 of a block's channels, or for rows of its packets across.
    u32 width_bits;
    PerChannel mean, invstd, weight, bias, sum_dy, sum_dy_xmu;
    Counts counts;
};

namespace {

// The mean is subtracted first: folded into the offset, a large one would cancel the result's digits.
template <class S>
struct alignas(16) Factors {
    S mean, scale, offset, slope;
};

struct Normalize {
    static constexpr int INPUTS = 1;

    template <class S>
    static DEVICE Factors<S> factors(const ApplyParams &params, i64 channel) {
        const S mean = params.mean.at<S>(channel), invstd = params.invstd.at<S>(channel);
        const S weight = params.weight.load_or<S>(channel, 1), bias = params.bias.load_or<S>(channel, 0);
        return {mean, weight * invstd, bias, 0};
    }
    template <class S>
    static DEVICE S apply(const Factors<S> &factors, S x, S) {
        return (x - factors.mean) * factors.scale + factors.offset;
    }
};

struct InputGradient {
    static constexpr int INPUTS = 2;

    template <class S>
    static DEVICE Factors<S> factors(const ApplyParams &params, i64 channel) {
        const S mean = params.mean.at<S>(channel), invstd = params.invstd.at<S>(channel);
        const S sum_dy = params.sum_dy.at<S>(channel), sum_dy_xmu = params.sum_dy_xmu.at<S>(channel);
        const S weight = params.weight.load_or<S>(channel, 1);
        const i64 count = params.counts.total();
        const S share = count == 0 ? 0 : 1 / S(count);
        return {mean, weight * invstd, sum_dy * share, sum_dy_xmu * share * invstd * invstd};
    }
    template <class S>
    static DEVICE S apply(const Factors<S> &factors, S x, S dy) {
        return (dy - factors.offset - (x - factors.mean) * factors.slope) * factors.scale;
    }
};

// `factors_of(lane)` gives the factors of each element.
template <class Op, class T, class FactorsOf>
DEVICE Packet<T> apply_packet(const Packet<T> &x, const Packet<T> &dy, FactorsOf factors_of) {
    Packet<T> result;
#pragma unroll
    for (int lane = 0; lane < Packet<T>::SIZE; lane += 2) {
        result.set_pair(lane, Op::apply(factors_of(lane), x[lane], dy[lane]),
                        Op::apply(factors_of(lane + 1), x[lane + 1], dy[lane + 1]));
    }
    return result;
}

// A block takes one stretch of memory, whatever planes it crosses. A plane is at least a packet long.
template <class Op, class T>
DEVICE void planes(const ApplyParams &params) {
    using S = Wide<T>;
    constexpr int SIZE = Packet<T>::SIZE, BATCH = LOADS / Op::INPUTS;
    constexpr u32 STRETCH = THREADS * BATCH * SIZE;
    const Shape &shape = params.shape;
    const i64 start = i64(blockIdx.x) * STRETCH;
    const u32 length = u32(min(shape.channels * shape.positions - start, i64(STRETCH)));
    T *output = reinterpret_cast<T *>(params.data[0].base) + start;
    const T *x = reinterpret_cast<const T *>(params.data[1].base) + start;
    const T *dy = reinterpret_cast<const T *>(params.data[Op::INPUTS].base) + start;

    // The loads travel while the factors are worked out.
    Packet<T> xs[BATCH] = {}, dys[BATCH] = {};
#pragma unroll
    for (int item = 0; item < BATCH; ++item) {
        const u32 offset = (item * THREADS + threadIdx.x) * SIZE;
        if (offset < length) {
            xs[item] = load_packet<T>(x + offset);
            if (Op::INPUTS == 2) dys[item] = load_packet<T>(dy + offset);
        }
    }

    // A longer plane ends at most once in the stretch, so it can count as STRETCH long. That keeps indices small
    // enough to divide by a multiplication.
    const u64 first_plane = u64(start) / u64(shape.plane);
    const u32 plane = u32(min(shape.plane, i64(STRETCH)));
    const u32 lead = plane - u32(min(i64(first_plane + 1) * shape.plane - start, i64(plane)));
    const u32 reciprocal = ~0u / plane + 1;
    const u32 last = __umulhi(lead + length - 1, reciprocal);
    __shared__ Factors<S> table[STRETCH / SIZE + 2];
#pragma unroll 1
    for (u32 entry = threadIdx.x; entry <= last; entry += THREADS) {
        table[entry] = Op::template factors<S>(params, (first_plane + entry) % u64(shape.channels));
    }
    __syncthreads();

#pragma unroll
    for (int item = 0; item < BATCH; ++item) {
        const u32 offset = (item * THREADS + threadIdx.x) * SIZE;
        if (offset >= length) return;
        const u32 entry = __umulhi(lead + offset, reciprocal);
        const i32 in_first = i32((entry + 1) * plane - (lead + offset));
        const Factors<S> first = table[entry], second = table[min(entry + 1, last)];
        const auto factors_of = [&](int lane) -> Factors<S> {
            const bool early = lane == 0 || lane < in_first;
            return {early ? first.mean : second.mean, early ? first.scale : second.scale,
                    early ? first.offset : second.offset, early ? first.slope : second.slope};
        };
        store_packet(output + offset, apply_packet<Op>(xs[item], dys[item], factors_of));
    }
}

template <class Op, class T>
DEVICE void rows(const ApplyParams &params) {
    using S = Wide<T>;
    constexpr int SIZE = Packet<T>::SIZE, BATCH = LOADS / Op::INPUTS;
    const Shape &shape = params.shape;
    const Data &output = params.data[0], &x = params.data[1], &dy = params.data[Op::INPUTS];
    const u32 width = 1u << params.width_bits;

    // Laid out by lane, then column, so that a warp reads adjacent entries.
    __shared__ Factors<S> table[THREADS];
    const i64 channel = i64(blockIdx.x) * width * SIZE + threadIdx.x;
    if (threadIdx.x < width * SIZE && channel < shape.channels) {
        table[threadIdx.x % SIZE * width + threadIdx.x / SIZE] = Op::template factors<S>(params, channel);
    }
    __syncthreads();
    const Tile tile(params.width_bits);
    if (tile.column * SIZE >= shape.channels) return;
    Factors<S> factors[SIZE];
#pragma unroll
    for (int lane = 0; lane < SIZE; ++lane) factors[lane] = table[lane * width + (threadIdx.x & (width - 1))];

    const i64 column = tile.column * 16;
#pragma unroll 1
    for (i64 position = tile.position; position < shape.positions; position += BATCH * tile.step) {
        Packet<T> xs[BATCH] = {}, dys[BATCH] = {};
#pragma unroll
        for (int item = 0; item < BATCH; ++item) {
            const i64 row = position + item * tile.step;
            if (row < shape.positions) {
                xs[item] = load_packet<T>(x.base + column + row * x.strides[0]);
                if (Op::INPUTS == 2) dys[item] = load_packet<T>(dy.base + column + row * dy.strides[0]);
            }
        }
#pragma unroll
        for (int item = 0; item < BATCH; ++item) {
            const i64 row = position + item * tile.step;
            if (row >= shape.positions) return;
            store_packet(output.base + column + row * output.strides[0],
                         apply_packet<Op>(xs[item], dys[item], [&](int lane) { return factors[lane]; }));
        }
    }
}

template <class Op, class S>
DEVICE void strided(const ApplyParams &params) {
    const Shape &shape = params.shape;
    const Tile tile(params.width_bits);
    if (tile.column >= shape.channels) return;
    const Factors<S> factors = Op::template factors<S>(params, tile.column);
#pragma unroll 1
    for (i64 position = tile.position; position < shape.positions; position += tile.step) {
        char *addresses[1 + Op::INPUTS];
#pragma unroll
        for (int tensor = 0; tensor <= Op::INPUTS; ++tensor) {
            addresses[tensor] = params.data[tensor].base + tile.column * params.data[tensor].channel_stride;
        }
        seek(shape, params.data, position, addresses);
        const S x = load_float<S>(addresses[1], shape.type);
        const S dy = Op::INPUTS == 2 ? load_float<S>(addresses[Op::INPUTS], shape.type) : x;
        store_float(addresses[0], shape.type, Op::apply(factors, x, dy));
    }
}

}  // namespace

KERNELS(normalize, Normalize, ApplyParams, 3)
KERNELS(input_gradient, InputGradient, ApplyParams, 3)
