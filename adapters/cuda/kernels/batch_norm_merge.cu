// Merges the ranks' statistics in rank order and in f64, so that every rank gets the same bits.
#include "batch_norm.cuh"

// One value for each rank and channel.
struct PerRank {
    PerChannel first;
    i64 rank_stride;

    DEVICE f64 load(i64 rank, i64 channel) const {
        return load_float<f64>(first.base + rank * rank_stride + channel * first.stride, first.type);
    }
};

struct MergeParams {
    i64 channels;
    Counts counts;
    // With `lows`, the low parts of the means, `spreads` holds M2. Without, it holds invstd.
    PerRank means, lows, spreads;
    f64 momentum, eps;
    PerChannel running_mean, running_var, mean, invstd;
    i64 *count;
};

namespace {

DEVICE void blend(const PerChannel &running, i64 channel, f64 momentum, f64 value) {
    if (running.base) running.store(channel, (1 - momentum) * running.load<f64>(channel) + momentum * value);
}

}  // namespace

KERNEL(merge_statistics, MergeParams, THREADS, 4) {
    const i64 channel = i64(blockIdx.x) * THREADS + threadIdx.x;
    if (params.count && channel == 0) *params.count = params.counts.total();
    if (channel >= params.channels) return;

    // The mean is `origin + offset`, so that the low parts count for f64 too.
    f64 total = 0, origin = 0, offset = 0, m2 = 0;
#pragma unroll 1
    for (i64 rank = 0; rank < params.counts.ranks; ++rank) {
        const f64 count = f64(params.counts[rank]);
        if (count == 0) continue;
        const bool moments = params.lows.first.base != nullptr;
        const f64 high = params.means.load(rank, channel), spread = params.spreads.load(rank, channel);
        const f64 low = moments ? params.lows.load(rank, channel) : 0;
        if (total == 0) origin = high;
        const f64 distance = (high - origin) + low - offset, share = count / (total + count);
        offset += distance * share;
        m2 += moments ? spread : not_negative(1 / (spread * spread) - params.eps) * count;
        m2 += distance * distance * total * share;
        total += count;
    }
    params.mean.store(channel, origin + offset);
    params.invstd.store(channel, total == 0 ? 0 : 1 / sqrt(m2 / total + params.eps));
    if (total > 0) blend(params.running_mean, channel, params.momentum, origin + offset);
    if (total > 1) blend(params.running_var, channel, params.momentum, m2 / (total - 1));
}
