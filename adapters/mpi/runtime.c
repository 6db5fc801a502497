// MPI's own life: who initialises it, which threads may call it, and who finalises it.

#define _DEFAULT_SOURCE
#include <stdlib.h>
#include <unistd.h>

#include "engine.h"

static pthread_once_t started = PTHREAD_ONCE_INIT;
static int start_code = MPI_SUCCESS;
static int thread_level;
static int notice_tag = 32767;  // the least upper bound that MPI allows
static pid_t owner;
static bool given_up;

static bool is_finalized(void) {
    int finalized = 0;
    MPI_Finalized(&finalized);
    return finalized;
}

// MPI_Finalize waits for all ranks. A rank that has failed skips it, so that the launcher ends the job.
static void finalize(int exit_status, void *unused) {
    (void)unused;
    bool failed = exit_status != 0 || __atomic_load_n(&given_up, __ATOMIC_RELAXED);
    if (!failed && getpid() == owner && !is_finalized()) MPI_Finalize();
}

static void start(void) {
    int initialized = 0, found = 0, *bound = NULL;
    MPI_Initialized(&initialized);
    if (!initialized) {
        start_code = MPI_Init_thread(NULL, NULL, MPI_THREAD_MULTIPLE, &thread_level);
        if (start_code != MPI_SUCCESS) return;
        owner = getpid();
        on_exit(finalize, NULL);
    }
    MPI_Query_thread(&thread_level);
    MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_TAG_UB, &bound, &found);
    if (found) notice_tag = *bound;
}

bool engine_is_free_to_call(void) {
    if (is_finalized()) return false;
    int is_main = 0;
    MPI_Is_thread_main(&is_main);
    return is_main || thread_level == MPI_THREAD_MULTIPLE;
}

opdock_status engine_enter(void) {
    if (is_finalized()) return engine_fail(OPDOCK_INVALID_ARGUMENT, "the program has called MPI_Finalize already");
    pthread_once(&started, start);
    if (start_code != MPI_SUCCESS) return engine_fail(OPDOCK_SYSTEM_ERROR, "MPI_Init_thread gave error %d", start_code);
    if (thread_level >= MPI_THREAD_SERIALIZED || engine_is_free_to_call()) return OPDOCK_OK;
    return engine_fail(OPDOCK_INVALID_ARGUMENT,
                       "the program initialised MPI for its main thread only; use the group there, or pass "
                       "MPI_THREAD_MULTIPLE to MPI_Init_thread");
}

void engine_give_up(void) { __atomic_store_n(&given_up, true, __ATOMIC_RELAXED); }

int engine_notice_tag(void) { return notice_tag; }
