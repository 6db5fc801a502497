// The opdock adapter for acme. It starts as a chip that shares the host's memory: put your driver's calls in the
// place of posix_memalign, free and memcpy, then add kernels. What has no kernel runs on the host.

#define _POSIX_C_SOURCE 200809L

#include <opdock_adapter.h>
#include <stdlib.h>
#include <string.h>

//# with primitives
#include "reference.h"

//# always
static const opdock_host *host;

static opdock_status allocate(void *user, uint64_t bytes, uint64_t alignment, int32_t memory, void *stream,
                              void **out) {
    if (posix_memalign(out, alignment < 64 ? 64 : alignment, bytes) != 0) {
        return host->fail(OPDOCK_OUT_OF_MEMORY, "acme has no memory left");
    }
    return OPDOCK_OK;
}

static opdock_status release(void *user, void *base, int32_t memory, void *stream) {
    free(base);
    return OPDOCK_OK;
}

// `direction` is OPDOCK_COPY_TO_DEVICE, OPDOCK_COPY_TO_HOST or OPDOCK_COPY_ON_DEVICE.
static opdock_status copy(void *user, void *to, uint64_t to_offset, const void *from, uint64_t from_offset,
                          uint64_t bytes, int32_t direction, void *stream) {
    memcpy((char *)to + to_offset, (const char *)from + from_offset, bytes);
    return OPDOCK_OK;
}

//# without primitives
// The element at `index` in row-major order, whatever the strides.
static float *element(const opdock_tensor *tensor, int64_t index) {
    float *address = (float *)((char *)tensor->data + tensor->byte_offset);
    for (int dim = tensor->ndim - 1; dim >= 0; dim--) {
        address += index % tensor->shape[dim] * tensor->strides[dim];
        index /= tensor->shape[dim];
    }
    return address;
}

static int is_f32_or_absent(const opdock_tensor *tensor) {
    return !tensor || opdock_dtype_equal(tensor->dtype, OPDOCK_F32);
}

// output = weight * (input - mean) * invstd + bias. opdock has already checked the shapes and the dtypes.
static opdock_status batch_norm_elemt(void *user, const opdock_call *call, const void *slots) {
    const opdock_batch_norm_elemt_args *args = slots;
    // Decline before writing anything, and the host runs the call instead.
    if (!is_f32_or_absent(args->input) || !is_f32_or_absent(args->weight) || !is_f32_or_absent(args->bias)) {
        return host->fail(OPDOCK_UNSUPPORTED, "acme computes only in f32");
    }
    const int64_t *shape = args->input->shape;
    int64_t inner = 1;
    for (int dim = 2; dim < args->input->ndim; dim++) inner *= shape[dim];
    for (int64_t plane = 0; plane < shape[0] * shape[1]; plane++) {
        int64_t channel = plane % shape[1];
        float mean = *element(args->mean, channel);
        float scale = *element(args->invstd, channel) * (args->weight ? *element(args->weight, channel) : 1);
        float bias = args->bias ? *element(args->bias, channel) : 0;
        for (int64_t index = plane * inner; index < (plane + 1) * inner; index++) {
            *element(args->output, index) = (*element(args->input, index) - mean) * scale + bias;
        }
    }
    return OPDOCK_OK;
}

//# with primitives
static opdock_status register_kernels(opdock_registrar *registrar) {
    // A library of version 1.0 does not know the primitives, and runs everything on the host.
    const opdock_op *known;
    if (host->op_find("map", &known) != OPDOCK_OK) return OPDOCK_OK;
    const uint64_t all = OPDOCK_OPCODES_1_1;
    opdock_kernel_desc kernels[] = {
        {.op = "map", .run = reference_map, .args_size = sizeof(opdock_map_args), .opcodes = all},
        {.op = "map_reduce", .run = reference_map_reduce, .args_size = sizeof(opdock_map_reduce_args), .opcodes = all},
        {.op = "matmul", .run = reference_matmul, .args_size = sizeof(opdock_matmul_args)},
        {.op = "gather", .run = reference_gather, .args_size = sizeof(opdock_gather_args)},
        {.op = "scatter", .run = reference_scatter, .args_size = sizeof(opdock_scatter_args)},
    };
    opdock_status status = OPDOCK_OK;
    for (size_t index = 0; index < sizeof kernels / sizeof *kernels && status == OPDOCK_OK; index++) {
        kernels[index].struct_size = sizeof *kernels;
        kernels[index].device_kind = "acme";
        status = host->kernel_register(registrar, &kernels[index]);
    }
    return status;
}

//# always
opdock_status opdock_adapter_init(const opdock_host *table, opdock_registrar *registrar) {
    host = table;
    opdock_status status = host->adapter_declare(registrar, OPDOCK_ABI_MAJOR, OPDOCK_ABI_MINOR, "acme");
    if (status != OPDOCK_OK) return status;

    opdock_device_desc device = {
        .struct_size = sizeof device,
        .kind = "acme",
        .description = "acme accelerator",
        .flags = OPDOCK_DEVICE_FLAT_ADDRESSES,  // Leave this out if `allocate` gives handles.
        .allocate = allocate,
        .free = release,
        .copy = copy,
    };
    status = host->device_register(registrar, &device);
    if (status != OPDOCK_OK) return status;

//# with primitives
    return register_kernels(registrar);
//# without primitives
    opdock_kernel_desc kernel = {
        .struct_size = sizeof kernel,
        .op = "batch_norm_elemt",
        .device_kind = "acme",
        .run = batch_norm_elemt,
        .args_size = sizeof(opdock_batch_norm_elemt_args),
    };
    return host->kernel_register(registrar, &kernel);
//# always
}
