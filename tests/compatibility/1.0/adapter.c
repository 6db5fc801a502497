// An adapter as it was written for ABI 1.0: a device, a built-in operator's kernel, and an operator of its own.

#define _POSIX_C_SOURCE 200809L

#include <stdlib.h>
#include <string.h>

#include "opdock_adapter.h"

static const opdock_host *host;

static opdock_status allocate(void *user, uint64_t bytes, uint64_t alignment, int32_t kind, void *stream, void **out) {
    (void)user, (void)kind, (void)stream;
    if (posix_memalign(out, alignment < 16 ? 16 : alignment, bytes) == 0) return OPDOCK_OK;
    return host->fail(OPDOCK_OUT_OF_MEMORY, "no memory is left");
}

static opdock_status release(void *user, void *base, int32_t kind, void *stream) {
    (void)user, (void)kind, (void)stream;
    free(base);
    return OPDOCK_OK;
}

static opdock_status copy(void *user, void *to, uint64_t to_offset, const void *from, uint64_t from_offset,
                          uint64_t bytes, int32_t direction, void *stream) {
    (void)user, (void)direction, (void)stream;
    memcpy((char *)to + to_offset, (const char *)from + from_offset, bytes);
    return OPDOCK_OK;
}

static float *at(const opdock_tensor *tensor, int64_t first, int64_t second) {
    float *start = (float *)((char *)tensor->data + tensor->byte_offset);
    return start + first * tensor->strides[0] + (tensor->ndim > 1 ? second * tensor->strides[1] : 0);
}

static opdock_status elemt(void *user, const opdock_call *call, const void *slots) {
    (void)user;
    const opdock_batch_norm_elemt_args *args = slots;
    if (args->struct_size < sizeof *args) return call->host->fail(OPDOCK_INTERNAL, "the arguments are too short");
    if (args->input->ndim != 2 || !opdock_dtype_equal(args->input->dtype, OPDOCK_F32) || args->weight || args->bias) {
        return call->host->fail(OPDOCK_UNSUPPORTED, "only f32 matrices with no parameters");
    }
    for (int64_t row = 0; row < args->input->shape[0]; row++) {
        for (int64_t channel = 0; channel < args->input->shape[1]; channel++) {
            float centred = *at(args->input, row, channel) - *at(args->mean, channel, 0);
            *at(args->output, row, channel) = centred * *at(args->invstd, channel, 0);
        }
    }
    return OPDOCK_OK;
}

typedef struct repeat_args {
    uint64_t size;
    const opdock_scalar *value;
    int64_t times;
    const opdock_tensor *result;
} repeat_args;

// Goes through the host's scratch memory, copies and output allocation.
static opdock_status repeat(void *user, const opdock_call *call, const void *slots) {
    (void)user;
    const repeat_args *args = slots;
    const float value = (float)args->value->real;
    opdock_tensor result;
    int64_t stride;
    void *scratch = NULL;
    opdock_status status = host->output_allocate(call->context, 2, OPDOCK_F32, 1, &args->times, &stride, &result);
    if (status == OPDOCK_OK) status = host->scratch_allocate(call->context, sizeof value, &scratch);
    if (status != OPDOCK_OK) return status;
    status = host->memory_copy(call->context, scratch, 0, &value, 0, sizeof value, OPDOCK_COPY_TO_DEVICE);
    for (uint64_t index = 0; status == OPDOCK_OK && index < (uint64_t)args->times; index++) {
        status = host->memory_copy(call->context, result.data, result.byte_offset + 4 * index, scratch, 0, 4,
                                   OPDOCK_COPY_ON_DEVICE);
    }
    host->scratch_free(call->context, scratch);
    return status == OPDOCK_OK ? host->context_synchronize(call->context) : status;
}

static opdock_status add_kernel(opdock_registrar *registrar, const char *op, opdock_kernel_fn run, size_t args_size) {
    opdock_kernel_desc desc = {
        .struct_size = sizeof desc, .op = op, .device_kind = "frozen", .run = run, .args_size = args_size};
    return host->kernel_register(registrar, &desc);
}

opdock_status opdock_adapter_init(const opdock_host *library, opdock_registrar *registrar) {
    host = library;
    opdock_status status = host->adapter_declare(registrar, OPDOCK_ABI_MAJOR, OPDOCK_ABI_MINOR, "frozen");
    if (status != OPDOCK_OK) return status;
    opdock_device_desc device = {
        .struct_size = sizeof device, .kind = "frozen", .allocate = allocate, .free = release, .copy = copy};
    opdock_op_desc op = {.struct_size = sizeof op,
                         .schema = "frozen::repeat(scalar value, i64 times, new tensor result)"};
    host->device_register(registrar, &device);
    host->op_define(registrar, &op);
    add_kernel(registrar, "frozen::repeat", repeat, sizeof(repeat_args));
    return add_kernel(registrar, "batch_norm_elemt", elemt, sizeof(opdock_batch_norm_elemt_args));
}
