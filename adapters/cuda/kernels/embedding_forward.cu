// The kernels that read table rows: pooling, plain look-up, and the gradient of the per-sample weights.
#include "embedding.cuh"

namespace {

// Rows that a thread has in flight.
constexpr u32 UNROLL = 4;

// Calls `load` with each good index from `start` to `end`, and sums in their order. Counts the bad ones.
template <class T, class Load>
DEVICE Quad sum_bag(const Lookups &lookups, u32 rows, u32 start, u32 end, u32 &bad, Load load) {
    Quad sum{};
    for (u32 position = start; position < end; position += UNROLL) {
        u64 indices[UNROLL];
        Packed<T> loaded[UNROLL];
        f32 factors[UNROLL];
#pragma unroll
        for (u32 next = 0; next < UNROLL; ++next) indices[next] = lookups.indices[min(position + next, end - 1)];
#pragma unroll
        for (u32 next = 0; next < UNROLL; ++next) {
            const bool in_bag = position + next < end, is_used = in_bag && indices[next] < rows;
            bad += in_bag && !is_used;
            loaded[next] = is_used ? load(i64(indices[next])) : Packed<T>{};
            factors[next] = is_used ? lookups.factor(position + next) : 0.0f;
        }
#pragma unroll
        for (u32 next = 0; next < UNROLL; ++next) sum.add(loaded[next].widened(), factors[next]);
    }
    return sum;
}

// A group for each bag.
template <class T>
DEVICE void pool(const Lookups &lookups) {
    const Group group(lookups.lanes);
    if (group.index >= lookups.bags || lookups.verdict->has_bad_offsets()) return;
    const u32 bag = u32(group.index), span = lookups.span_of(bag);
    const Table &table = lookups.tables[lookups.spans[span].table];
    const u32 rows = table.rows, width = table.width;
    const char *first = table.first;
    const i64 stride = table.stride;
    const bool is_packed = width % 4 == 0 && (u64(first) | u64(stride)) % sizeof(Packed<T>) == 0;
    const u32 start = u32(lookups.offsets[bag]), end = u32(lookups.offsets[bag + 1]);
    u32 bad = 0;
    for (u32 column = 4 * group.lane; column < width; column += 4 * group.lanes) {
        const char *columns = first + column * sizeof(T);
        const auto packed = [&](i64 index) { return *reinterpret_cast<const Packed<T> *>(columns + index * stride); };
        const auto singly = [&](i64 index) {
            const T *at = reinterpret_cast<const T *>(columns + index * stride);
            const auto one = [&](u32 next) { return column + next < width ? widen(at[next]) : 0.0f; };
            return Packed<f32>{{one(0), one(1), one(2), one(3)}};
        };
        bad = 0;
        const Quad sum = is_packed ? sum_bag<T>(lookups, rows, start, end, bad, packed)
                                   : sum_bag<f32>(lookups, rows, start, end, bad, singly);
        const f32 scale = lookups.is_mean ? 1.0f / f32(max(end - start - bad, 1u)) : 1.0f;
        char *result = lookups.spans[span].first + (bag - lookups.spans[span].first_bag) * lookups.spans[span].stride;
        values_of(lookups, span, result, width).store(column, sum.times(scale));
    }
    if (bad == 0 || group.lane != 0) return;
    for (u32 position = start; position < end; ++position) {
        if (u64(lookups.indices[position]) >= rows) lookups.record_bad_index(position);
    }
}

}  // namespace

KERNEL(embedding_pool_f32, Lookups, THREADS, 4) { pool<f32>(params); }
KERNEL(embedding_pool_f16, Lookups, THREADS, 4) { pool<f16>(params); }
KERNEL(embedding_pool_bf16, Lookups, THREADS, 4) { pool<bf16>(params); }

// A group for each index.
KERNEL(embedding_copy_rows, Lookups, THREADS, 6) {
    const Group group(params.lanes);
    if (group.index >= params.count || params.verdict->has_bad_offsets()) return;
    const Place place = params.locate(u32(group.index));
    const Table &table = params.tables[params.spans[place.span].table];
    const bool is_good = u64(place.index) < table.rows;
    if (!is_good && group.lane == 0) params.record_bad_index(u32(group.index));
    const Row from = row_of(params, table, is_good ? place.index : 0);
    const Row to = values_of(params, place.span, place.values, table.width);
    for (u32 column = 4 * group.lane; column < to.width; column += 4 * group.lanes) {
        to.store(column, is_good ? from.load(column) : Quad{});
    }
}

struct DotParams {
    Lookups lookups;
    Floats output;
    f32 max_gradient;
};

// A group for each index, once the call is known to be good.
KERNEL(embedding_dot, DotParams, THREADS, 6) {
    const Lookups &lookups = params.lookups;
    const Group group(lookups.lanes);
    if (group.index >= lookups.count || lookups.verdict->failed()) return;
    const Place place = lookups.locate(u32(group.index));
    const Table &table = lookups.tables[lookups.spans[place.span].table];
    f32 sum = 0;
    if (u64(place.index) < table.rows) {
        const Row row = row_of(lookups, table, place.index);
        const Row gradient = values_of(lookups, place.span, place.values, table.width);
        for (u32 column = 4 * group.lane; column < row.width; column += 4 * group.lanes) {
            sum += row.load(column).dot(gradient.load(column).clamped(params.max_gradient));
        }
    }
    sum = group.sum(sum);
    if (group.lane == 0) params.output[u32(group.index)] = sum;
}
