// Two sums for each channel, in one pass: the moments of the forward call and the sums of the backward call.
//
// A thread adds up a short run in the statistics' type. From there on sums are f64 and meet in a fixed tree, with no
// atomics, so every run gives the same bits. If several blocks share a channel, a second kernel adds their sums.
#include "batch_norm.cuh"

namespace {

struct alignas(16) Sums {
    f64 first, second;

    DEVICE void operator+=(const Sums &other) {
        first += other.first;
        second += other.second;
    }
};

template <class S>
struct Run {
    S center, first, second;
};

}  // namespace

struct ReduceParams {
    Shape shape;
    // The input, then the gradient of the output.
    Data data[2];
    // `[splits, C]`.
    void *partials;
    u32 splits;
    // Log2 of a block's channels, or for rows of its packets across.
    u32 width_bits;
    PerChannel mean, invstd;
    // Forward: the mean's low part and M2. Backward: sum_dy and sum_dy_xmu.
    PerChannel first, second;
    PerChannel grad_weight, grad_bias;
    i64 *count;
    f64 eps;
};

namespace {

// Sums distances and their squares. A thread measures from an element near its own, which keeps the squares small
// whatever the mean, and confines an outlier's rounding to one short run. In f64 all measure from the channel's first.
struct Moments {
    static constexpr int INPUTS = 1;

    template <class S>
    static DEVICE S center(const ReduceParams &, i64, S sample) {
        return sample;
    }
    template <class S>
    static DEVICE void add(Run<S> &run, S x, S, bool present) {
        const S distance = present ? x - run.center : 0;
        run.first += distance;
        run.second += distance * distance;
    }
    template <class S>
    static DEVICE Sums total(const Run<S> &run, u32 count, f64 origin) {
        const f64 shift = run.center - origin, first = run.first + count * shift;
        return {first, run.second + shift * (run.first + first)};
    }
    template <class S>
    static DEVICE void finish(const ReduceParams &params, i64 channel, const Sums &sums, f64 origin) {
        const bool empty = params.shape.positions == 0;
        const f64 share = empty ? 0 : 1 / f64(params.shape.positions);
        const f64 offset = sums.first * share, m2 = not_negative(sums.second - sums.first * offset);
        const S mean = S(origin + offset);
        params.mean.at<S>(channel) = mean;
        if (params.invstd.base) {
            params.invstd.at<S>(channel) = empty ? 0 : S(1 / sqrt(m2 * share + params.eps));
        } else {
            params.first.at<S>(channel) = S((origin - mean) + offset);
            params.second.at<S>(channel) = S(m2);
        }
    }
};

struct Gradients {
    static constexpr int INPUTS = 2;

    template <class S>
    static DEVICE S center(const ReduceParams &params, i64 channel, S) {
        return params.mean.at<S>(channel);
    }
    template <class S>
    static DEVICE void add(Run<S> &run, S x, S dy, bool present) {
        run.first += present ? dy : 0;
        run.second = present ? run.second + dy * (x - run.center) : run.second;
    }
    template <class S>
    static DEVICE Sums total(const Run<S> &run, u32, f64) {
        return {run.first, run.second};
    }
    template <class S>
    static DEVICE void finish(const ReduceParams &params, i64 channel, const Sums &sums, f64) {
        const f64 invstd = params.shape.positions == 0 ? 0 : params.invstd.at<S>(channel);
        if (params.first.base) params.first.at<S>(channel) = S(sums.first);
        if (params.second.base) params.second.at<S>(channel) = S(sums.second);
        if (params.grad_weight.base) params.grad_weight.store(channel, invstd * sums.second);
        if (params.grad_bias.base) params.grad_bias.store(channel, sums.first);
    }
};

// The channel's first element, where `Op` needs it. `T` is void if the type is known only at run time.
template <class Op, class T>
DEVICE f64 origin_of(const ReduceParams &params, i64 channel, const T *) {
    if (Op::INPUTS == 2) return 0;
    return widen(*reinterpret_cast<const T *>(params.data[0].base + channel * params.data[0].channel_stride));
}
template <class Op>
DEVICE f64 origin_of(const ReduceParams &params, i64 channel, const void *) {
    if (Op::INPUTS == 2 || params.shape.positions == 0) return 0;
    return load_float<f64>(params.data[0].base + channel * params.data[0].channel_stride, params.shape.type);
}

// Adds the block's sums for each of its `1 << bits` channels and stores the results. The low bits of `slot`, which
// differs between threads, are the channel within the block.
template <class Op, class S, class T>
DEVICE void conclude(const ReduceParams &params, const Sums &sums, u32 slot, u32 bits, const T *type) {
    __shared__ Sums tree[THREADS];
    tree[slot] = sums;
#pragma unroll 1
    for (u32 half = THREADS / 2; half >> bits != 0; half /= 2) {
        __syncthreads();
        if (threadIdx.x < half) tree[threadIdx.x] += tree[threadIdx.x + half];
    }
    if (params.count && (blockIdx.x | blockIdx.y | threadIdx.x) == 0) *params.count = params.shape.positions;
    const i64 channel = (i64(blockIdx.x) << bits) + threadIdx.x;
    if (threadIdx.x >> bits != 0 || channel >= params.shape.channels) return;
    if (gridDim.y > 1) {
        static_cast<Sums *>(params.partials)[blockIdx.y * params.shape.channels + channel] = tree[threadIdx.x];
    } else {
        Op::template finish<S>(params, channel, tree[threadIdx.x], origin_of<Op>(params, channel, type));
    }
}

// A team of adjacent threads walks the aligned packets that cover its channel's planes, and masks what lies outside.
template <class Op, class T>
DEVICE void planes(const ReduceParams &params) {
    using S = Wide<T>;
    constexpr int SIZE = Packet<T>::SIZE, BATCH = LOADS / Op::INPUTS;
    const Shape &shape = params.shape;
    const T *x = reinterpret_cast<const T *>(params.data[0].base);
    const T *dy = reinterpret_cast<const T *>(params.data[Op::INPUTS - 1].base);
    const u32 team = THREADS >> params.width_bits, member = threadIdx.x & (team - 1), own = threadIdx.x / team;
    const i64 channel = (i64(blockIdx.x) << params.width_bits) + own;
    const i32 plane = i32(shape.plane);
    // A plane starts at a multiple of the lowest bit of its size, so at most this far into a packet.
    const i32 slack = SIZE - min(plane & -plane, SIZE);
    const u32 packets = (plane + slack + SIZE - 1) / SIZE;
    const u32 first = blockIdx.y * team + member, step = gridDim.y * team;
    const i64 sample_stride = shape.channels * plane, end = shape.channels * shape.positions;
    const i64 start_step = step / packets * sample_stride;
    const u32 packet_step = step % packets;
    i64 start = first / packets * sample_stride + channel * plane;
    u32 packet = first % packets;

    Sums sums = {0, 0};
    if (channel < shape.channels && start < end) {
        const f64 origin = origin_of<Op>(params, channel, x);
        Run<S> run = {Op::center(params, channel, widen(x[start + min(i32(packet) * SIZE, plane - 1)])), 0, 0};
        u32 count = 0;
#pragma unroll 1
        while (start < end) {
            Packet<T> xs[BATCH], dys[BATCH];
            u32 masks[BATCH];
#pragma unroll
            for (int item = 0; item < BATCH; ++item) {
                // From the plane's first element to the packet's.
                const i32 lead = i32(packet) * SIZE - i32(start & (SIZE - 1));
                const i32 stop = start < end ? max(min(plane - lead, SIZE), 0) : 0;
                masks[item] = ((1u << stop) - 1) & (~0u << max(-lead, 0));
                // A packet with nothing to add reads the first one, so that no branch holds back the loads.
                const i64 offset = stop > 0 ? start + lead : 0;
                xs[item] = load_packet<T>(x + offset);
                dys[item] = Op::INPUTS == 2 ? load_packet<T>(dy + offset) : xs[item];
                packet += packet_step;
                start += start_step + (packet >= packets ? sample_stride : 0);
                packet -= packet >= packets ? packets : 0;
            }
#pragma unroll
            for (int item = 0; item < BATCH; ++item) {
                count += __popc(masks[item]);
#pragma unroll
                for (int lane = 0; lane < SIZE; ++lane) {
                    Op::add(run, xs[item][lane], dys[item][lane], (masks[item] & (1u << lane)) != 0);
                }
            }
        }
        sums = Op::total(run, count, origin);
    }
    conclude<Op, S>(params, sums, (member << params.width_bits) + own, params.width_bits, x);
}

template <class Op, class T>
DEVICE void rows(const ReduceParams &params) {
    using S = Wide<T>;
    constexpr int SIZE = Packet<T>::SIZE, BATCH = LOADS / Op::INPUTS;
    constexpr u32 SIZE_BITS = SIZE == 8 ? 3 : SIZE / 2;
    const Shape &shape = params.shape;
    const Data &x = params.data[0], &dy = params.data[Op::INPUTS - 1];
    const Tile tile(params.width_bits);

    Run<S> runs[SIZE] = {};
    u32 count = 0;
    if (tile.column * SIZE < shape.channels && tile.position < shape.positions) {
        const char *x_column = x.base + tile.column * 16, *dy_column = dy.base + tile.column * 16;
        const Packet<T> samples = load_packet<T>(x_column + tile.position * x.strides[0]);
#pragma unroll
        for (int lane = 0; lane < SIZE; ++lane) {
            runs[lane].center = Op::center(params, tile.column * SIZE + lane, samples[lane]);
        }
#pragma unroll 1
        for (i64 position = tile.position; position < shape.positions; position += BATCH * tile.step) {
            Packet<T> xs[BATCH], dys[BATCH];
#pragma unroll
            for (int item = 0; item < BATCH; ++item) {
                // Past the end it reads the last row again, so that no branch holds back the loads.
                const i64 row = min(position + item * tile.step, shape.positions - 1);
                xs[item] = load_packet<T>(x_column + row * x.strides[0]);
                dys[item] = Op::INPUTS == 2 ? load_packet<T>(dy_column + row * dy.strides[0]) : xs[item];
            }
#pragma unroll
            for (int item = 0; item < BATCH; ++item) {
                const bool present = position + item * tile.step < shape.positions;
                count += present;
#pragma unroll
                for (int lane = 0; lane < SIZE; ++lane) Op::add(runs[lane], xs[item][lane], dys[item][lane], present);
            }
        }
    }

    // Deal the runs out again, so that each thread holds SIZE runs of one channel.
    __shared__ Run<S> all_runs[THREADS * SIZE];
    __shared__ u32 counts[THREADS];
#pragma unroll
    for (int lane = 0; lane < SIZE; ++lane) all_runs[threadIdx.x * SIZE + lane] = runs[lane];
    counts[threadIdx.x] = count;
    __syncthreads();
    const u32 bits = params.width_bits + SIZE_BITS;
    const i64 channel = Tile(bits).column;
    const T *type = nullptr;
    Sums sums = {0, 0};
    if (channel < shape.channels) {
        const f64 origin = origin_of<Op>(params, channel, type);
#pragma unroll 1
        for (u32 run = threadIdx.x; run < THREADS * SIZE; run += THREADS) {
            sums += Op::total(all_runs[run], counts[run / SIZE], origin);
        }
    }
    conclude<Op, S>(params, sums, threadIdx.x, bits, type);
}

template <class Op, class S>
DEVICE void strided(const ReduceParams &params) {
    const Shape &shape = params.shape;
    const Tile tile(params.width_bits);
    const void *type = nullptr;
    Sums sums = {0, 0};
    if (tile.column < shape.channels) {
        Run<S> run = {};
        u32 count = 0;
#pragma unroll 1
        for (i64 position = tile.position; position < shape.positions; position += tile.step) {
            char *addresses[Op::INPUTS];
#pragma unroll
            for (int input = 0; input < Op::INPUTS; ++input) {
                addresses[input] = params.data[input].base + tile.column * params.data[input].channel_stride;
            }
            seek(shape, params.data, position, addresses);
            const S x = load_float<S>(addresses[0], shape.type);
            if (count++ == 0) run.center = Op::center(params, tile.column, x);
            Op::add(run, x, Op::INPUTS == 2 ? load_float<S>(addresses[Op::INPUTS - 1], shape.type) : x, true);
        }
        sums = Op::total(run, count, origin_of<Op>(params, tile.column, type));
    }
    conclude<Op, S>(params, sums, threadIdx.x, params.width_bits, type);
}

// With no splits, this gives the results for an empty input.
template <class Op, class S>
DEVICE void add_partials(const ReduceParams &params) {
    const Tile tile(params.width_bits);
    Sums sums = {0, 0};
    if (tile.column < params.shape.channels) {
#pragma unroll 4
        for (u32 split = u32(tile.position); split < params.splits; split += u32(tile.step)) {
            sums += static_cast<const Sums *>(params.partials)[split * params.shape.channels + tile.column];
        }
    }
    conclude<Op, S>(params, sums, threadIdx.x, params.width_bits, static_cast<const void *>(nullptr));
}

}  // namespace

KERNELS(moments, Moments, ReduceParams, 4)
KERNEL(moments_partials_f32, ReduceParams, THREADS, 4) { add_partials<Moments, f32>(params); }
KERNEL(moments_partials_f64, ReduceParams, THREADS, 4) { add_partials<Moments, f64>(params); }

KERNELS(gradient_sums, Gradients, ReduceParams, 4)
KERNEL(gradient_sums_partials_f32, ReduceParams, THREADS, 4) { add_partials<Gradients, f32>(params); }
KERNEL(gradient_sums_partials_f64, ReduceParams, THREADS, 4) { add_partials<Gradients, f64>(params); }
