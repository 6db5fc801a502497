// A program as it was written for ABI 1.0. It runs on one or two ranks, with the path of this folder's adapter.

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "opdock.h"

#define CHECK(holds) ((holds) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, opdock_last_error()), exit(1)))
#define OK(call) CHECK((call) == OPDOCK_OK)
#define DIMS(...) ((int64_t[]){__VA_ARGS__})

static opdock_context context = {.struct_size = sizeof context};
static opdock_device_info device = {.struct_size = sizeof device};
static const int64_t one[] = {1};
static void *memory;
static uint64_t used;

// A tensor of 32 bytes at most, in the one allocation.
static opdock_tensor make(opdock_dtype dtype, int32_t ndim, const int64_t *shape, const void *values, size_t bytes) {
    opdock_tensor tensor = {memory, device.location, ndim, dtype, shape, NULL, used};
    OK(opdock_memory_copy(&context, memory, used, values, 0, bytes, OPDOCK_COPY_TO_DEVICE));
    OK(opdock_context_synchronize(&context));
    used += 32;
    return tensor;
}

static int holds(const opdock_tensor *tensor, uint64_t index, double expected) {
    float value;
    OK(opdock_memory_copy(&context, &value, 0, memory, tensor->byte_offset + 4 * index, 4, OPDOCK_COPY_TO_HOST));
    OK(opdock_context_synchronize(&context));
    return fabs(value - expected) < 1e-5;
}

static void trains(opdock_group *group, int64_t size) {
    const int64_t *rows = DIMS(2, 1);
    opdock_tensor input = make(OPDOCK_F32, 2, rows, (float[]){1, 5}, 8), output = make(OPDOCK_F32, 2, rows, NULL, 0);
    opdock_tensor mean = make(OPDOCK_F32, 1, one, NULL, 0), invstd = make(OPDOCK_F32, 1, one, NULL, 0);
    opdock_tensor count = make(OPDOCK_I64, 1, one, NULL, 0), grad_weight = make(OPDOCK_F32, 1, one, NULL, 0);
    opdock_tensor running = make(OPDOCK_F32, 1, one, (float[]){1}, 4);
    OK(opdock_sync_batch_norm_forward(&context, group, &input, NULL, NULL, &running, NULL, 0.5, 0, &output, &mean,
                                      &invstd, &count));
    CHECK(holds(&output, 0, -1) && holds(&output, 1, 1) && holds(&running, 0, 2) && holds(&invstd, 0, 0.5));

    const opdock_op *op = NULL;
    opdock_sync_batch_norm_backward_args args = {
        sizeof args, group, &input, &input, NULL, &mean, &invstd, &count, NULL, &grad_weight, NULL};
    OK(opdock_op_find("sync_batch_norm_backward", &op));
    OK(opdock_dispatch(op, &context, &args));
    OK(opdock_all_reduce(&context, group, &grad_weight, &grad_weight, OPDOCK_REDUCE_SUM));
    CHECK(holds(&grad_weight, 0, 4.0 * (double)size));

    opdock_route_info route = {.struct_size = sizeof route};
    OK(opdock_op_find("batch_norm_elemt", &op));
    OK(opdock_op_route_describe(op, context.device, &route));
    CHECK(route.route == OPDOCK_ROUTE_NATIVE && route.fallback_calls == 0);
    CHECK(opdock_batch_norm_stats(&context, &input, 0, &output, &invstd) == OPDOCK_INVALID_ARGUMENT);
}

static opdock_tensor number(float value) { return make(OPDOCK_F32, 1, one, &value, sizeof value); }

static void takes_the_steps_one_by_one(void) {
    const int64_t *rows = DIMS(2, 1);
    opdock_tensor input = make(OPDOCK_F32, 2, rows, (float[]){1, 5}, 8), output = make(OPDOCK_F32, 2, rows, NULL, 0);
    opdock_tensor mean = number(0), invstd = number(0), weight = number(2), bias = number(1);
    OK(opdock_batch_norm_stats(&context, &input, 0, &mean, &invstd));
    OK(opdock_batch_norm_elemt(&context, &input, &weight, &bias, &mean, &invstd, &output));
    CHECK(holds(&output, 0, -1) && holds(&output, 1, 3));

    opdock_tensor grad = make(OPDOCK_F32, 2, rows, (float[]){1, 4}, 8), sum_dy = number(0), sum_dy_xmu = number(0);
    opdock_tensor counts = make(OPDOCK_I64, 1, DIMS(2), (int64_t[]){2, 2}, 16);
    opdock_tensor grad_weight = number(0), grad_bias = number(0);
    OK(opdock_batch_norm_backward_reduce(&context, &grad, &input, &mean, &invstd, &sum_dy, &sum_dy_xmu, &grad_weight,
                                         &grad_bias));
    OK(opdock_batch_norm_backward_elemt(&context, &grad, &input, &mean, &invstd, &weight, &sum_dy, &sum_dy_xmu, &counts,
                                        &output));
    CHECK(holds(&grad_weight, 0, 3) && holds(&grad_bias, 0, 5) && holds(&output, 0, 0.5) && holds(&output, 1, 2));

    opdock_tensor means = make(OPDOCK_F32, 2, rows, (float[]){3, 7}, 8), running_mean = number(1);
    opdock_tensor invstds = make(OPDOCK_F32, 2, rows, (float[]){0.5, 0.5}, 8), running_var = number(2);
    OK(opdock_batch_norm_gather_stats_with_counts(&context, &means, &invstds, &counts, 0.25, 0, &running_mean,
                                                  &running_var, &mean, &invstd));
    CHECK(holds(&mean, 0, 5) && holds(&invstd, 0, 1 / sqrt(8)));
    CHECK(holds(&running_mean, 0, 2) && holds(&running_var, 0, 1.5 + 8.0 / 3));
}

static opdock_status make_output(void *user, int64_t argument, opdock_dtype dtype, int32_t ndim, const int64_t *shape,
                                 const opdock_tensor **out) {
    CHECK(argument == 2);
    *(opdock_tensor *)user = make(dtype, ndim, shape, NULL, 0);
    *out = user;
    return OPDOCK_OK;
}

static void calls_the_adapters_operator(void) {
    const opdock_op *op = NULL;
    opdock_op_info info = {.struct_size = sizeof info};
    opdock_argument_info argument = {.struct_size = sizeof argument};
    OK(opdock_op_find("frozen::repeat", &op));
    OK(opdock_op_describe(op, &info));
    OK(opdock_op_argument_describe(op, 2, &argument));
    CHECK(info.args_size == 32 && argument.access == OPDOCK_ACCESS_NEW && argument.value_type == OPDOCK_TYPE_TENSOR);
    opdock_tensor result;
    opdock_scalar value = {.struct_size = sizeof value, .kind = OPDOCK_SCALAR_REAL, .real = 2.5};
    context.user = &result;
    context.output_allocate = make_output;
    OK(opdock_dispatch(op, &context, (uint64_t[]){32, (uintptr_t)&value, 3, 0}));
    CHECK(holds(&result, 2, 2.5));
}

static void counts(opdock_group *group, int64_t size) {
    opdock_metrics *metrics = NULL;
    opdock_metric_info info = {.struct_size = sizeof info};
    OK(opdock_metrics_create(&metrics));
    OK(opdock_metrics_declare(metrics, "samples", OPDOCK_METRIC_COUNTER));
    OK(opdock_metrics_add(metrics, "samples", 2));
    OK(opdock_metrics_reduce(metrics, group));
    OK(opdock_metrics_describe(metrics, "samples", &info));
    CHECK(info.count == 2 * size);
    OK(opdock_metrics_destroy(metrics));
}

int main(int count, char **arguments) {
    CHECK(count == 2 && opdock_abi_major() == OPDOCK_ABI_MAJOR);
    int64_t index = 0;
    opdock_adapter_info adapter = {.struct_size = sizeof adapter};
    OK(opdock_adapter_load(arguments[1], &index));
    OK(opdock_adapter_describe(index, &adapter));
    OK(opdock_device_find(adapter.name, &context.device));
    OK(opdock_device_describe(context.device, &device));
    CHECK(strcmp(device.name, "frozen:0") == 0);

    opdock_stream *stream = NULL;
    opdock_group *group = NULL;
    opdock_group_desc desc = {.struct_size = sizeof desc, .device = context.device};
    opdock_group_info info = {.struct_size = sizeof info};
    OK(opdock_stream_create(context.device, &stream));
    context.stream = stream;
    OK(opdock_memory_allocate(&context, 2048, 0, OPDOCK_MEMORY_DEVICE, &memory));
    OK(opdock_group_create(&desc, &group));
    OK(opdock_group_describe(group, &info));
    trains(group, info.size);
    takes_the_steps_one_by_one();
    calls_the_adapters_operator();
    counts(group, info.size);
    OK(opdock_group_destroy(group));
    OK(opdock_memory_free(&context, memory, OPDOCK_MEMORY_DEVICE));
    OK(opdock_stream_destroy(stream));
    return 0;
}
