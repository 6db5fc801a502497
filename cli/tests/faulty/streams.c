// Faults of streams and events.

#include "faulty.h"

int met_bad_row;

// The event whose latest recording a stream has already waited for.
static void *consumed_event;

void *real_stream(void *device, void *stream) {
    static __thread void *own_default;
    if (stream || !has("has_a_default_stream_for_each_thread")) return stream;
    if (!own_default) sound.stream_create(device, &own_default);
    return own_default;
}

static opdock_status stream_synchronize(void *user, void *stream) {
    current_device = user;
    opdock_status status = sound.stream_synchronize(user, real_stream(user, stream));
    if (status != OPDOCK_OK || !__atomic_exchange_n(&met_bad_row, 0, __ATOMIC_RELAXED)) return status;
    return sim_host->fail(OPDOCK_OUT_OF_RANGE, "a row is outside its table");
}

static opdock_status stream_create(void *user, void **out) {
    if (has("creates_streams_on_the_current_device") && current_device && current_device != user) {
        return sim_host->fail(OPDOCK_DEVICE_ERROR, "invalid resource handle");
    }
    current_device = user;
    *out = NULL;
    return has("counts_streams_from_0") ? OPDOCK_OK : sound.stream_create(user, out);
}

static opdock_status event_query(void *user, void *event, int32_t *done) {
    *done = 1;
    return has("reports_events_done_early") ? OPDOCK_OK : sound.event_query(user, event, done);
}

static opdock_status event_record(void *user, void *event, void *stream) {
    if (has("lets_one_stream_wait_for_an_event") && consumed_event == event) consumed_event = NULL;
    return sound.event_record(user, event, has("records_on_the_default_stream") ? NULL : real_stream(user, stream));
}

static opdock_status event_wait(void *user, void *event, void *stream) {
    if (has("never_waits_for_events") || (has("never_makes_the_default_stream_wait") && !stream)) return OPDOCK_OK;
    // As a binary semaphore does.
    if (has("lets_one_stream_wait_for_an_event")) {
        if (consumed_event == event) return OPDOCK_OK;
        consumed_event = event;
    }
    return sound.event_wait(user, event, real_stream(user, stream));
}

static opdock_status event_elapsed(void *user, void *start, void *end, double *seconds) {
    opdock_status status = sound.event_elapsed(user, start, end, seconds);
    if (has("times_in_milliseconds")) *seconds *= 1000;
    return status;
}

void spoil_streams(opdock_device_desc *desc) {
    desc->stream_synchronize = stream_synchronize;
    desc->stream_create = stream_create;
    desc->event_query = event_query;
    desc->event_record = event_record;
    desc->event_wait = event_wait;
    if (sound.event_elapsed) desc->event_elapsed = event_elapsed;
}
