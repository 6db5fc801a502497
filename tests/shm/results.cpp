// What collectives and messages deliver when nothing goes wrong. Usage: results CASE RANKS
#include "checks.hpp"

// Sizes in bytes at which the transport changes its ways.
const int64_t INLINE = 32, TURN = 256, STRIP = 1024, DIRECT = 32 << 10, CHUNK = 64 << 10, ALL_LANES = 256 << 10;
const int64_t CELL = 16 << 10, INBOX = 64 * CELL;

void every_type(Group &group) {
    for (opdock_dtype dtype : DTYPES) {
        for (int64_t count : {int64_t(0), int64_t(1), int64_t(101), DIRECT * 8 / dtype.bits / group.size + 3}) {
            for (int64_t reduction = OPDOCK_REDUCE_SUM; reduction <= OPDOCK_REDUCE_XOR; reduction++) {
                if (!is_defined(dtype, reduction)) continue;
                check_reductions(group, dtype, reduction, count);
                check_reduce_scatter(group, dtype, reduction, std::min<int64_t>(count, 300));
            }
            check_moves(group, dtype, count);
        }
    }
}

void boundaries(Group &group) {
    int64_t size = group.size, lane = std::min(CHUNK, ALL_LANES / size / 64 * 64);
    for (int64_t edge : {INLINE, STRIP, DIRECT / size, lane, CHUNK, 2 * CHUNK + STRIP, lane * size, 3 * lane * size}) {
        for (int64_t count : {edge - 1, edge, edge + 1}) {
            check_reductions(group, OPDOCK_U8, OPDOCK_REDUCE_SUM, count);
            if (edge > 3 * CHUNK) continue;
            check_reduce_scatter(group, OPDOCK_U8, OPDOCK_REDUCE_SUM, count);
            check_moves(group, OPDOCK_U8, count);
        }
    }
}

// Two ranks take longer steps, and go through them in one loop for as long as all parts last and are aligned.
void pair(Group &group) {
    for (int64_t bytes : {ALL_LANES - 4, ALL_LANES + 4, 2 * ALL_LANES + TURN + 4}) {
        check_reductions(group, OPDOCK_I32, OPDOCK_REDUCE_SUM, bytes / 4);
        check_reduce_scatter(group, OPDOCK_I32, OPDOCK_REDUCE_SUM, bytes / 4);
        check_moves(group, OPDOCK_I32, bytes / 4);
    }
    check_reduce_scatter(group, OPDOCK_U8, OPDOCK_REDUCE_SUM, ALL_LANES + STRIP + 1);
    check_moves(group, OPDOCK_U8, ALL_LANES + STRIP + 1);

    // Each part in turn is the one that ends first: at once, within the first step, or within the second.
    const int64_t longest = (2 * ALL_LANES + 3 * TURN) / 4;
    for (int64_t shortest : {int64_t(0), (CHUNK + TURN) / 4 + 1, (ALL_LANES + CHUNK) / 4 + 1}) {
        for (int to : {0, 1}) {
            std::vector<Counts> table(2, Counts(2, longest));
            table[0][to] = shortest;
            check_all_to_all(group, OPDOCK_I32, table, true);
            check_all_gather(group, OPDOCK_I32, table[0], true);
        }
    }
}

void large(Group &group) {
    const int64_t count = (17 << 20) / 8 + 5;
    check_reductions(group, OPDOCK_I64, OPDOCK_REDUCE_SUM, count);
    check_reduce_scatter(group, OPDOCK_I64, OPDOCK_REDUCE_SUM, count);
    check_moves(group, OPDOCK_I64, count);

    // A broadcast's copies start at a cache line, wherever each rank's buffer starts.
    for (int64_t bytes : {12 * CHUNK + 100, int64_t(8 << 20) + CHUNK - 1}) {
        for (int skipped : {group.rank * 4, 1 + group.rank}) {
            const Array all = input_of(group.rank, OPDOCK_U8, skipped + bytes + 64);
            const Array sent = input_of(7, OPDOCK_U8, bytes);
            Array data = all.copy(), expected = all.copy();
            std::memcpy(expected.data + skipped, sent.data, bytes);
            if (group.rank == 1) data = expected.copy();
            OK(group.broadcast(data.part(skipped, bytes), 1));
            CHECK(std::memcmp(data.data, expected.data, data.bytes()) == 0, "skipping %d bytes", skipped);
        }
    }
}

void uneven(Group &group) {
    Random random(1);
    for (int round = 0; round < 40; round++) check_uneven(group, random, 3 * CHUNK);
    check_all_gather(group, OPDOCK_F32, Counts(group.size, 0), true);
    check_all_to_all(group, OPDOCK_F32, std::vector<Counts>(group.size, Counts(group.size, 0)), true);
    // Equal counts are the same call whether or not a rank lists them.
    check_all_gather(group, OPDOCK_F32, Counts(group.size, 5), group.rank == 0);
}

void messages(Group &group) {
    for (int64_t count : {int64_t(0), CELL - 1, CELL, INBOX - 1, INBOX}) check_batch(group, count);

    // Every rank sends more than an inbox holds before any receives. A collective comes between, and tags are reversed.
    int next = (group.rank + 1) % group.size, previous = (group.rank + group.size - 1) % group.size;
    for (int tag : {0, 1, 2}) OK(group.send(input_of(group.rank, OPDOCK_U8, INBOX + tag, tag), next, tag));
    OK(group.barrier());
    for (int tag : {2, 1, 0}) {
        Array got(OPDOCK_U8, INBOX + tag);
        OK(group.receive(got, previous, tag));
        expect_equal(got, input_of(previous, OPDOCK_U8, got.count, tag), "reversed tags");
    }

    // Messages with one tag stay in order, though the receiver meets them at any stage of their arrival.
    Random sizes(2);
    for (int index = 0; index < 300; index++) {
        Array got(OPDOCK_U8, sizes.magnitude(index % 20 ? CELL : 2 * INBOX));
        if (group.rank > 0) OK(group.send(input_of(group.rank, OPDOCK_U8, got.count, index), 0, INT32_MAX));
        for (int rank = 1; group.rank == 0 && rank < group.size; rank++) {
            OK(group.receive(got, rank, INT32_MAX));
            expect_equal(got, input_of(rank, OPDOCK_U8, got.count, index), "one tag");
        }
    }
}

void rounding(Group &group) {
    for (int64_t count : {1, 64, 40000}) {
        Array data(OPDOCK_BF16, count);
        for (int64_t index = 0; index < count; index++) set_float(data, index, group.rank == 0 ? 256 : 1);
        OK(group.all_reduce(data, data, OPDOCK_REDUCE_SUM));
        for (int64_t index = 0; index < count; index++)
            CHECK(float_at(data, index) == 258, "%g", float_at(data, index));
    }
}

void average(Group &group) {
    Array input(OPDOCK_F32, 2), output(OPDOCK_F32, 1);
    input.as<float>()[0] = input.as<float>()[1] = group.rank == 0 ? 1 : 3;
    OK(group.reduce_scatter(input, output, OPDOCK_REDUCE_AVERAGE));
    CHECK(float_at(output, 0) == 2, "%g", float_at(output, 0));
}

// A little of everything: for many ranks, and for Valgrind.
void tour(Group &group) {
    Random random(3);
    for (int64_t count : {3, 5000}) check_reductions(group, OPDOCK_I32, OPDOCK_REDUCE_SUM, count);
    check_reductions(group, OPDOCK_BF16, OPDOCK_REDUCE_AVERAGE, 77);
    check_reduce_scatter(group, OPDOCK_I64, OPDOCK_REDUCE_MAX, 600);
    check_moves(group, OPDOCK_I64, 600);
    check_uneven(group, random, 5000);
    check_batch(group, 100);
    OK(group.barrier());
}

// The group's mapping is at most 1.6 MiB for each rank, and a message many times that adds nothing to it.
void memory(Group &group) {
    size_t before = shared_bytes();
    CHECK(before > 0 && before < size_t(group.size) * (16 << 20) / 10, "%zu bytes", before);
    Array data(OPDOCK_I32, (128 << 20) / 4 / group.size);
    std::fill_n(data.as<int32_t>(), data.count, group.rank);
    OK(group.all_reduce(data, data, OPDOCK_REDUCE_SUM));
    int32_t sum = group.size * (group.size - 1) / 2;
    CHECK(std::count(data.as<int32_t>(), data.as<int32_t>() + data.count, sum) == data.count, "a wrong sum");
    CHECK(shared_bytes() == before, "%zu bytes, then %zu", before, shared_bytes());
}

int main(int count, char **arguments) {
    const std::map<std::string, void (*)(Group &)> cases = {
        {"every_type", every_type}, {"boundaries", boundaries}, {"large", large},     {"uneven", uneven},
        {"messages", messages},     {"rounding", rounding},     {"average", average}, {"tour", tour},
        {"memory", memory},         {"pair", pair}};
    CHECK(count == 3, "usage: results CASE RANKS");
    Job(std::atoi(arguments[2]), cases.at(arguments[1])).expect_success();
}
