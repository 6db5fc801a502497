// An adapter on sim's memory and streams that is right except for one fault, which is chosen when it is linked.

#ifndef FAULTY_H
#define FAULTY_H

#include <string.h>

#include "sim.h"

extern const char fault[];

static inline int has(const char *name) { return fault[0] == name[0] && strcmp(fault, name) == 0; }

// adapter.c

// sim's own callbacks.
extern opdock_device_desc sound;

// As in CUDA's runtime, each thread has a current device. The callbacks set it, and it starts as NULL.
extern __thread void *current_device;

// memory.c

void spoil_memory(opdock_device_desc *desc);

// The size of one of the latest allocations, or `UINT64_MAX`.
uint64_t allocation_size(const void *base);

// Whether an allocation has failed since the last time this thread asked.
int take_allocation_failure(void);

// streams.c

void spoil_streams(opdock_device_desc *desc);

// The stream that really takes the work for the caller's `stream`.
void *real_stream(void *device, void *stream);

// Set by a kernel that met a bad row. The next wait reports it.
extern int met_bad_row;

// handles.c

void keep_three_functions(opdock_device_desc *desc);

// pool.c

void use_a_small_pool(opdock_device_desc *desc);

// launch.c

// Queues a kernel, with a copy of the `size` bytes at `job`.
opdock_status launch(const opdock_call *call, void (*run)(void *job), const void *job, size_t size);

// batch_norm.c, fused_batch_norm.c, embedding.c and transport.c

void register_batch_norm(opdock_registrar *registrar);
void register_fused_batch_norm(opdock_registrar *registrar);
void register_embedding(opdock_registrar *registrar);
void register_transport(opdock_registrar *registrar);

#endif
