// The five primitives. The chip runs the kernels of adapters/reference; this file queues them on a stream.

#include <stdlib.h>
#include <string.h>

#include "../reference/reference.h"
#include "sim.h"

// Enough for the largest call: 25 tensors of 16 dimensions, and full lists.
enum { KEPT_WORDS = 1536 };

// Descriptors live only for the call, so a launch has its own copy of each.
typedef struct launch {
    opdock_kernel_fn kernel;
    void *args;
    size_t used_words;
    uint64_t words[KEPT_WORDS];
} launch;

// `bytes` is a multiple of 8.
static void *keep(launch *job, const void *original, size_t bytes) {
    uint64_t *copy = job->words + job->used_words;
    job->used_words += bytes / sizeof *copy;
    return bytes ? memcpy(copy, original, bytes) : copy;
}

static const opdock_tensor *keep_tensor(launch *job, const opdock_tensor *tensor) {
    if (!tensor) return NULL;
    opdock_tensor *copy = keep(job, tensor, sizeof *tensor);
    copy->data = sim_address(tensor->data, 0);
    copy->shape = keep(job, tensor->shape, tensor->ndim * sizeof(int64_t));
    copy->strides = keep(job, tensor->strides, tensor->ndim * sizeof(int64_t));
    return copy;
}

static const opdock_list *keep_numbers(launch *job, const opdock_list *list) {
    opdock_list *copy = keep(job, list, sizeof *list);
    copy->items = keep(job, list->items, list->count * sizeof(int64_t));
    return copy;
}

static const opdock_list *keep_tensors(launch *job, const opdock_list *list) {
    opdock_list *copy = keep(job, list, sizeof *list);
    const opdock_tensor **items = keep(job, list->items, list->count * sizeof *items);
    for (int64_t index = 0; index < list->count; index++) items[index] = keep_tensor(job, items[index]);
    copy->items = items;
    return copy;
}

// A program is permanent, so it needs no copy.
static void keep_map(launch *job) {
    opdock_map_args *args = job->args;
    args->inputs = keep_tensors(job, args->inputs);
    args->integers = keep_numbers(job, args->integers);
    args->reals = keep_numbers(job, args->reals);
    args->counters = keep_numbers(job, args->counters);
    args->outputs = keep_tensors(job, args->outputs);
}

static void keep_map_reduce(launch *job) {
    opdock_map_reduce_args *args = job->args;
    args->inputs = keep_tensors(job, args->inputs);
    args->outputs = keep_tensors(job, args->outputs);
    args->positions = keep_tensor(job, args->positions);
    args->integers = keep_numbers(job, args->integers);
    args->reals = keep_numbers(job, args->reals);
    args->counters = keep_numbers(job, args->counters);
}

static void keep_matmul(launch *job) {
    opdock_matmul_args *args = job->args;
    args->a = keep_tensor(job, args->a);
    args->b = keep_tensor(job, args->b);
    args->c = keep_tensor(job, args->c);
    args->output = keep_tensor(job, args->output);
}

static void keep_gather(launch *job) {
    opdock_gather_args *args = job->args;
    args->input = keep_tensor(job, args->input);
    args->indices = keep_tensors(job, args->indices);
    args->output = keep_tensor(job, args->output);
}

static void keep_scatter(launch *job) {
    opdock_scatter_args *args = job->args;
    args->input = keep_tensor(job, args->input);
    args->indices = keep_tensors(job, args->indices);
    args->output = keep_tensor(job, args->output);
}

typedef struct primitive {
    const char *op;
    size_t args_size;
    void (*keep_descriptors)(launch *job);
    opdock_kernel_fn kernel;
} primitive;

static primitive primitives[] = {
    {"map", sizeof(opdock_map_args), keep_map, reference_map},
    {"map_reduce", sizeof(opdock_map_reduce_args), keep_map_reduce, reference_map_reduce},
    {"matmul", sizeof(opdock_matmul_args), keep_matmul, reference_matmul},
    {"gather", sizeof(opdock_gather_args), keep_gather, reference_gather},
    {"scatter", sizeof(opdock_scatter_args), keep_scatter, reference_scatter},
};

static void run_launch(void *payload) {
    // The caller has moved on, so a failure, such as an index out of range, is left for the stream's next wait.
    static const opdock_host on_chip = {.fail = sim_fail_at_next_wait};
    launch *job = *(launch **)payload;
    job->kernel(NULL, &(opdock_call){.host = &on_chip}, job->args);
    free(job);
}

static opdock_status queue_launch(void *user, const opdock_call *call, const void *slots) {
    const primitive *chosen = user;
    launch *job = malloc(sizeof *job);
    if (!job) return sim_host->fail(OPDOCK_OUT_OF_MEMORY, "the host has no memory left");
    job->kernel = chosen->kernel;
    job->used_words = 0;
    job->args = keep(job, slots, chosen->args_size);
    chosen->keep_descriptors(job);
    opdock_status status = sim_queue(call->device_user, call->stream, run_launch, &job, sizeof job);
    if (status != OPDOCK_OK) free(job);
    return status;
}

opdock_status sim_register_primitives(opdock_registrar *registrar) {
    opdock_status status = OPDOCK_OK;
    for (size_t i = 0; i < sizeof primitives / sizeof *primitives && status == OPDOCK_OK; i++) {
        const int takes_programs = strncmp(primitives[i].op, "map", 3) == 0;
        opdock_kernel_desc desc = {.struct_size = sizeof desc,
                                   .user = &primitives[i],
                                   .op = primitives[i].op,
                                   .device_kind = "sim",
                                   .run = queue_launch,
                                   .args_size = primitives[i].args_size,
                                   .opcodes = takes_programs ? OPDOCK_OPCODES_1_1 : 0};
        status = sim_host->kernel_register(registrar, &desc);
    }
    return status;
}
