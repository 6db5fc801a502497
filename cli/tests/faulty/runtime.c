// Faults of memory, streams and events.

#include <pthread.h>

#include "faulty.h"

enum { SMALL_BLOCK = 4096 };

static pthread_t loading_thread;
static void *spare_block;

static opdock_status allocate(void *user, uint64_t bytes, uint64_t alignment, int32_t memory, void *stream,
                              void **out) {
    if (has("aligns_to_64_at_most") && alignment > 64) alignment = 64;
    if (has("has_a_context_on_one_thread") && !pthread_equal(pthread_self(), loading_thread)) {
        return sim_host->fail(OPDOCK_DEVICE_ERROR, "no current context");
    }
    if (has("rounds_sizes_down")) {
        static void *arena;
        static uint64_t used;
        if (!arena) sound.allocate(user, 1 << 24, alignment, memory, stream, &arena);
        *out = (char *)arena + used;
        used += bytes / 256 * 256;
        return OPDOCK_OK;
    }
    if (has("reuses_freed_memory_at_once") && memory == OPDOCK_MEMORY_DEVICE && bytes <= SMALL_BLOCK) {
        bytes = SMALL_BLOCK;
        *out = spare_block;
        spare_block = NULL;
        if (*out) return OPDOCK_OK;
    }
    if (has("takes_sizes_as_32_bits")) bytes = (uint32_t)bytes;
    // The padding keeps a copy that runs over from harming the test's own heap.
    return sound.allocate(user, bytes + 16, alignment, memory, stream, out);
}

static opdock_status release(void *user, void *base, int32_t memory, void *stream) {
    if (has("rounds_sizes_down")) return OPDOCK_OK;
    if (has("reuses_freed_memory_at_once") && memory == OPDOCK_MEMORY_DEVICE) {
        spare_block = base;
        return OPDOCK_OK;
    }
    return sound.free(user, base, memory, stream);
}

static opdock_status copy(void *user, void *to, uint64_t to_offset, const void *from, uint64_t from_offset,
                          uint64_t bytes, int32_t direction, void *stream) {
    if (has("copies_whole_words") && direction == OPDOCK_COPY_ON_DEVICE) bytes = (bytes + 3) / 4 * 4;
    if (has("takes_offsets_as_32_bits")) to_offset = (uint32_t)to_offset, from_offset = (uint32_t)from_offset;
    if (has("ignores_a_copy_offset") && direction == OPDOCK_COPY_TO_HOST) from_offset = 0;
    if (has("downloads_out_of_turn") && direction == OPDOCK_COPY_TO_HOST) {
        memcpy(sim_address(to, to_offset), sim_address(from, from_offset), bytes);
        return OPDOCK_OK;
    }
    return sound.copy(user, to, to_offset, from, from_offset, bytes, direction, stream);
}

static opdock_status event_query(void *user, void *event, int32_t *done) {
    *done = 1;
    return has("reports_events_done_early") ? OPDOCK_OK : sound.event_query(user, event, done);
}

static opdock_status event_record(void *user, void *event, void *stream) {
    return sound.event_record(user, event, has("records_on_the_default_stream") ? NULL : stream);
}

static opdock_status event_wait(void *user, void *event, void *stream) {
    return has("never_waits_for_events") ? OPDOCK_OK : sound.event_wait(user, event, stream);
}

static opdock_status event_elapsed(void *user, void *start, void *end, double *seconds) {
    opdock_status status = sound.event_elapsed(user, start, end, seconds);
    if (has("times_in_milliseconds")) *seconds *= 1000;
    return status;
}

// The least that a device can be: synchronous, with handles that are no addresses. This is no fault.
static void *address_of(const void *handle) { return (void *)~(uintptr_t)handle; }

static opdock_status allocate_handle(void *user, uint64_t bytes, uint64_t alignment, int32_t memory, void *stream,
                                     void **out) {
    opdock_status status = sound.allocate(user, bytes, alignment, memory, stream, out);
    if (status == OPDOCK_OK) *out = address_of(*out);
    return status;
}

static opdock_status free_handle(void *user, void *handle, int32_t memory, void *stream) {
    opdock_status status = sound.free(user, address_of(handle), memory, stream);
    return status == OPDOCK_OK ? sound.stream_synchronize(user, stream) : status;
}

static opdock_status copy_handles(void *user, void *to, uint64_t to_offset, const void *from, uint64_t from_offset,
                                  uint64_t bytes, int32_t direction, void *stream) {
    if (direction != OPDOCK_COPY_TO_HOST) to = address_of(to);
    if (direction != OPDOCK_COPY_TO_DEVICE) from = address_of(from);
    opdock_status status = sound.copy(user, to, to_offset, from, from_offset, bytes, direction, stream);
    return status == OPDOCK_OK ? sound.stream_synchronize(user, stream) : status;
}

void spoil_runtime(opdock_device_desc *desc) {
    loading_thread = pthread_self();
    desc->allocate = allocate;
    desc->free = release;
    desc->copy = copy;
    desc->event_query = event_query;
    desc->event_record = event_record;
    desc->event_wait = event_wait;
    desc->event_elapsed = event_elapsed;
    if (has("has_three_functions")) {
        *desc = (opdock_device_desc){.struct_size = sizeof *desc,
                                     .user = sound.user,
                                     .kind = sound.kind,
                                     .allocate = allocate_handle,
                                     .free = free_handle,
                                     .copy = copy_handles};
    }
}
