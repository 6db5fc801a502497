// Allocate, free and copy: the three functions that every device needs.

#define _POSIX_C_SOURCE 200809L

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "sim.h"

// A device address is a host address with this bit set. Nothing is ever mapped there, so a host access faults.
#define DEVICE_BIT (UINT64_C(1) << 54)
#define CAPACITY (UINT64_C(64) << 30)
// Fresh memory starts as NaNs, up to this size, so that reading it shows.
#define POISONED_BYTES (UINT64_C(1) << 16)

// Stored just before each allocation.
typedef struct block {
    void *start;
    sim_device *device;
    uint64_t device_bytes;
} block;

typedef struct transfer {
    void *to;
    const void *from;
    size_t bytes;
} transfer;

static int is_on_device(const void *address) { return ((uintptr_t)address & DEVICE_BIT) != 0; }

void *sim_address(const void *base, uint64_t offset) { return (void *)(((uintptr_t)base & ~DEVICE_BIT) + offset); }

static opdock_status allocate(void *user, uint64_t bytes, uint64_t alignment, int32_t memory, void *stream,
                              void **out) {
    (void)stream;
    block header = {NULL, user, memory == OPDOCK_MEMORY_DEVICE ? bytes : 0};
    // Room for the header, in a way that keeps the data aligned.
    size_t lead = alignment < 64 ? 64 : alignment;
    uint64_t used = __atomic_fetch_add(&header.device->used_bytes, header.device_bytes, __ATOMIC_RELAXED);
    if (used + header.device_bytes > CAPACITY || posix_memalign(&header.start, lead, lead + bytes) != 0) {
        __atomic_fetch_sub(&header.device->used_bytes, header.device_bytes, __ATOMIC_RELAXED);
        char message[128];
        snprintf(message, sizeof message, "cannot allocate %" PRIu64 " bytes with %" PRIu64 " in use", bytes, used);
        return sim_host->fail(OPDOCK_OUT_OF_MEMORY, message);
    }
    block *data = sim_address(header.start, lead);
    data[-1] = header;
    memset(data, 0xff, bytes < POISONED_BYTES ? bytes : POISONED_BYTES);
    *out = (void *)((uintptr_t)data | (memory == OPDOCK_MEMORY_DEVICE ? DEVICE_BIT : 0));
    return OPDOCK_OK;
}

static void run_free(void *payload) {
    block *header = payload;
    __atomic_fetch_sub(&header->device->used_bytes, header->device_bytes, __ATOMIC_RELAXED);
    free(header->start);
}

// Queued, because earlier work on the stream may still use the memory.
static opdock_status queue_free(void *user, void *base, int32_t memory, void *stream) {
    if (is_on_device(base) != (memory == OPDOCK_MEMORY_DEVICE)) {
        return sim_host->fail(OPDOCK_INVALID_ARGUMENT, "the allocation is not of that kind of memory");
    }
    return sim_queue(user, stream, run_free, (block *)sim_address(base, 0) - 1, sizeof(block));
}

static void run_copy(void *payload) {
    transfer *job = payload;
    memcpy(job->to, job->from, job->bytes);
}

static opdock_status queue_copy(void *user, void *to, uint64_t to_offset, const void *from, uint64_t from_offset,
                                uint64_t bytes, int32_t direction, void *stream) {
    if (is_on_device(to) != (direction != OPDOCK_COPY_TO_HOST) ||
        is_on_device(from) != (direction != OPDOCK_COPY_TO_DEVICE)) {
        return sim_host->fail(OPDOCK_INVALID_ARGUMENT, "an address is on the wrong side for this direction");
    }
    transfer job = {sim_address(to, to_offset), sim_address(from, from_offset), bytes};
    return sim_queue(user, stream, run_copy, &job, sizeof job);
}

// The devices share one address space, so the copy needs nothing of the peer.
static opdock_status queue_copy_from_peer(void *user, void *to, uint64_t to_offset, void *peer, const void *from,
                                          uint64_t from_offset, uint64_t bytes, void *stream) {
    (void)peer;
    return queue_copy(user, to, to_offset, from, from_offset, bytes, OPDOCK_COPY_ON_DEVICE, stream);
}

static opdock_status memory_info(void *user, uint64_t *free_bytes, uint64_t *total_bytes) {
    sim_device *device = user;
    *free_bytes = CAPACITY - __atomic_load_n(&device->used_bytes, __ATOMIC_RELAXED);
    *total_bytes = CAPACITY;
    return OPDOCK_OK;
}

void sim_describe_memory(opdock_device_desc *desc) {
    desc->flags = OPDOCK_DEVICE_FLAT_ADDRESSES | OPDOCK_DEVICE_PINNED_MEMORY;
    desc->allocate = allocate;
    desc->free = queue_free;
    desc->copy = queue_copy;
    desc->memory_info = memory_info;
    // A library of version 1.0 refuses a device that sets it.
    if (sim_host->abi_minor >= 1) desc->copy_from_peer = queue_copy_from_peer;
}
