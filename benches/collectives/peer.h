// The library that measure.c times beside opdock: mpi.c or oneccl.cpp.
#pragma once

#ifdef __cplusplus
extern "C" {
#endif

typedef enum { ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, BROADCAST, ALL_TO_ALL, KINDS } kind;

// They also start and stop MPI.
void peer_start(void);
void peer_stop(void);

// Sums or moves floats, and returns when that is done. A broadcast uses only `output`.
void peer_call(kind kind, void *input, void *output, int count, int root);

#ifdef __cplusplus
}
#endif
