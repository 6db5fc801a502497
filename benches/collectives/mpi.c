// MPI's collectives, as the peer of measure.c.
#include "peer.h"

#include <mpi.h>
#include <stddef.h>

void peer_start(void) { MPI_Init(NULL, NULL); }

void peer_call(kind kind, void *input, void *output, int count, int root) {
    switch (kind) {
    case ALL_REDUCE: MPI_Allreduce(input, output, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD); break;
    case ALL_GATHER: MPI_Allgather(input, count, MPI_FLOAT, output, count, MPI_FLOAT, MPI_COMM_WORLD); break;
    case REDUCE_SCATTER: MPI_Reduce_scatter_block(input, output, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD); break;
    case BROADCAST: MPI_Bcast(output, count, MPI_FLOAT, root, MPI_COMM_WORLD); break;
    default: MPI_Alltoall(input, count, MPI_FLOAT, output, count, MPI_FLOAT, MPI_COMM_WORLD);
    }
}

void peer_stop(void) { MPI_Finalize(); }
