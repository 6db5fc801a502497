// The engine between hosts, on the site's MPI.
//
// MPI cannot cancel a collective, so one that is given up on may touch its buffers at any later time. Data therefore
// passes through buffers of the adapter's own, which are never freed after a failure. Their fixed size also keeps
// every count within MPI's `int`.

#ifndef ENGINE_H
#define ENGINE_H

#include <mpi.h>
#include <opdock_adapter.h>
#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>

// The most that one MPI call moves to or from a rank.
#define PIECE_BYTES ((size_t)4 << 20)

// Returns from the calling function unless the call succeeds.
#define TRY(call)                             \
    do {                                      \
        opdock_status tried = (call);         \
        if (tried != OPDOCK_OK) return tried; \
    } while (0)
#define TRY_MPI(call) TRY(engine_result(#call, call))

typedef struct engine_failure {
    opdock_status status;
    char message[508];
} engine_failure;

typedef struct engine_connection {
    MPI_Comm comm;
    int rank, size;
    int64_t *group_ranks;
    // The framework's, if it wants to be able to end a wait.
    opdock_status (*poll)(void *user);
    void *poll_user;
    // PIECE_BYTES each.
    char *sent, *received;
    // One for each rank.
    int *send_counts, *receive_counts, *displacements;

    // Guards the fields below, which `abort`, `check` and `set_timeout` use from other threads.
    pthread_mutex_t lock;
    double timeout_seconds;
    engine_failure failure;
    // A rank that fails sends every other one a notice.
    engine_failure notice_in, notice_out;
    MPI_Request listening;
    bool notice_due;
} engine_connection;

static inline size_t engine_min(size_t first, size_t second) { return first < second ? first : second; }

// The size of the next piece, of at most `most` bytes, once `done` of `total` have been moved.
static inline size_t engine_piece_bytes(size_t total, size_t done, size_t most) {
    return total > done ? engine_min(total - done, most) : 0;
}

// adapter.c

// Leaves a message for the library and gives `status`.
__attribute__((format(printf, 2, 3))) opdock_status engine_fail(opdock_status status, const char *format, ...);

// The status for what the MPI function at the start of `call` returned.
opdock_status engine_result(const char *call, int code);

// runtime.c

// Initialises MPI unless the program has, and checks that this thread may call it.
opdock_status engine_enter(void);

// Whether MPI may be called here while another thread might be inside it.
bool engine_is_free_to_call(void);

// Records that some request will never complete, so that MPI_Finalize might not either.
void engine_give_up(void);

// The tag of failure notices. Messages have lower ones.
int engine_notice_tag(void);

// connection.c

opdock_status engine_connect(void *user, const opdock_transport_setup *setup, void **out);
opdock_status engine_abort(void *connection, opdock_status status, const char *reason);
opdock_status engine_check(void *connection);
opdock_status engine_set_timeout(void *connection, double seconds);
opdock_status engine_disconnect(void *connection);

double engine_timeout(engine_connection *connection);

// Waits for a request until the timeout, or until `connection` fails. `connection` is optional.
// `peer` is the group's number for the rank at the other end, or -1 for a collective.
opdock_status engine_wait(engine_connection *connection, MPI_Request *request, double timeout_seconds, int64_t peer);

// reductions.c

opdock_status engine_reduction(opdock_dtype dtype, int64_t reduction, MPI_Datatype *type, MPI_Op *op);

// collectives.c

opdock_status engine_collective(void *connection, const opdock_collective *collective, void *stream);
opdock_status engine_meet(void *user, int64_t rank, int64_t size, double timeout_seconds, const void *send,
                          void *receive, uint64_t bytes);

// messages.c

opdock_status engine_send_receive(void *connection, const opdock_message *const *messages, int64_t count, void *stream);

#endif
