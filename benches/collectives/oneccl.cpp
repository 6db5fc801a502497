// oneCCL's collectives, as the peer of measure.c. It runs in the processes of the Intel MPI that comes with it.
#include "peer.h"

#include <mpi.h>
#include <oneapi/ccl.hpp>
#include <optional>

static std::optional<ccl::communicator> communicator;

void peer_start() {
    ccl::init();
    int thread_level, rank, size;
    MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &thread_level);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    ccl::shared_ptr_class<ccl::kvs> store;
    ccl::kvs::address_type address;
    if (rank == 0) {
        store = ccl::create_main_kvs();
        address = store->get_address();
    }
    MPI_Bcast(address.data(), int(address.size()), MPI_BYTE, 0, MPI_COMM_WORLD);
    if (rank != 0) store = ccl::create_kvs(address);
    communicator.emplace(ccl::create_communicator(size, rank, store));
}

void peer_call(kind kind, void *input, void *output, int count, int root) {
    const auto f32 = ccl::datatype::float32;
    const auto sum = ccl::reduction::sum;
    switch (kind) {
    case ALL_REDUCE: return ccl::allreduce(input, output, count, f32, sum, *communicator).wait();
    case ALL_GATHER: return ccl::allgather(input, output, count, f32, *communicator).wait();
    case REDUCE_SCATTER: return ccl::reduce_scatter(input, output, count, f32, sum, *communicator).wait();
    case BROADCAST: return ccl::broadcast(output, count, f32, root, *communicator).wait();
    default: return ccl::alltoall(input, output, count, f32, *communicator).wait();
    }
}

void peer_stop() {
    communicator.reset();
    MPI_Finalize();
}
