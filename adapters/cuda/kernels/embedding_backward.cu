// Sums each row's gradients in a fixed order, without atomics, and updates the row or stores the sum.
//
// After the sort a row's look-ups are adjacent, and one group takes them all. So that a hot row does not hold up the
// rest, each aligned chunk that lies wholly within one row's look-ups is summed beforehand, by a group of its own.
#include "embedding.cuh"

constexpr u32 CHUNK = 32;

// What one index adds to its row's gradient.
struct alignas(16) Term {
    char *values;
    f32 factor;
    u32 span;
};

struct Terms {
    Lookups lookups;
    // Sorted, except while they are being listed.
    u64 *keys;
    u32 *positions;
    // By position.
    Term *terms;
    // For mean pooling, by bag: what its sum is multiplied by.
    f32 *scales;
    // [count / CHUNK, quads].
    Quad *chunk_sums;
    // The key of a bad index, above all others.
    u64 no_key;
    u32 quads;
    f32 max_gradient;
    // The sorted look-ups that a block of the last kernel takes, THREADS at most.
    u32 stretch;

    DEVICE u32 table_of(u64 key) const {
        return last_reached(lookups.table_count, [&](u32 table) { return lookups.tables[table].first_key <= key; });
    }

    DEVICE Quad &chunk_sum(u32 chunk, u32 column) const { return chunk_sums[u64(chunk) * quads + column / 4]; }

    DEVICE Term term_at(u32 place) const { return terms[positions[place]]; }

    DEVICE void add_term(Quad &sum, const Term &term, u32 column, u32 width) const {
        sum.add(values_of(lookups, term.span, term.values, width).load(column).clamped(max_gradient), term.factor);
    }
};

// A thread for each bag.
KERNEL(embedding_scale_bags, Terms, THREADS, 4) {
    const Lookups &lookups = params.lookups;
    if (thread_index() >= lookups.bags || lookups.verdict->has_bad_offsets()) return;
    const u32 bag = u32(thread_index()), start = u32(lookups.offsets[bag]), end = u32(lookups.offsets[bag + 1]);
    u32 used = end - start;
    if (lookups.is_lenient) {
        const u32 rows = lookups.tables[lookups.spans[lookups.span_of(bag)].table].rows;
        for (u32 position = start; position < end; ++position) used -= u64(lookups.indices[position]) >= rows;
    }
    params.scales[bag] = 1.0f / f32(max(used, 1u));
}

// A thread for each index.
KERNEL(embedding_list_terms, Terms, THREADS, 4) {
    const Lookups &lookups = params.lookups;
    if (thread_index() >= lookups.count) return;
    const u32 position = u32(thread_index());
    params.positions[position] = position;
    if (lookups.verdict->has_bad_offsets()) {
        params.keys[position] = params.no_key;
        return;
    }
    const Place place = lookups.locate(position);
    const Table &table = lookups.tables[lookups.spans[place.span].table];
    const bool is_good = u64(place.index) < table.rows;
    if (!is_good) lookups.record_bad_index(position);
    params.keys[position] = is_good ? table.first_key + place.index : params.no_key;
    const f32 factor = lookups.is_mean ? params.scales[place.bag] : lookups.factor(position);
    params.terms[position] = {place.values, factor, place.span};
}

// A group for each whole chunk.
KERNEL(embedding_sum_chunks, Terms, THREADS, 4) {
    const Group group(params.lookups.lanes);
    if (group.index >= params.lookups.count / CHUNK || params.lookups.verdict->failed()) return;
    const u32 start = u32(group.index) * CHUNK;
    const u64 key = params.keys[start];
    if (key != params.keys[start + CHUNK - 1] || key == params.no_key) return;
    const u32 width = params.lookups.tables[params.table_of(key)].width;
    for (u32 column = 4 * group.lane; column < width; column += 4 * group.lanes) {
        Quad sum{};
#pragma unroll 1
        for (u32 place = start; place < start + CHUNK; ++place) {
            params.add_term(sum, params.term_at(place), column, width);
        }
        params.chunk_sum(u32(group.index), column) = sum;
    }
}

struct UpdateParams {
    Terms terms;
    u64 noise;
    u64 is_stochastic;
    f32 learning_rate;
    f32 eps;
};

namespace {

// The sorted look-ups of one row.
struct alignas(16) Run {
    u32 start, end;
    u32 table;
    u32 row;

    // Empty unless a row's look-ups begin at `start`.
    static DEVICE Run from(const Terms &terms, u32 start) {
        const u64 key = terms.keys[start];
        if (key == terms.no_key || (start > 0 && terms.keys[start - 1] == key)) return {};
        // Most runs are short, so the search first doubles its reach.
        const u32 left = terms.lookups.count - start;
        u32 reach = 1;
        while (reach < left && terms.keys[start + reach] == key) reach *= 2;
        const auto is_in_run = [&](u32 at) { return terms.keys[start + at] == key; };
        const u32 end = start + 1 + last_reached(min(reach, left), is_in_run), table = terms.table_of(key);
        return {start, end, table, u32(key - terms.lookups.tables[table].first_key)};
    }
};

// A block's share of the sorted look-ups.
struct Stretch {
    Run runs[THREADS];
    Term terms[THREADS];

    // A run may reach past the stretch in which it begins.
    DEVICE Quad sum(const Terms &all, const Run &run, u32 column, u32 width) const {
        Quad sum{};
        for (u32 place = run.start; place < run.end;) {
            if (place % CHUNK != 0 || run.end - place < CHUNK) {
                const u32 within = place - blockIdx.x * all.stretch;
                all.add_term(sum, within < all.stretch ? Term(terms[within]) : all.term_at(place), column, width);
                ++place;
                continue;
            }
#pragma unroll 4
            for (u32 chunk = place / CHUNK; chunk < run.end / CHUNK; ++chunk) sum.add(all.chunk_sum(chunk, column), 1);
            place = run.end / CHUNK * CHUNK;
        }
        return sum;
    }
};

// Finding a run and its terms is a long chain of loads, so a thread for each look-up does that first, all at once.
// Then the groups share out the runs, and `visit` waits for little but the row and its gradients.
template <class Visit>
DEVICE void for_each_run(const Terms &terms, Visit visit) {
    if (terms.lookups.verdict->failed()) return;
    __shared__ Stretch stretch;
    const u32 first = blockIdx.x * terms.stretch, length = min(terms.stretch, terms.lookups.count - first);
    if (threadIdx.x < length) {
        stretch.terms[threadIdx.x] = terms.term_at(first + threadIdx.x);
        stretch.runs[threadIdx.x] = Run::from(terms, first + threadIdx.x);
    }
    __syncthreads();
    const Group group(terms.lookups.lanes);
    const u32 lane_bits = __ffs(group.lanes) - 1;
#pragma unroll 1
    for (u32 at = threadIdx.x >> lane_bits; at < length; at += THREADS >> lane_bits) {
        const Run run = stretch.runs[at];
        if (run.end != 0) visit(stretch, run, group);
    }
}

// `Noise` in the SDK, bit for bit.
struct Noise {
    u64 key;

    DEVICE Noise at(u64 index) const {
        u64 bits = (key ^ index) + 0x9e3779b97f4a7c15;
        bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
        bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
        return {bits ^ bits >> 31};
    }

    DEVICE f32 round(f32 value, u32 column, FloatType type) const {
        u32 bits = u32(key) + column * 0x9e3779b9u;
        bits = (bits ^ bits >> 16) * 0x85ebca6bu ^ u32(key >> 32);
        bits = (bits ^ bits >> 13) * 0xc2b2ae35u;
        if (value != value) return value;
        if (type == FloatType::BF16) return __uint_as_float((__float_as_uint(value) + (bits >> 16)) & ~0xffffu);
        constexpr f32 LEAST_NORMAL = 1.0f / 16384;
        const f32 shift = fabsf(value) < LEAST_NORMAL ? LEAST_NORMAL : 0.0f;
        const u32 rounded = (__float_as_uint(fabsf(value) + shift) + (bits >> 19)) & ~0x1fffu;
        return copysignf(__uint_as_float(rounded) - shift, value);
    }
};

template <bool IS_ADAGRAD>
DEVICE void update(const UpdateParams &params) {
    const Terms &terms = params.terms;
    for_each_run(terms, [&](const Stretch &stretch, const Run &run, const Group &group) {
        const Table &table = terms.lookups.tables[run.table];
        const Row weights = row_of(terms.lookups, table, run.row);
        f32 rate = params.learning_rate;
        if (IS_ADAGRAD) {
            f32 state = table.states[run.row], squares = 0;
            for (u32 column = 4 * group.lane; column < weights.width; column += 4 * group.lanes) {
                const Quad gradient = stretch.sum(terms, run, column, weights.width);
                squares += gradient.dot(gradient);
            }
            state += group.sum(squares) / f32(weights.width);
            // Every lane has read the old state by now.
            __syncwarp(group.mask());
            if (group.lane == 0) table.states[run.row] = state;
            rate /= sqrtf(state) + params.eps;
        }
        for (u32 column = 4 * group.lane; column < weights.width; column += 4 * group.lanes) {
            Quad quad = weights.load(column);
            quad.add(stretch.sum(terms, run, column, weights.width), -rate);
            if (params.is_stochastic) {
                const Noise noise = Noise{params.noise}.at(run.table).at(run.row);
                const auto round = [&](f32 value, u32 at) { return noise.round(value, column + at, weights.type); };
                quad = {round(quad.a, 0), round(quad.b, 1), round(quad.c, 2), round(quad.d, 3)};
            }
            weights.store(column, quad);
        }
    });
}

}  // namespace

KERNEL(embedding_sgd, UpdateParams, THREADS, 4) { update<false>(params); }
KERNEL(embedding_adagrad, UpdateParams, THREADS, 3) { update<true>(params); }

struct StoreParams {
    Terms terms;
    // As in `RankParams`.
    const u32 *ranks;
    const u32 *block_ranks;
    // For each table: the gradient of the call's `n`th distinct row starts at this plus `n` times the width.
    const i64 *origins;
    i64 *rows;
    f32 *gradients;
};

KERNEL(embedding_store, StoreParams, THREADS, 4) {
    const Terms &terms = params.terms;
    for_each_run(terms, [&](const Stretch &stretch, const Run &run, const Group &group) {
        const u32 width = terms.lookups.tables[run.table].width;
        const i64 rank = params.block_ranks[run.start / THREADS] + params.ranks[run.start];
        if (group.lane == 0) params.rows[rank] = run.row;
        f32 *first = params.gradients + (params.origins[run.table] + rank * width);
        const Row gradient{reinterpret_cast<char *>(first), sizeof(f32), FloatType::F32, width};
        for (u32 column = 4 * group.lane; column < width; column += 4 * group.lanes) {
            gradient.store(column, stretch.sum(terms, run, column, width));
        }
    });
}
