// Kernels for sim with one wrong element, and the right ones for the host. Without -DWRONG both are right.

#include <opdock_adapter.h>
#include <stddef.h>

#ifndef WRONG
#define WRONG 0
#endif

// Every kind of argument that a capture has to carry.
#define SCHEMA                                                                                      \
    "test::accumulate(tensor[] parts, f64 scale, i64[] offsets, string? label, inout tensor total " \
    "overlaps parts, new tensor before)"

typedef struct accumulate_args {
    uint64_t size;
    const opdock_list *parts;
    double scale;
    const opdock_list *offsets;
    const char *label;
    const opdock_tensor *total, *before;
} accumulate_args;

static void move(const opdock_call *call, const opdock_tensor *tensor, int64_t index, float *value, int32_t way) {
    uint64_t offset = tensor->byte_offset + sizeof *value * (uint64_t)(index * tensor->strides[0]);
    const opdock_host *host = call->host;
    if (way == OPDOCK_COPY_TO_HOST) host->memory_copy(call->context, value, 0, tensor->data, offset, 4, way);
    if (way == OPDOCK_COPY_TO_DEVICE) host->memory_copy(call->context, tensor->data, offset, value, 0, 4, way);
    host->context_synchronize(call->context);
}

static opdock_status validate(void *user, const opdock_call *call, const void *slots) {
    (void)user;
    const accumulate_args *args = slots;
    const opdock_tensor *const *parts = args->parts->items;
    int fits = args->offsets->count == args->parts->count;
    for (int64_t item = -1; fits && item < args->parts->count; item++) {
        const opdock_tensor *tensor = item < 0 ? args->total : parts[item];
        fits = tensor->ndim == 1 && tensor->shape[0] == args->total->shape[0] &&
               opdock_dtype_equal(tensor->dtype, OPDOCK_F32);
    }
    return fits ? OPDOCK_OK : call->host->fail(OPDOCK_INVALID_ARGUMENT, "expected f32 vectors of one size");
}

// before = total; total += scale * (parts[k] + offsets[k]) for each k in turn.
static opdock_status accumulate(void *wrong, const opdock_call *call, const void *slots) {
    const accumulate_args *args = slots;
    const opdock_tensor *const *parts = args->parts->items;
    const int64_t *offsets = args->offsets->items;
    int64_t stride;
    opdock_tensor before;
    opdock_status status =
        call->host->output_allocate(call->context, 5, OPDOCK_F32, 1, args->total->shape, &stride, &before);
    for (int64_t index = 0; status == OPDOCK_OK && index < args->total->shape[0]; index++) {
        float total, part;
        move(call, args->total, index, &total, OPDOCK_COPY_TO_HOST);
        move(call, &before, index, &total, OPDOCK_COPY_TO_DEVICE);
        for (int64_t item = 0; item < args->parts->count; item++) {
            move(call, parts[item], index, &part, OPDOCK_COPY_TO_HOST);
            total += (float)args->scale * (part + (float)offsets[item]) + (wrong && index == 2 && item == 0 ? 100 : 0);
            move(call, args->total, index, &total, OPDOCK_COPY_TO_DEVICE);
        }
    }
    return status;
}

opdock_status opdock_adapter_init(const opdock_host *host, opdock_registrar *registrar) {
    host->adapter_declare(registrar, OPDOCK_ABI_MAJOR, OPDOCK_ABI_MINOR, "accumulate");
    opdock_op_desc op = {.struct_size = sizeof op, .schema = SCHEMA, .validate = validate};
    host->op_define(registrar, &op);
    opdock_kernel_desc kernel = {.struct_size = sizeof kernel,
                                 .op = "test::accumulate",
                                 .device_kind = "cpu",
                                 .run = accumulate,
                                 .args_size = sizeof(accumulate_args)};
    host->kernel_register(registrar, &kernel);
    kernel.device_kind = "sim";
    kernel.user = WRONG ? registrar : NULL;
    return host->kernel_register(registrar, &kernel);
}
