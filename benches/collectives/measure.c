// Times collectives through opdock and through a peer: the same processes, processors and buffers, in alternating
// batches. Usage: measure COLLECTIVE BYTES... Prints "BYTES OUR_SECONDS THEIR_SECONDS" for each size.
//
// BYTES is the message of an all-reduce or a broadcast, and otherwise the part of one rank. As in Intel's MPI
// benchmarks, calls follow each other directly and the root of a broadcast moves on with each.
#define _POSIX_C_SOURCE 200809L
#include "peer.h"

#include <mpi.h>
#include <opdock.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { BATCHES = 11, PAGE = 4096 };
static const double BATCH_SECONDS = 0.004;

static const char *const NAMES[KINDS] = {"all_reduce", "all_gather", "reduce_scatter", "broadcast", "all_to_all"};

typedef struct {
    kind kind;
    int rank, size, count;
    opdock_context context;
    opdock_group *group;
    opdock_tensor input, output;
} work;

typedef void (*call)(const work *, int root);

static void require(int holds, const char *problem) {
    if (holds) return;
    fprintf(stderr, "%s\n", problem);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

static void check(opdock_status status) {
    if (status != OPDOCK_OK) require(0, opdock_last_error());
}

static void ours(const work *w, int root) {
    switch (w->kind) {
    case ALL_REDUCE: check(opdock_all_reduce(&w->context, w->group, &w->input, &w->output, OPDOCK_REDUCE_SUM)); break;
    case ALL_GATHER: check(opdock_all_gather(&w->context, w->group, &w->input, &w->output, NULL)); break;
    case REDUCE_SCATTER:
        check(opdock_reduce_scatter(&w->context, w->group, &w->input, &w->output, OPDOCK_REDUCE_SUM));
        break;
    case BROADCAST: check(opdock_broadcast(&w->context, w->group, &w->output, root)); break;
    default: check(opdock_all_to_all(&w->context, w->group, &w->input, &w->output, NULL, NULL));
    }
}

static void theirs(const work *w, int root) { peer_call(w->kind, w->input.data, w->output.data, w->count, root); }

// Seconds for each call on the slowest rank. An untimed call first wakes the ranks and lines them up.
static double time_batch(call run, const work *w, int calls) {
    run(w, w->size - 1);
    double start = MPI_Wtime();
    for (int done = 0, root = 0; done < calls; done++, root = root + 1 == w->size ? 0 : root + 1) run(w, root);
    double seconds = (MPI_Wtime() - start) / calls;
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return seconds;
}

// Also warms up: pages are touched, and an MPI sets up its fast paths only after some messages.
static int calls_per_batch(call run, const work *w) {
    int calls = 1;
    while (time_batch(run, w, calls) * calls < BATCH_SECONDS / 2) calls *= 2;
    return calls;
}

static uint64_t digest_of_result(call run, const work *w) {
    uint32_t *output = w->output.data;
    uint64_t digest = 0;
    for (int64_t index = 0; index < w->output.shape[0]; index++) output[index] = (uint32_t)(index + w->rank);
    run(w, 0);
    for (int64_t index = 0; index < w->output.shape[0]; index++) digest = digest * 31 + output[index];
    return digest;
}

static int ascending(const void *left, const void *right) {
    return (*(const double *)left > *(const double *)right) - (*(const double *)left < *(const double *)right);
}

static opdock_tensor allocate(const int64_t *count) {
    static const int64_t stride = 1;
    opdock_tensor tensor = {NULL, {OPDOCK_LOCATION_HOST, 0}, 1, OPDOCK_F32, count, &stride, 0};
    require(posix_memalign(&tensor.data, PAGE, (size_t)*count * sizeof(float)) == 0, "out of memory");
    return tensor;
}

static void measure(work *w, long bytes) {
    w->count = (int)(bytes / (long)sizeof(float));
    int64_t inputs = (int64_t)w->count * (w->kind == REDUCE_SCATTER || w->kind == ALL_TO_ALL ? w->size : 1);
    int64_t outputs = (int64_t)w->count * (w->kind == ALL_GATHER || w->kind == ALL_TO_ALL ? w->size : 1);
    w->input = allocate(&inputs), w->output = allocate(&outputs);
    for (int64_t index = 0; index < inputs; index++) ((float *)w->input.data)[index] = (float)(index % 1021 + w->rank);
    uint64_t digest = digest_of_result(ours, w);
    require(digest == digest_of_result(theirs, w), "the results differ");

    const call sides[2] = {ours, theirs};
    double seconds[2][BATCHES];
    int calls[2];
    for (int side = 0; side < 2; side++) calls[side] = calls_per_batch(sides[side], w);
    for (int batch = 0; batch < BATCHES; batch++) {
        for (int side = 0; side < 2; side++) seconds[side][batch] = time_batch(sides[side], w, calls[side]);
    }
    for (int side = 0; side < 2; side++) qsort(seconds[side], BATCHES, sizeof(double), ascending);
    if (w->rank == 0) printf("%ld %g %g\n", bytes, seconds[0][BATCHES / 2], seconds[1][BATCHES / 2]);
    free(w->input.data), free(w->output.data);
}

int main(int count, char **arguments) {
    peer_start();
    work w;
    memset(&w, 0, sizeof w);
    while (count > 1 && w.kind < KINDS && strcmp(arguments[1], NAMES[w.kind]) != 0) w.kind++;
    require(count > 2 && w.kind < KINDS, "usage: measure COLLECTIVE BYTES...");
    MPI_Comm_rank(MPI_COMM_WORLD, &w.rank);
    MPI_Comm_size(MPI_COMM_WORLD, &w.size);
    w.context.struct_size = sizeof w.context;
    check(opdock_device_find("cpu", &w.context.device));
    check(opdock_group_create(NULL, &w.group));
    for (int index = 2; index < count; index++) measure(&w, atol(arguments[index]));
    check(opdock_group_destroy(w.group));
    peer_stop();
    return 0;
}
