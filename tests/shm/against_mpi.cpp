// The same calls through opdock and through MPI, on the same inputs. Start it with mpiexec.
#include "checks.hpp"

#include <mpi.h>

// MPI has no 16-bit floats and no average, so those are made from its f32 and its sum.
MPI_Datatype type_of(opdock_dtype dtype) {
    if (is_float(dtype)) return dtype.bits == 64 ? MPI_DOUBLE : MPI_FLOAT;
    if (dtype.code == OPDOCK_DTYPE_BOOL) return MPI_C_BOOL;
    if (dtype.code == OPDOCK_DTYPE_UINT) return MPI_UINT8_T;
    return dtype.bits == 8 ? MPI_INT8_T : dtype.bits == 32 ? MPI_INT32_T : MPI_INT64_T;
}

MPI_Op operation_of(opdock_dtype dtype, int64_t reduction) {
    const MPI_Op numbers[] = {MPI_SUM, MPI_SUM, MPI_PROD, MPI_MIN, MPI_MAX, MPI_BAND, MPI_BOR, MPI_BXOR};
    const MPI_Op truths[] = {MPI_LOR, MPI_OP_NULL, MPI_LAND, MPI_LAND, MPI_LOR, MPI_LAND, MPI_LOR, MPI_LXOR};
    return (dtype.code == OPDOCK_DTYPE_BOOL ? truths : numbers)[reduction - OPDOCK_REDUCE_SUM];
}

// Floats are small whole numbers, so that the order in which MPI combines them does not matter.
Array exact_input(int rank, opdock_dtype dtype, int64_t count) {
    if (!is_float(dtype)) return input_of(rank, dtype, count);
    Array array(dtype, count);
    Random random(rank);
    for (int64_t index = 0; index < count; index++) set_float(array, index, double(random.below(60) * 2 - 59));
    return array;
}

void compare_reductions(Group &group, opdock_dtype dtype, int64_t reduction, int count) {
    const opdock_dtype wide = dtype.bits == 16 ? OPDOCK_F32 : dtype;
    const Array input = exact_input(group.rank, dtype, count * group.size),
                wide_input = exact_input(group.rank, wide, input.count);
    Array ours(dtype, input.count), theirs(wide, input.count);
    auto compare = [&](int64_t length, const char *what) {
        Array expected = is_float(dtype) ? Array(dtype, length) : theirs.part(0, length);
        for (int64_t index = 0; is_float(dtype) && index < length; index++) {
            double value = float_at(theirs, index) / (reduction == OPDOCK_REDUCE_AVERAGE ? group.size : 1);
            set_float(expected, index, dtype.bits == 64 ? value : float(value));
        }
        expect_equal(ours.part(0, length), expected, what + std::to_string(reduction));
        ours = Array(dtype, input.count);
    };
    MPI_Datatype type = type_of(dtype);
    MPI_Op operation = operation_of(dtype, reduction);
    OK(group.all_reduce(input, ours, reduction));
    MPI_Allreduce(wide_input.data, theirs.data, int(input.count), type, operation, MPI_COMM_WORLD);
    compare(input.count, "all_reduce by ");
    OK(group.reduce(input, ours, reduction, 1));
    MPI_Reduce(wide_input.data, theirs.data, int(input.count), type, operation, 1, MPI_COMM_WORLD);
    compare(group.rank == 1 ? input.count : 0, "reduce by ");
    OK(group.reduce_scatter(input, ours.part(0, count), reduction));
    MPI_Reduce_scatter_block(wide_input.data, theirs.data, count, type, operation, MPI_COMM_WORLD);
    compare(count, "reduce_scatter by ");
}

// Counts as MPI takes them.
struct Layout {
    std::vector<int> bytes, starts;

    Layout(const Counts &counts, int width) {
        for (int rank = 0; rank < int(counts.size()); rank++) {
            bytes.push_back(int(counts[rank]) * width), starts.push_back(int(sum_before(counts, rank)) * width);
        }
    }
};

void compare_moves(Group &group, opdock_dtype dtype, int count, bool uneven) {
    const int width = dtype.bits / 8, size = group.size;
    auto travelling = [&](int from, int to) { return uneven ? count * ((2 * from + to) % 4) : count; };
    Counts sends, receives, gathered;
    for (int rank = 0; rank < size; rank++) {
        sends.push_back(travelling(group.rank, rank)), receives.push_back(travelling(rank, group.rank));
        gathered.push_back(travelling(rank, 0));
    }
    const Layout out(sends, width), in(receives, width), all(gathered, width);

    Array input = input_of(group.rank, dtype, sum_before(sends, size));
    Array ours(dtype, sum_before(receives, size)), theirs = ours.copy();
    OK(group.all_to_all(input, ours, uneven ? &sends : nullptr, uneven ? &receives : nullptr));
    MPI_Alltoallv(input.data, out.bytes.data(), out.starts.data(), MPI_BYTE, theirs.data, in.bytes.data(),
                  in.starts.data(), MPI_BYTE, MPI_COMM_WORLD);
    expect_equal(ours, theirs, "all_to_all");

    input = input_of(group.rank, dtype, gathered[group.rank]);
    ours = Array(dtype, sum_before(gathered, size)), theirs = ours.copy();
    OK(group.all_gather(input, ours, uneven ? &gathered : nullptr));
    MPI_Allgatherv(input.data, int(input.bytes()), MPI_BYTE, theirs.data, all.bytes.data(), all.starts.data(), MPI_BYTE,
                   MPI_COMM_WORLD);
    expect_equal(ours, theirs, "all_gather");

    ours = input_of(group.rank, dtype, count), theirs = ours.copy();
    OK(group.broadcast(ours, size - 1));
    MPI_Bcast(theirs.data, int(theirs.bytes()), MPI_BYTE, size - 1, MPI_COMM_WORLD);
    expect_equal(ours, theirs, "broadcast");
}

int main(int count, char **arguments) {
    MPI_Init(&count, &arguments);
    int rank, size;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank), MPI_Comm_size(MPI_COMM_WORLD, &size);
    try {
        Group group({"against-mpi-" + std::to_string(getppid()), rank, size, 120});
        for (opdock_dtype dtype : DTYPES) {
            for (int elements : {5, 4001}) {
                for (int64_t reduction = OPDOCK_REDUCE_SUM; reduction <= OPDOCK_REDUCE_XOR; reduction++) {
                    if (is_defined(dtype, reduction)) compare_reductions(group, dtype, reduction, elements);
                }
                for (bool uneven : {false, true}) compare_moves(group, dtype, elements, uneven);
            }
        }
    } catch (const Outcome &outcome) {
        CHECK(false, "%s", outcome.message.c_str());
    }
    MPI_Finalize();
}
