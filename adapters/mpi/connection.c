// A communicator for each connection, and waits that end on a timeout or on any rank's failure.

#define _DEFAULT_SOURCE
#include <inttypes.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "engine.h"

// MPI moves data only while it is called, so a rank that has failed keeps calling for this long to get its notice out.
static const double NOTICE_SECONDS = 0.02;
static const double POLL_SECONDS = 0.05;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

// Polls hard while a piece could still be in flight, and then sleeps for up to a millisecond at a time.
static void back_off(double waited_seconds) {
    if (waited_seconds < 0.01) {
        sched_yield();
    } else {
        nanosleep(&(struct timespec){.tv_nsec = waited_seconds < 0.1 ? 100000 : 1000000}, NULL);
    }
}

static void release(engine_connection *connection) {
    pthread_mutex_destroy(&connection->lock);
    free(connection->group_ranks);
    free(connection->sent);
    free(connection->send_counts);
    free(connection);
}

// Whether the library is of release 1.1 or later, and so gives the fields from `poll` to `id`.
static bool has_later_fields(const opdock_transport_setup *setup) {
    return setup->struct_size >= offsetof(opdock_transport_setup, id) + sizeof setup->id;
}

// Keeps apart the communicators that threads make at the same time. Ranks of release 1.0 all use 0.
static int communicator_tag(const opdock_transport_setup *setup) {
    return has_later_fields(setup) ? (int)(setup->id % (uint64_t)engine_notice_tag()) : 0;
}

// `world_ranks` has room for each rank's number in MPI_COMM_WORLD.
static opdock_status make_communicator(const opdock_transport_setup *setup, int *world_ranks, MPI_Comm *out) {
    int own = 0, world_size = 0;
    TRY_MPI(MPI_Comm_rank(MPI_COMM_WORLD, &own));
    TRY_MPI(MPI_Comm_size(MPI_COMM_WORLD, &world_size));
    TRY(setup->all_gather(setup->meeting, &own, world_ranks, sizeof own));
    for (int64_t rank = 0; rank < setup->size; rank++) {
        if (world_ranks[rank] >= world_size || (world_ranks[rank] == own && rank != setup->rank)) {
            return engine_fail(OPDOCK_INVALID_ARGUMENT,
                               "ranks %" PRId64 " and %" PRId64
                               " are not in one MPI job; start them with the launcher "
                               "of the MPI that this adapter was built with",
                               setup->group_ranks[setup->rank], setup->group_ranks[rank]);
        }
    }
    // What follows has no timeout, so no rank goes on unless all do.
    TRY(setup->all_gather(setup->meeting, NULL, NULL, 0));
    MPI_Group world, members;
    TRY_MPI(MPI_Comm_group(MPI_COMM_WORLD, &world));
    TRY_MPI(MPI_Group_incl(world, (int)setup->size, world_ranks, &members));
    TRY_MPI(MPI_Comm_create_group(MPI_COMM_WORLD, members, communicator_tag(setup), out));
    MPI_Group_free(&members);
    MPI_Group_free(&world);
    return engine_result("MPI_Comm_set_errhandler", MPI_Comm_set_errhandler(*out, MPI_ERRORS_RETURN));
}

static opdock_status open_connection(engine_connection *connection, const opdock_transport_setup *setup) {
    size_t size = (size_t)setup->size;
    connection->rank = (int)setup->rank;
    connection->size = (int)size;
    connection->timeout_seconds = setup->timeout_seconds;
    if (has_later_fields(setup)) {
        connection->poll = setup->poll;
        connection->poll_user = setup->poll_user;
    }
    connection->group_ranks = malloc(size * sizeof(int64_t));
    connection->sent = malloc(2 * PIECE_BYTES);
    connection->send_counts = malloc(3 * size * sizeof(int));
    if (!connection->group_ranks || !connection->sent || !connection->send_counts) {
        return engine_fail(OPDOCK_OUT_OF_MEMORY, "cannot allocate a connection's buffers");
    }
    memcpy(connection->group_ranks, setup->group_ranks, size * sizeof(int64_t));
    connection->received = connection->sent + PIECE_BYTES;
    connection->receive_counts = connection->send_counts + size;
    connection->displacements = connection->receive_counts + size;
    TRY(make_communicator(setup, connection->displacements, &connection->comm));
    TRY_MPI(MPI_Irecv(&connection->notice_in, sizeof(engine_failure), MPI_BYTE, MPI_ANY_SOURCE, engine_notice_tag(),
                      connection->comm, &connection->listening));
    return OPDOCK_OK;
}

opdock_status engine_connect(void *user, const opdock_transport_setup *setup, void **out) {
    (void)user;
    TRY(engine_enter());
    engine_connection *connection = calloc(1, sizeof *connection);
    if (!connection) return engine_fail(OPDOCK_OUT_OF_MEMORY, "cannot allocate a connection");
    pthread_mutex_init(&connection->lock, NULL);
    opdock_status status = open_connection(connection, setup);
    if (status == OPDOCK_OK) {
        *out = connection;
    } else {
        release(connection);
    }
    return status;
}

// Hears another rank's notice, or sends this rank's. The caller holds the lock.
static void exchange_notices(engine_connection *connection) {
    int arrived = 0;
    if (connection->failure.status == OPDOCK_OK) {
        MPI_Test(&connection->listening, &arrived, MPI_STATUS_IGNORE);
        if (arrived) connection->failure = connection->notice_in;
    }
    if (connection->failure.status != OPDOCK_OK) engine_give_up();
    if (!connection->notice_due) return;
    connection->notice_due = false;
    for (int peer = 0; peer < connection->size; peer++) {
        MPI_Request request;
        if (peer != connection->rank && MPI_Isend(&connection->notice_out, sizeof(engine_failure), MPI_BYTE, peer,
                                                  engine_notice_tag(), connection->comm, &request) == MPI_SUCCESS) {
            MPI_Request_free(&request);
        }
    }
    for (double start = now(); now() - start < NOTICE_SECONDS; sched_yield()) {
        MPI_Iprobe(MPI_ANY_SOURCE, 0, connection->comm, &arrived, MPI_STATUS_IGNORE);
    }
}

// Gives the failure that has ended the connection, on this rank or another, if there is one.
static opdock_status report_failure(engine_connection *connection, bool may_call_mpi) {
    pthread_mutex_lock(&connection->lock);
    if (may_call_mpi) exchange_notices(connection);
    const engine_failure *failure = &connection->failure;
    opdock_status status = failure->status ? engine_fail(failure->status, "%s", failure->message) : OPDOCK_OK;
    pthread_mutex_unlock(&connection->lock);
    return status;
}

opdock_status engine_check(void *connection) { return report_failure(connection, engine_is_free_to_call()); }

opdock_status engine_set_timeout(void *handle, double seconds) {
    engine_connection *connection = handle;
    pthread_mutex_lock(&connection->lock);
    connection->timeout_seconds = seconds;
    pthread_mutex_unlock(&connection->lock);
    return OPDOCK_OK;
}

double engine_timeout(engine_connection *connection) {
    pthread_mutex_lock(&connection->lock);
    double seconds = connection->timeout_seconds;
    pthread_mutex_unlock(&connection->lock);
    return seconds;
}

opdock_status engine_abort(void *handle, opdock_status status, const char *reason) {
    engine_connection *connection = handle;
    engine_failure *failure = &connection->failure, *notice = &connection->notice_out;
    engine_give_up();
    pthread_mutex_lock(&connection->lock);
    if (failure->status == OPDOCK_OK) {
        failure->status = status;
        snprintf(failure->message, sizeof failure->message, "%s", reason);
        notice->status = status == OPDOCK_TIMEOUT || status == OPDOCK_MISMATCH ? status : OPDOCK_PEER_FAILED;
        snprintf(notice->message, sizeof notice->message, "rank %" PRId64 " failed: %s",
                 connection->group_ranks[connection->rank], reason);
        connection->notice_due = true;
    }
    // Otherwise the call in progress sends the notice, or `disconnect` does.
    if (engine_is_free_to_call()) exchange_notices(connection);
    pthread_mutex_unlock(&connection->lock);
    return OPDOCK_OK;
}

opdock_status engine_wait(engine_connection *connection, MPI_Request *request, double timeout_seconds, int64_t peer) {
    double next_poll = POLL_SECONDS;
    for (double start = now();;) {
        double waited = now() - start;
        int done = 0;
        TRY_MPI(MPI_Test(request, &done, MPI_STATUS_IGNORE));
        if (done) return OPDOCK_OK;
        if (connection) TRY(report_failure(connection, true));
        if (connection && connection->poll && waited > next_poll) {
            TRY(connection->poll(connection->poll_user));
            next_poll = waited + POLL_SECONDS;
        }
        if (waited > timeout_seconds) break;
        back_off(waited);
    }
    engine_give_up();
    if (peer < 0) return engine_fail(OPDOCK_TIMEOUT, "not every rank arrived within %g s", timeout_seconds);
    return engine_fail(OPDOCK_TIMEOUT, "rank %" PRId64 " did not arrive within %g s", peer, timeout_seconds);
}

opdock_status engine_disconnect(void *handle) {
    engine_connection *connection = handle;
    // After a failure, or where MPI cannot be called, requests still point into the connection.
    if (engine_enter() != OPDOCK_OK || report_failure(connection, true) != OPDOCK_OK) return OPDOCK_OK;
    TRY_MPI(MPI_Cancel(&connection->listening));
    TRY_MPI(MPI_Wait(&connection->listening, MPI_STATUS_IGNORE));
    TRY_MPI(MPI_Comm_free(&connection->comm));
    release(connection);
    return OPDOCK_OK;
}
