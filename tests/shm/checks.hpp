// Each function makes one kind of call on every rank and compares the result with the reference.
#pragma once

#include "reference.hpp"

#include <numeric>

inline void check_reductions(Group &group, opdock_dtype dtype, int64_t reduction, int64_t count) {
    std::string what = " by " + std::to_string(reduction);
    int root = int(count + reduction) % group.size;
    const Array input = input_of(group.rank, dtype, count),
                expected = reduction_of(group.size, dtype, reduction, count);

    Array output(dtype, count), data = input.copy();
    OK(group.all_reduce(input, output, reduction));
    expect_equal(output, expected, "all_reduce" + what);
    OK(group.all_reduce(data, data, reduction));
    expect_equal(data, expected, "all_reduce in place" + what);

    // Even a NaN has the same bits everywhere.
    OK(group.broadcast(output, root));
    CHECK(std::memcmp(output.data, data.data, data.bytes()) == 0, "ranks differ%s", what.c_str());

    output = Array(dtype, count), data = input.copy();
    OK(group.reduce(input, output, reduction, root));
    expect_equal(output, group.rank == root ? expected : Array(dtype, count), "reduce" + what);
    OK(group.reduce(data, data, reduction, root));
    expect_equal(data, group.rank == root ? expected : input, "reduce in place" + what);
    expect_equal(input, input_of(group.rank, dtype, count), "the input");
}

inline void check_reduce_scatter(Group &group, opdock_dtype dtype, int64_t reduction, int64_t count) {
    Array input = input_of(group.rank, dtype, count * group.size), output(dtype, count);
    Array expected = reduction_of(group.size, dtype, reduction, count, count * group.rank);
    OK(group.reduce_scatter(input, output, reduction));
    expect_equal(output, expected, "reduce_scatter by " + std::to_string(reduction));
    Array own = input.part(count * group.rank, count);
    OK(group.reduce_scatter(input, own, reduction));
    expect_equal(own, expected, "reduce_scatter in place by " + std::to_string(reduction));
}

inline void check_broadcast(Group &group, opdock_dtype dtype, int64_t count) {
    int root = int(count % group.size);
    Array data = input_of(group.rank, dtype, count);
    OK(group.broadcast(data, root));
    expect_equal(data, input_of(root, dtype, count), "broadcast");
}

inline int64_t sum_before(const Counts &counts, int rank) {
    return std::accumulate(counts.begin(), counts.begin() + rank, int64_t(0));
}

inline void check_all_gather(Group &group, opdock_dtype dtype, const Counts &counts, bool uneven) {
    for (bool in_place : {false, true}) {
        Array input = input_of(group.rank, dtype, counts[group.rank]), output(dtype, sum_before(counts, group.size));
        Array own = output.part(sum_before(counts, group.rank), input.count);
        if (in_place) std::memcpy(own.data, input.data, input.bytes());
        OK(group.all_gather(in_place ? own : input, output, uneven ? &counts : nullptr));
        for (int rank = 0; rank < group.size; rank++) {
            Array part = output.part(sum_before(counts, rank), counts[rank]);
            expect_equal(part, input_of(rank, dtype, counts[rank]), "all_gather");
        }
    }
}

// `table[from][to]` elements travel.
inline void check_all_to_all(Group &group, opdock_dtype dtype, const std::vector<Counts> &table, bool uneven) {
    Counts sends = table[group.rank], receives;
    for (const Counts &row : table) receives.push_back(row[group.rank]);
    Array input = input_of(group.rank, dtype, sum_before(sends, group.size));
    Array output(dtype, sum_before(receives, group.size));
    OK(group.all_to_all(input, output, uneven ? &sends : nullptr, uneven ? &receives : nullptr));
    for (int rank = 0; rank < group.size; rank++) {
        Array expected = input_of(rank, dtype, receives[rank], sum_before(table[rank], group.rank));
        expect_equal(output.part(sum_before(receives, rank), receives[rank]), expected, "all_to_all");
    }
}

inline void check_moves(Group &group, opdock_dtype dtype, int64_t count) {
    check_broadcast(group, dtype, count);
    check_all_gather(group, dtype, Counts(group.size, count), false);
    check_all_to_all(group, dtype, std::vector<Counts>(group.size, Counts(group.size, count)), false);
}

// A third of the counts are zero, and the others are spread over all orders of magnitude.
inline void check_uneven(Group &group, Random &random, int64_t most) {
    std::vector<Counts> table(group.size, Counts(group.size));
    for (Counts &row : table) {
        for (int64_t &count : row) count = random.below(3) ? random.magnitude(most) : 0;
    }
    opdock_dtype dtype = random.below(2) ? OPDOCK_U8 : OPDOCK_I32;
    check_all_gather(group, dtype, table[0], true);
    check_all_to_all(group, dtype, table, true);
}

// Each rank sends to all, itself included, and lists its receives in the opposite order of tags.
inline void check_batch(Group &group, int64_t count) {
    std::vector<Message> sends, receives;
    for (int peer = 0; peer < group.size; peer++) {
        for (int tag : {0, 1}) {
            sends.push_back({input_of(group.rank, OPDOCK_U8, count + tag, peer), peer, tag});
            receives.push_back({Array(OPDOCK_U8, count + 1 - tag), peer, 1 - tag});
        }
    }
    OK(group.send_receive(sends, receives));
    for (Message &got : receives)
        expect_equal(got.data, input_of(got.peer, OPDOCK_U8, count + got.tag, group.rank), "batch");
}
