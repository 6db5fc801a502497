// What the embedding kernels share: a call's description, as src/embedding/lookups.rs makes it, and access to rows.
#pragma once

#include "common.cuh"

constexpr u32 THREADS = 256;
constexpr u32 NOWHERE = ~0u;

// An i32 or i64 tensor of one dimension. All strides here are in bytes.
struct Integers {
    const char *first;
    i64 stride;
    u64 size;

    DEVICE i64 operator[](u32 index) const {
        const void *address = first + index * stride;
        return size == 8 ? __ldg(static_cast<const i64 *>(address)) : __ldg(static_cast<const i32 *>(address));
    }
};

struct Floats {
    char *first;
    i64 stride;

    DEVICE f32 &operator[](u32 index) const { return *reinterpret_cast<f32 *>(first + index * stride); }
};

struct Table {
    char *first;
    i64 stride;
    Floats states;
    // The rows of the tables before it. A row's sort key is this plus its index.
    u64 first_key;
    u32 rows;
    u32 width;
};

// Bags of one table whose results, or gradients, lie at even distances.
struct Span {
    char *first;
    i64 stride;
    i64 column_stride;
    u32 first_bag;
    u32 table;
    // Its feature or piece, for errors.
    u64 number;
};

// The first bad positions, or NOWHERE.
struct Verdict {
    u32 bad_offset;
    u32 bad_index;
    u64 skipped;

    // Known from the first kernel on. No other reads through the offsets without asking.
    DEVICE bool has_bad_offsets() const { return bad_offset != NOWHERE; }
    DEVICE bool failed() const { return has_bad_offsets() || bad_index != NOWHERE; }
};

// Where an index belongs.
struct Place {
    u32 span;
    u32 bag;
    i64 index;
    // Its bag's result or gradient.
    char *values;
};

// The last of `count` items that `is_reached`, which holds for the first and then for ever fewer.
template <class Predicate>
DEVICE u32 last_reached(u32 count, Predicate is_reached) {
    u32 low = 0;
    while (count > 1) {
        const u32 half = count / 2;
        if (is_reached(low + half)) low += half;
        count -= half;
    }
    return low;
}

struct Lookups {
    Verdict *verdict;
    const Table *tables;
    const Span *spans;
    // For `embedding_bags_apply`, each span's own indices; every index is then a bag, and there are no offsets.
    const Integers *pieces;
    Integers indices;
    Integers offsets;
    Floats per_sample_weights;
    u32 table_count;
    u32 span_count;
    u32 count;
    u32 bags;
    u32 is_pooled;
    u32 is_mean;
    u32 is_lenient;
    // A group of this many threads, a power of two within a warp, works on one row, four columns each.
    u32 lanes;
    FloatType weight_type;
    FloatType value_type;

    DEVICE u32 span_of(u32 bag) const {
        return last_reached(span_count, [&](u32 span) { return spans[span].first_bag <= bag; });
    }

    DEVICE Place locate(u32 position) const {
        const u32 bag = pieces ? position : last_reached(bags, [&](u32 at) { return offsets[at] <= i64(position); });
        const u32 span = span_of(bag), within = bag - spans[span].first_bag;
        const i64 index = pieces ? pieces[span][within] : indices[position];
        return {span, bag, index, spans[span].first + (is_pooled ? within : position) * spans[span].stride};
    }

    DEVICE f32 factor(u32 position) const { return per_sample_weights.first ? per_sample_weights[position] : 1.0f; }

    DEVICE void record_bad_index(u32 position) const {
        if (is_lenient) {
            atomicAdd(&verdict->skipped, u64(1));
        } else {
            atomicMin(&verdict->bad_index, position);
        }
    }
};

DEVICE u64 thread_index() { return u64(blockIdx.x) * THREADS + threadIdx.x; }

struct Group {
    u64 index;
    u32 lane;
    u32 lanes;

    DEVICE explicit Group(u32 size)
        : index(thread_index() >> (__ffs(size) - 1)), lane(threadIdx.x & (size - 1)), lanes(size) {}

    DEVICE u32 mask() const { return ~0u >> (32 - lanes) << (threadIdx.x % 32 - lane); }

    // The same bits in every lane.
    DEVICE f32 sum(f32 value) const {
        for (u32 flip = lanes / 2; flip > 0; flip /= 2) value += __shfl_xor_sync(mask(), value, flip);
        return value;
    }
};

// Four neighbouring columns.
struct alignas(16) Quad {
    f32 a, b, c, d;

    DEVICE void add(const Quad &other, f32 factor) {
        a = fmaf(other.a, factor, a);
        b = fmaf(other.b, factor, b);
        c = fmaf(other.c, factor, c);
        d = fmaf(other.d, factor, d);
    }
    DEVICE f32 dot(const Quad &other) const { return a * other.a + b * other.b + c * other.c + d * other.d; }
    DEVICE Quad times(f32 factor) const { return {a * factor, b * factor, c * factor, d * factor}; }

    // A NaN stays a NaN.
    DEVICE Quad clamped(f32 limit) const {
        const auto clamp = [limit](f32 value) { return value > limit ? limit : value < -limit ? -limit : value; };
        return {clamp(a), clamp(b), clamp(c), clamp(d)};
    }
};

// Four aligned elements of T as they lie in memory.
template <class T>
struct alignas(8) Packed {
    u32 low, high;

    static DEVICE Packed of(const Quad &quad) {
        return {Packet<T>::pair_of(T(), quad.a, quad.b), Packet<T>::pair_of(T(), quad.c, quad.d)};
    }
    DEVICE Quad widened() const {
        const auto half = [](u32 pair, bool upper) { return Packet<T>::half_of(T(), pair, upper); };
        return {half(low, false), half(low, true), half(high, false), half(high, true)};
    }
};

template <>
struct Packed<f32> {
    Quad quad;

    DEVICE Quad widened() const { return quad; }
};

DEVICE u32 size_of(FloatType type) { return type == FloatType::F32 ? 4 : 2; }

// A row of any float type and stride. Four columns move in one access where they can.
struct Row {
    char *first;
    i64 stride;
    FloatType type;
    u32 width;

    DEVICE bool is_packed(u32 column) const {
        return stride == size_of(type) && column + 4 <= width && (u64(first) & (4 * size_of(type) - 1)) == 0;
    }

    // Zeros past the end.
    DEVICE Quad load(u32 column) const {
        const char *at = first + column * stride;
        if (is_packed(column)) {
            if (type == FloatType::F32) return *reinterpret_cast<const Quad *>(at);
            if (type == FloatType::F16) return Packed<f16>(*reinterpret_cast<const Packed<f16> *>(at)).widened();
            return Packed<bf16>(*reinterpret_cast<const Packed<bf16> *>(at)).widened();
        }
        const auto one = [&](u32 next) {
            return column + next < width ? load_float<f32>(at + next * stride, type) : 0.0f;
        };
        return {one(0), one(1), one(2), one(3)};
    }

    DEVICE void store(u32 column, const Quad &quad) const {
        char *at = first + column * stride;
        if (!is_packed(column)) {
            store_float(at, type, quad.a);
            if (column + 1 < width) store_float(at + stride, type, quad.b);
            if (column + 2 < width) store_float(at + 2 * stride, type, quad.c);
            if (column + 3 < width) store_float(at + 3 * stride, type, quad.d);
        } else if (type == FloatType::F32) {
            *reinterpret_cast<Quad *>(at) = quad;
        } else if (type == FloatType::F16) {
            *reinterpret_cast<Packed<f16> *>(at) = Packed<f16>::of(quad);
        } else {
            *reinterpret_cast<Packed<bf16> *>(at) = Packed<bf16>::of(quad);
        }
    }
};

DEVICE Row row_of(const Lookups &lookups, const Table &table, i64 index) {
    return {table.first + index * table.stride, size_of(lookups.weight_type), lookups.weight_type, table.width};
}

DEVICE Row values_of(const Lookups &lookups, u32 span, char *first, u32 width) {
    return {first, lookups.spans[span].column_stride, lookups.value_type, width};
}
