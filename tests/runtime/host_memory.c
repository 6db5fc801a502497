// Fails each large host allocation of batch norm, fallback, compare and replay in turn. Usage: host_memory FOLDER

#define _POSIX_C_SOURCE 200809L

#include <glob.h>

#include "../support/scarce_memory.h"

enum { ROWS = 4, CHANNELS = 1 << 16, COUNT = ROWS * CHANNELS };

static const int64_t data_shape[] = {ROWS, CHANNELS}, channel_shape[] = {CHANNELS}, count_shape[] = {1};

typedef struct layer {
    opdock_context context;
    opdock_group *group;
    opdock_tensor input, output, mean, invstd, count;
} layer;

static opdock_tensor filled(const opdock_context *context, int32_t ndim, const int64_t *shape) {
    static float values[COUNT];
    for (int index = 0; index < COUNT; index++) values[index] = (float)(index % 7);
    void *data = NULL;
    OK(opdock_memory_allocate(context, sizeof values, 0, OPDOCK_MEMORY_DEVICE, &data));
    OK(opdock_memory_copy(context, data, 0, values, 0, sizeof values, OPDOCK_COPY_TO_DEVICE));
    OK(opdock_context_synchronize(context));
    return f32_on(context, data, ndim, shape);
}

static layer layer_on(const char *device) {
    layer made = {.context = context_on(device)};
    made.input = filled(&made.context, 2, data_shape);
    made.output = filled(&made.context, 2, data_shape);
    made.mean = filled(&made.context, 1, channel_shape);
    made.invstd = filled(&made.context, 1, channel_shape);
    made.count = filled(&made.context, 1, count_shape);
    made.count.dtype = OPDOCK_I64;
    return made;
}

static opdock_status step(void *state) {
    layer *it = state;
    opdock_status status = opdock_sync_batch_norm_forward(&it->context, it->group, &it->input, NULL, NULL, NULL, NULL,
                                                          0.1, 1e-5, &it->output, &it->mean, &it->invstd, &it->count);
    if (status != OPDOCK_OK) return status;
    return opdock_sync_batch_norm_backward(&it->context, it->group, &it->output, &it->input, NULL, &it->mean,
                                           &it->invstd, &it->count, &it->output, NULL, NULL);
}

// A failed call ends its group.
static opdock_status step_in_group(void *state) {
    layer *it = state;
    opdock_status status = opdock_group_create(NULL, &it->group);
    if (status == OPDOCK_OK) status = step(it);
    OK(opdock_group_destroy(it->group));
    it->group = NULL;
    return status;
}

static opdock_status leaves_as_it_is(void *user, const opdock_call *call, const void *args) {
    (void)user, (void)call, (void)args;
    return OPDOCK_OK;
}

static opdock_status clears(void *user, const opdock_call *call, const void *args) {
    (void)user, (void)call;
    const opdock_tensor *values = ((const opdock_tensor *const *)args)[1];
    memset((char *)values->data + values->byte_offset, 0, sizeof(float) * COUNT);
    return OPDOCK_OK;
}

static opdock_status mismatch(void *state) {
    layer *it = state;
    return opdock_dispatch(define("test::clear(inout tensor values)"), &it->context, ARGS(SLOT(&it->input)));
}

static opdock_status replay(void *path) {
    const opdock_status status = opdock_debug_replay(path, NULL, NULL);
    CHECK(status != OPDOCK_OK);
    return status == OPDOCK_MISMATCH ? OPDOCK_OK : status;
}

int main(int count, char **arguments) {
    CHECK(count == 2);
    layer cpu = layer_on("cpu"), sim = layer_on("sim");
    long on_cpu = fail_each_large_allocation(step, &cpu) + fail_each_large_allocation(step_in_group, &cpu);
    CHECK(on_cpu > 0 && fail_each_large_allocation(step, &sim) > 5);

    // With many rows, each task keeps only its own block of channels, so nothing large is allocated.
    static float rows[768][4096];
    layer tall = cpu;
    tall.input = f32_on(&cpu.context, rows, 2, DIMS(768, 4096));
    tall.output = f32_on(&cpu.context, calloc(1, sizeof rows), 2, tall.input.shape);
    tall.mean.shape = tall.invstd.shape = DIMS(4096);
    CHECK(fail_each_large_allocation(step, &tall) == 0);

    define("test::clear(inout tensor values)");
    const opdock_kernel_desc kernels[] = {kernel("test::clear", "cpu", clears, 1),
                                          kernel("test::clear", "sim", leaves_as_it_is, 1)};
    OK(opdock_kernel_register(&kernels[0]));
    OK(opdock_kernel_register(&kernels[1]));
    OK(opdock_debug_folder_set(arguments[1]));
    OK(opdock_debug_set(OPDOCK_DEBUG_CAPTURE, "test::*"));
    for (int captures = 0; captures < 3; captures++) OK(mismatch(&sim));
    CHECK(fail_each_large_allocation(mismatch, &sim) > 3);

    char pattern[4096];
    glob_t captures;
    snprintf(pattern, sizeof pattern, "%s/*.safetensors", arguments[1]);
    CHECK(glob(pattern, 0, NULL, &captures) == 0);
    CHECK(fail_each_large_allocation(replay, captures.gl_pathv[0]) > 3);
    return 0;
}
