// A stable radix sort of keys with their positions, eight bits to a pass, and the numbering of distinct keys.
#include "embedding.cuh"

namespace {

constexpr u32 WARPS = THREADS / 32;
constexpr u32 DIGITS = THREADS;
constexpr u32 KEYS_PER_THREAD = 8;
constexpr u32 TILE = THREADS * KEYS_PER_THREAD;

DEVICE u32 warp_inclusive_sum(u32 value) {
    for (u32 distance = 1; distance < 32; distance *= 2) {
        const u32 earlier = __shfl_up_sync(~0u, value, distance);
        if (threadIdx.x % 32 >= distance) value += earlier;
    }
    return value;
}

// A kernel may call this once.
DEVICE u32 block_exclusive_sum(u32 value) {
    __shared__ u32 warp_sums[WARPS];
    u32 sum = warp_inclusive_sum(value);
    if (threadIdx.x % 32 == 31) warp_sums[threadIdx.x / 32] = sum;
    __syncthreads();
    for (u32 warp = 0; warp < threadIdx.x / 32; ++warp) sum += warp_sums[warp];
    return sum - value;
}

}  // namespace

struct ScanParams {
    // [rows, length], replaced by the sums of the earlier values in their row.
    u32 *counts;
    u32 *totals;
    u32 rows;
    u32 length;
};

// A warp for each row.
KERNEL(embedding_scan, ScanParams, THREADS, 4) {
    const u32 row = u32(thread_index() / 32), lane = threadIdx.x % 32;
    if (row >= params.rows) return;
    u32 *counts = params.counts + u64(row) * params.length, total = 0;
    for (u32 start = 0; start < params.length; start += 32) {
        const bool is_inside = start + lane < params.length;
        const u32 count = is_inside ? counts[start + lane] : 0, sum = warp_inclusive_sum(count);
        if (is_inside) counts[start + lane] = total + sum - count;
        total += __shfl_sync(~0u, sum, 31);
    }
    if (lane == 0 && params.totals) params.totals[row] = total;
}

struct PassParams {
    const u64 *keys;
    const u32 *positions;
    u64 *sorted_keys;
    u32 *sorted_positions;
    // [DIGITS, tiles] and [DIGITS].
    u32 *counts;
    const u32 *totals;
    u32 count;
    u32 shift;

    DEVICE u32 digit(u64 key) const { return u32(key >> shift) % DIGITS; }
    DEVICE u32 &own_count() const { return counts[u64(threadIdx.x) * gridDim.x + blockIdx.x]; }
};

// A block for each tile.
KERNEL(embedding_count_digits, PassParams, THREADS, 4) {
    __shared__ u32 counts[DIGITS];
    counts[threadIdx.x] = 0;
    __syncthreads();
    const u32 end = min(params.count, (blockIdx.x + 1) * TILE);
    for (u32 index = blockIdx.x * TILE + threadIdx.x; index < end; index += THREADS) {
        atomicAdd(&counts[params.digit(params.keys[index])], 1u);
    }
    __syncthreads();
    params.own_count() = counts[threadIdx.x];
}

// A block for each tile, after the counts are scanned. Each warp takes one stretch of it, 32 keys at a time.
KERNEL(embedding_scatter, PassParams, THREADS, 4) {
    __shared__ u32 places[WARPS][DIGITS];
    const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const u32 start = blockIdx.x * TILE + warp * 32 * KEYS_PER_THREAD;
    for (u32 other = 0; other < WARPS; ++other) places[other][threadIdx.x] = 0;
    u32 place = block_exclusive_sum(params.totals[threadIdx.x]) + params.own_count();

    u64 keys[KEYS_PER_THREAD];
    u32 ranks[KEYS_PER_THREAD] = {};
#pragma unroll
    for (u32 round = 0; round < KEYS_PER_THREAD; ++round) {
        keys[round] = params.keys[min(start + 32 * round + lane, params.count - 1)];
    }
#pragma unroll
    for (u32 round = 0; round < KEYS_PER_THREAD; ++round) {
        if (start + 32 * round >= params.count) continue;
        const u32 digit = params.digit(keys[round]);
        const bool is_inside = start + 32 * round + lane < params.count;
        const u32 peers = __match_any_sync(~0u, is_inside ? digit : DIGITS);
        const u32 earlier = __popc(peers & ((1u << lane) - 1));
        ranks[round] = places[warp][digit] + earlier;
        __syncwarp();
        if (is_inside && earlier == 0) places[warp][digit] += __popc(peers);
        __syncwarp();
    }
    __syncthreads();
    for (u32 other = 0; other < WARPS; ++other) {
        const u32 count = places[other][threadIdx.x];
        places[other][threadIdx.x] = place;
        place += count;
    }
    __syncthreads();
#pragma unroll
    for (u32 round = 0; round < KEYS_PER_THREAD; ++round) {
        const u32 from = start + 32 * round + lane;
        if (from >= params.count) continue;
        const u32 to = places[warp][params.digit(keys[round])] + ranks[round];
        params.sorted_keys[to] = keys[round];
        params.sorted_positions[to] = params.positions[from];
    }
}

struct RankParams {
    const u64 *keys;
    // The distinct keys before a place are `block_ranks[place / THREADS] + ranks[place]`, once the first are scanned.
    u32 *ranks;
    u32 *block_ranks;
    const Table *tables;
    // For each table, the distinct keys up to its end.
    u64 *table_ends;
    u32 count;
    u32 table_count;
};

// A thread for each sorted key, and one for the end.
KERNEL(embedding_rank_keys, RankParams, THREADS, 4) {
    const u32 place = u32(thread_index());
    const u32 is_first = place < params.count && (place == 0 || params.keys[place] != params.keys[place - 1]);
    const u32 rank = block_exclusive_sum(is_first);
    if (place <= params.count) params.ranks[place] = rank;
    if (threadIdx.x == THREADS - 1) params.block_ranks[blockIdx.x] = rank + is_first;
}

// A thread for each table.
KERNEL(embedding_count_rows, RankParams, THREADS, 4) {
    if (thread_index() >= params.table_count) return;
    const Table &table = params.tables[thread_index()];
    const u64 end = table.first_key + table.rows;
    const u32 place = last_reached(params.count + 1, [&](u32 at) { return params.keys[at - 1] < end; });
    params.table_ends[thread_index()] = params.block_ranks[place / THREADS] + params.ranks[place];
}
