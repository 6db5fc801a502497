// Streams and events. Work runs as late as the rules allow, on the thread that waits for it, so a missing wait gives
// a wrong result every time instead of now and then.

#define _POSIX_C_SOURCE 200809L

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "sim.h"

// A longer queue runs its oldest work, as a real one would make the caller wait.
enum { MAX_QUEUE_LENGTH = 256 };

struct sim_job {
    sim_job *next;
    void (*run)(void *payload);
    uint64_t payload[];
};

// One recording of an event. Each `event_record` makes a new one, so waits already queued keep the old one.
typedef struct recording {
    sim_stream *pending_on;  // NULL once reached
    double seconds;
    int references;
} recording;

typedef struct event {
    recording *latest;
} event;

// The chip does one thing at a time. This guards every stream, event and recording.
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

// The stream whose job began last.
static sim_stream *running;

static opdock_status unlock(opdock_status status) {
    pthread_mutex_unlock(&lock);
    return status;
}

static opdock_status out_of_memory(void) { return sim_host->fail(OPDOCK_OUT_OF_MEMORY, "the host has no memory left"); }

static sim_stream *stream_or_default(void *device, void *stream) {
    return stream ? stream : &((sim_device *)device)->default_stream;
}

static void run_next(sim_stream *stream) {
    sim_job *job = stream->first;
    stream->first = job->next;
    stream->length--;
    running = stream;
    job->run(job->payload);
    free(job);
}

opdock_status sim_fail_at_next_wait(opdock_status status, const char *cause) {
    if (running->failure == OPDOCK_OK) {
        running->failure = status;
        snprintf(running->cause, sizeof running->cause, "%s", cause);
    }
    return status;
}

static opdock_status append(sim_stream *stream, void (*run)(void *), const void *payload, size_t size) {
    if (stream->length == MAX_QUEUE_LENGTH) run_next(stream);
    sim_job *job = malloc(sizeof *job + size);
    if (!job) return out_of_memory();
    job->next = NULL;
    job->run = run;
    memcpy(job->payload, payload, size);
    if (stream->first) {
        stream->last->next = job;
    } else {
        stream->first = job;
    }
    stream->last = job;
    stream->length++;
    return OPDOCK_OK;
}

opdock_status sim_queue(void *device, void *stream, void (*run)(void *payload), const void *payload, size_t size) {
    pthread_mutex_lock(&lock);
    return unlock(append(stream_or_default(device, stream), run, payload, size));
}

static opdock_status stream_synchronize(void *user, void *handle) {
    sim_stream *stream = stream_or_default(user, handle);
    pthread_mutex_lock(&lock);
    while (stream->first) run_next(stream);
    opdock_status failure = stream->failure;
    stream->failure = OPDOCK_OK;
    return unlock(failure == OPDOCK_OK ? OPDOCK_OK : sim_host->fail(failure, stream->cause));
}

static opdock_status stream_create(void *user, void **out) {
    (void)user;
    *out = calloc(1, sizeof(sim_stream));
    return *out ? OPDOCK_OK : out_of_memory();
}

static opdock_status stream_destroy(void *user, void *stream) {
    opdock_status status = stream_synchronize(user, stream);
    free(stream);
    return status;
}

static void release(recording *recorded) {
    if (recorded && --recorded->references == 0) free(recorded);
}

static void run_until(recording *recorded) {
    while (recorded && recorded->pending_on) run_next(recorded->pending_on);
}

static void run_record(void *payload) {
    recording *recorded = *(recording **)payload;
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    recorded->seconds = (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
    recorded->pending_on = NULL;
    release(recorded);
}

static void run_wait(void *payload) {
    run_until(*(recording **)payload);
    release(*(recording **)payload);
}

static opdock_status event_create(void *user, void **out) {
    (void)user;
    *out = calloc(1, sizeof(event));
    return *out ? OPDOCK_OK : out_of_memory();
}

static opdock_status event_destroy(void *user, void *handle) {
    (void)user;
    pthread_mutex_lock(&lock);
    release(((event *)handle)->latest);
    free(handle);
    return unlock(OPDOCK_OK);
}

static opdock_status event_record(void *user, void *handle, void *stream) {
    event *target = handle;
    recording *recorded = malloc(sizeof *recorded);
    if (!recorded) return out_of_memory();
    // One reference is the event's, and one is the queued job's.
    *recorded = (recording){.pending_on = stream_or_default(user, stream), .references = 2};
    pthread_mutex_lock(&lock);
    opdock_status status = append(recorded->pending_on, run_record, &recorded, sizeof recorded);
    if (status != OPDOCK_OK) {
        free(recorded);
        return unlock(status);
    }
    release(target->latest);
    target->latest = recorded;
    return unlock(OPDOCK_OK);
}

// Each query moves the stream on by one job, so that polling ends.
static opdock_status event_query(void *user, void *handle, int32_t *done) {
    (void)user;
    pthread_mutex_lock(&lock);
    recording *recorded = ((event *)handle)->latest;
    if (recorded && recorded->pending_on) run_next(recorded->pending_on);
    *done = !recorded || !recorded->pending_on;
    return unlock(OPDOCK_OK);
}

static opdock_status event_synchronize(void *user, void *handle) {
    (void)user;
    pthread_mutex_lock(&lock);
    run_until(((event *)handle)->latest);
    return unlock(OPDOCK_OK);
}

static opdock_status event_wait(void *user, void *handle, void *stream) {
    pthread_mutex_lock(&lock);
    recording *recorded = ((event *)handle)->latest;
    if (!recorded) return unlock(OPDOCK_OK);
    opdock_status status = append(stream_or_default(user, stream), run_wait, &recorded, sizeof recorded);
    if (status == OPDOCK_OK) recorded->references++;
    return unlock(status);
}

static opdock_status event_elapsed(void *user, void *start, void *end, double *seconds) {
    (void)user;
    pthread_mutex_lock(&lock);
    *seconds = ((event *)end)->latest->seconds - ((event *)start)->latest->seconds;
    return unlock(OPDOCK_OK);
}

void sim_describe_streams(opdock_device_desc *desc) {
    desc->stream_synchronize = stream_synchronize;
    desc->stream_create = stream_create;
    desc->stream_destroy = stream_destroy;
    desc->event_create = event_create;
    desc->event_destroy = event_destroy;
    desc->event_record = event_record;
    desc->event_query = event_query;
    desc->event_synchronize = event_synchronize;
    desc->event_wait = event_wait;
    desc->event_elapsed = event_elapsed;
}
