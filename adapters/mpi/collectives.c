// The collectives that an engine is asked for, each as MPI's own, one piece at a time.

#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "engine.h"

// Starts a collective with `call`, which names `request`, and waits for it.
#define RUN(connection, call)                                                      \
    do {                                                                           \
        MPI_Request request;                                                       \
        TRY_MPI(call);                                                             \
        TRY(engine_wait(connection, &request, engine_timeout(connection), -1));    \
    } while (0)

static void copy_in(char *to, const opdock_collective *call, size_t offset, size_t bytes) {
    if (bytes) memcpy(to, (const char *)call->send + call->send_offset + offset, bytes);
}

static void copy_out(const opdock_collective *call, size_t offset, const char *from, size_t bytes) {
    if (bytes) memcpy((char *)call->receive + call->receive_offset + offset, from, bytes);
}

// The bytes for or from one rank. `counts` is optional.
static size_t part_bytes(const opdock_collective *call, const int64_t *counts, int rank) {
    return (size_t)(counts ? counts[rank] : call->count) * (call->dtype.bits / 8);
}

static size_t longest_part(const engine_connection *self, const opdock_collective *call, const int64_t *counts) {
    size_t longest = 0;
    for (int rank = 0; rank < self->size; rank++) {
        if (part_bytes(call, counts, rank) > longest) longest = part_bytes(call, counts, rank);
    }
    return longest;
}

static opdock_status reduce(engine_connection *self, const opdock_collective *call) {
    MPI_Datatype type;
    MPI_Op op;
    TRY(engine_reduction(call->dtype, call->reduction, &type, &op));
    bool to_all = call->kind == OPDOCK_COLLECTIVE_ALL_REDUCE;
    size_t total = part_bytes(call, NULL, 0);
    for (size_t done = 0; done < total; done += PIECE_BYTES) {
        size_t bytes = engine_piece_bytes(total, done, PIECE_BYTES);
        int count = (int)(bytes / (call->dtype.bits / 8));
        copy_in(self->sent, call, done, bytes);
        if (to_all) {
            RUN(self, MPI_Iallreduce(self->sent, self->received, count, type, op, self->comm, &request));
        } else {
            RUN(self, MPI_Ireduce(self->sent, self->received, count, type, op, (int)call->root, self->comm, &request));
        }
        if (to_all || call->root == self->rank) copy_out(call, done, self->received, bytes);
    }
    return OPDOCK_OK;
}

static opdock_status broadcast(engine_connection *self, const opdock_collective *call) {
    size_t total = part_bytes(call, NULL, 0);
    for (size_t done = 0; done < total; done += PIECE_BYTES) {
        size_t bytes = engine_piece_bytes(total, done, PIECE_BYTES);
        if (call->root == self->rank) copy_in(self->sent, call, done, bytes);
        RUN(self, MPI_Ibcast(self->sent, (int)bytes, MPI_BYTE, (int)call->root, self->comm, &request));
        if (call->root != self->rank) copy_out(call, done, self->sent, bytes);
    }
    return OPDOCK_OK;
}

// All-gather and all-to-all give each rank a slot of the buffers, and fill it as often as the longest part needs.
static size_t slot_bytes(const engine_connection *self, size_t longest) {
    return engine_min(PIECE_BYTES / (size_t)self->size, longest);
}

static void expect_slots(engine_connection *self, const opdock_collective *call, size_t done, size_t slot) {
    for (int rank = 0; rank < self->size; rank++) {
        size_t part = part_bytes(call, call->receive_counts, rank);
        self->receive_counts[rank] = (int)engine_piece_bytes(part, done, slot);
        self->displacements[rank] = rank * (int)slot;
    }
}

static void copy_slots_out(const engine_connection *self, const opdock_collective *call, size_t done) {
    size_t start = 0;
    for (int rank = 0; rank < self->size; rank++) {
        copy_out(call, start + done, self->received + self->displacements[rank], (size_t)self->receive_counts[rank]);
        start += part_bytes(call, call->receive_counts, rank);
    }
}

static opdock_status all_gather(engine_connection *self, const opdock_collective *call) {
    size_t longest = longest_part(self, call, call->receive_counts);
    size_t slot = slot_bytes(self, longest);
    for (size_t done = 0; done < longest; done += slot) {
        expect_slots(self, call, done, slot);
        int own = self->receive_counts[self->rank];
        copy_in(self->sent, call, done, (size_t)own);
        RUN(self, MPI_Iallgatherv(self->sent, own, MPI_BYTE, self->received, self->receive_counts, self->displacements,
                                  MPI_BYTE, self->comm, &request));
        copy_slots_out(self, call, done);
    }
    return OPDOCK_OK;
}

static opdock_status all_to_all(engine_connection *self, const opdock_collective *call) {
    int64_t longest = (int64_t)longest_part(self, call, call->send_counts);
    if (call->send_counts) {
        // All ranks must make the same number of calls, which the longest part of any of them decides.
        memcpy(self->sent, &longest, sizeof longest);
        RUN(self, MPI_Iallreduce(self->sent, self->received, 1, MPI_INT64_T, MPI_MAX, self->comm, &request));
        memcpy(&longest, self->received, sizeof longest);
    }
    size_t slot = slot_bytes(self, (size_t)longest);
    for (size_t done = 0; done < (size_t)longest; done += slot) {
        expect_slots(self, call, done, slot);
        size_t start = 0;
        for (int rank = 0; rank < self->size; rank++) {
            size_t part = part_bytes(call, call->send_counts, rank);
            self->send_counts[rank] = (int)engine_piece_bytes(part, done, slot);
            copy_in(self->sent + self->displacements[rank], call, start + done, (size_t)self->send_counts[rank]);
            start += part;
        }
        RUN(self, MPI_Ialltoallv(self->sent, self->send_counts, self->displacements, MPI_BYTE, self->received,
                                 self->receive_counts, self->displacements, MPI_BYTE, self->comm, &request));
        copy_slots_out(self, call, done);
    }
    return OPDOCK_OK;
}

opdock_status engine_collective(void *connection, const opdock_collective *call, void *stream) {
    (void)stream;
    engine_connection *self = connection;
    TRY(engine_enter());
    TRY(engine_check(self));
    switch (call->kind) {
    case OPDOCK_COLLECTIVE_ALL_REDUCE:
    case OPDOCK_COLLECTIVE_REDUCE: return reduce(self, call);
    case OPDOCK_COLLECTIVE_BROADCAST: return broadcast(self, call);
    case OPDOCK_COLLECTIVE_ALL_GATHER: return all_gather(self, call);
    case OPDOCK_COLLECTIVE_ALL_TO_ALL: return all_to_all(self, call);
    case OPDOCK_COLLECTIVE_BARRIER: RUN(self, MPI_Ibarrier(self->comm, &request)); return OPDOCK_OK;
    default: return engine_fail(OPDOCK_UNSUPPORTED, "an engine has no collective of kind %d", call->kind);
    }
}

opdock_status engine_meet(void *user, int64_t rank, int64_t size, double timeout_seconds, const void *send,
                          void *receive, uint64_t bytes) {
    (void)user;
    TRY(engine_enter());
    int world_rank = 0, world_size = 0;
    TRY_MPI(MPI_Comm_rank(MPI_COMM_WORLD, &world_rank));
    TRY_MPI(MPI_Comm_size(MPI_COMM_WORLD, &world_size));
    if (world_rank != rank || world_size != size) {
        return engine_fail(OPDOCK_INVALID_ARGUMENT,
                           "MPI makes this rank %d of %d, not %" PRId64 " of %" PRId64
                           "; start the job with the "
                           "launcher of the MPI that this adapter was built with, or give the group a store and an "
                           "engine",
                           world_rank, world_size, rank, size);
    }
    char *all = bytes <= INT_MAX ? calloc((size_t)size, bytes) : NULL;
    if (!all) return engine_fail(OPDOCK_OUT_OF_MEMORY, "cannot gather %" PRIu64 " bytes from each rank", bytes);
    memcpy(all + (size_t)rank * bytes, send, bytes);
    MPI_Request request;
    TRY_MPI(MPI_Iallgather(MPI_IN_PLACE, 0, MPI_BYTE, all, (int)bytes, MPI_BYTE, MPI_COMM_WORLD, &request));
    TRY(engine_wait(NULL, &request, timeout_seconds, -1));
    memcpy(receive, all, (size_t)size * bytes);
    free(all);
    return OPDOCK_OK;
}
