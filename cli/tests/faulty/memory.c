// Faults of allocate, free and copy.

#define _POSIX_C_SOURCE 200809L

#include <pthread.h>
#include <stdlib.h>

#include "faulty.h"

enum { SMALL_BLOCK = 4096, REMEMBERED_SIZES = 64, BOUNCE_BYTES = 256 };

static const uint64_t CAPACITY = UINT64_C(80) << 30;

static pthread_t loading_thread;
static void *spare_block;
static uint64_t never_returned_bytes;
static __thread int allocation_failed;

static __thread struct {
    const void *base;
    uint64_t bytes;
} latest[REMEMBERED_SIZES];
static __thread unsigned allocations;

uint64_t allocation_size(const void *base) {
    for (unsigned age = 1; age <= REMEMBERED_SIZES; age++) {
        unsigned slot = (allocations - age) % REMEMBERED_SIZES;
        if (latest[slot].base == base) return latest[slot].bytes;
    }
    return UINT64_MAX;
}

int take_allocation_failure(void) {
    int failed = allocation_failed;
    allocation_failed = 0;
    return failed;
}

static opdock_status allocate(void *user, uint64_t bytes, uint64_t alignment, int32_t memory, void *stream,
                              void **out) {
    current_device = user;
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
    if (has("frees_pinned_memory_at_once") && memory == OPDOCK_MEMORY_PINNED) {
        return posix_memalign(out, 4096, bytes) == 0 ? OPDOCK_OK : sim_host->fail(OPDOCK_OUT_OF_MEMORY, "none left");
    }
    // As on a real card, whose memory is no part of the process.
    if (has("leaks_where_the_host_cannot_see") && memory == OPDOCK_MEMORY_DEVICE) {
        if (bytes > CAPACITY - never_returned_bytes) return sim_host->fail(OPDOCK_OUT_OF_MEMORY, "the card is full");
        __atomic_fetch_add(&never_returned_bytes, bytes, __ATOMIC_RELAXED);
    }
    if (has("takes_sizes_as_32_bits")) bytes = (uint32_t)bytes;
    // The padding keeps a write that runs over from harming the test's own heap.
    opdock_status status = sound.allocate(user, bytes + 16, alignment, memory, stream, out);
    if (status != OPDOCK_OK) {
        allocation_failed = 1;
        return status;
    }
    // Pages that are new to the process hold zeros, on most drivers.
    if (has("assumes_zeroed_scratch")) memset(sim_address(*out, 0), 0, bytes);
    unsigned slot = allocations++ % REMEMBERED_SIZES;
    latest[slot].base = *out;
    latest[slot].bytes = bytes;
    return OPDOCK_OK;
}

static int leaks(int32_t memory, void *stream) {
    if (memory == OPDOCK_MEMORY_PINNED) return has("leaks_pinned_memory");
    if (has("leaks_what_a_stream_frees")) return stream != NULL;
    return has("leaks_without_figures") || has("leaks_with_constant_figures");
}

static opdock_status release(void *user, void *base, int32_t memory, void *stream) {
    if (has("sets_no_context_in_free") && !current_device) return sim_host->fail(OPDOCK_DEVICE_ERROR, "no context");
    current_device = user;
    if (has("rounds_sizes_down") || leaks(memory, stream)) return OPDOCK_OK;
    if (has("reuses_freed_memory_at_once") && memory == OPDOCK_MEMORY_DEVICE) {
        spare_block = base;
        return OPDOCK_OK;
    }
    if (has("frees_pinned_memory_at_once") && memory == OPDOCK_MEMORY_PINNED) {
        free(base);
        return OPDOCK_OK;
    }
    return sound.free(user, base, memory, real_stream(user, stream));
}

static opdock_status copy(void *user, void *to, uint64_t to_offset, const void *from, uint64_t from_offset,
                          uint64_t bytes, int32_t direction, void *stream) {
    current_device = user;
    if (has("copies_whole_words") && direction == OPDOCK_COPY_ON_DEVICE) bytes = (bytes + 3) / 4 * 4;
    if (has("copies_with_a_capped_grid") && direction == OPDOCK_COPY_ON_DEVICE && bytes > 65535 * 256 * 4) {
        bytes = 65535 * 256 * 4;
    }
    if (has("takes_offsets_as_32_bits")) to_offset = (uint32_t)to_offset, from_offset = (uint32_t)from_offset;
    if (has("ignores_a_copy_offset") && direction == OPDOCK_COPY_TO_HOST) from_offset = 0;
    if (has("downloads_out_of_turn") && direction == OPDOCK_COPY_TO_HOST) {
        memcpy(sim_address(to, to_offset), sim_address(from, from_offset), bytes);
        return OPDOCK_OK;
    }
    if (has("shares_a_bounce_buffer_between_threads") && direction == OPDOCK_COPY_TO_DEVICE && bytes <= BOUNCE_BYTES) {
        static char bounce[BOUNCE_BYTES];
        sound.stream_synchronize(user, stream);
        memcpy(bounce, (const char *)from + from_offset, bytes);
        sound.copy(user, to, to_offset, bounce, 0, bytes, direction, stream);
        return sound.stream_synchronize(user, stream);
    }
    return sound.copy(user, to, to_offset, from, from_offset, bytes, direction, real_stream(user, stream));
}

static opdock_status copy_from_peer(void *user, void *to, uint64_t to_offset, void *peer, const void *from,
                                    uint64_t from_offset, uint64_t bytes, void *stream) {
    if (has("ignores_a_peers_offset")) from_offset = 0;
    if (has("copies_on_the_peers_stream")) {
        sound.copy_from_peer(peer, to, to_offset, user, from, from_offset, bytes, NULL);
        return sound.stream_synchronize(peer, NULL);
    }
    return sound.copy_from_peer(user, to, to_offset, peer, from, from_offset, bytes, real_stream(user, stream));
}

static opdock_status constant_figures(void *user, uint64_t *free_bytes, uint64_t *total_bytes) {
    *free_bytes = *total_bytes = CAPACITY;
    return OPDOCK_OK;
}

void spoil_memory(opdock_device_desc *desc) {
    loading_thread = pthread_self();
    desc->allocate = allocate;
    desc->free = release;
    desc->copy = copy;
    desc->copy_from_peer = copy_from_peer;
    if (has("leaks_without_figures") || has("leaks_where_the_host_cannot_see")) desc->memory_info = NULL;
    if (has("leaks_with_constant_figures")) desc->memory_info = constant_figures;
}
