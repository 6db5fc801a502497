// A program as it was written for ABI 1.1. It runs on one or two ranks, with the path of this folder's adapter.

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "opdock.h"

#define CHECK(holds) ((holds) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, opdock_last_error()), exit(1)))
#define OK(call) CHECK((call) == OPDOCK_OK)
#define COUNT(type, ...) ((int64_t)(sizeof(type[]){__VA_ARGS__} / sizeof(type)))
#define ARRAY(type, ...) COUNT(type, __VA_ARGS__), (type[]){__VA_ARGS__}
#define SHAPE(...) ARRAY(int64_t, __VA_ARGS__)
#define LIST(type, ...) (&(opdock_list){sizeof(opdock_list), ARRAY(type, __VA_ARGS__)})
#define TENSORS(...) LIST(const opdock_tensor *, __VA_ARGS__)
#define FLOATS(shape, ...) make(OPDOCK_F32, shape, ARRAY(float, __VA_ARGS__))
#define INDICES(shape, ...) make(OPDOCK_I64, shape, ARRAY(int64_t, __VA_ARGS__))
#define HOLDS(tensor, ...) CHECK(holds(tensor, ARRAY(double, __VA_ARGS__)))
#define CALL(name, ...) OK(call(#name, &(opdock_##name##_args){sizeof(opdock_##name##_args), __VA_ARGS__}))

enum { MOST_TENSORS = 64, TENSOR_BYTES = 64 };

static opdock_context context = {.struct_size = sizeof context};
static opdock_device_info device = {.struct_size = sizeof device};
static void *memory;

// A row-major tensor in the one allocation, which starts with these values.
static const opdock_tensor *make(opdock_dtype dtype, int64_t ndim, const int64_t *shape, int64_t count, void *values) {
    static opdock_tensor tensors[MOST_TENSORS];
    static uint64_t made;
    const uint64_t offset = TENSOR_BYTES * made;
    CHECK(made < MOST_TENSORS);
    OK(opdock_memory_copy(&context, memory, offset, values, 0, count * dtype.bits / 8, OPDOCK_COPY_TO_DEVICE));
    tensors[made] = (opdock_tensor){memory, device.location, (int32_t)ndim, dtype, shape, NULL, offset};
    return &tensors[made++];
}

static int holds(const opdock_tensor *tensor, int64_t count, const double *expected) {
    union {
        float f32[TENSOR_BYTES / 4];
        int64_t i64[TENSOR_BYTES / 8];
    } values;
    const uint64_t bytes = count * tensor->dtype.bits / 8;
    OK(opdock_memory_copy(&context, &values, 0, tensor->data, tensor->byte_offset, bytes, OPDOCK_COPY_TO_HOST));
    for (int64_t index = 0; index < count; index++) {
        const double value = tensor->dtype.bits == 32 ? values.f32[index] : (double)values.i64[index];
        if (!(fabs(value - expected[index]) < 1e-5)) return 0;
    }
    return 1;
}

static opdock_status call(const char *name, const void *args) {
    const opdock_op *op;
    OK(opdock_op_find(name, &op));
    return opdock_dispatch(op, &context, args);
}

static int never_fell_back(const char *name) {
    const opdock_op *op;
    opdock_route_info info = {.struct_size = sizeof info};
    OK(opdock_op_find(name, &op));
    OK(opdock_op_route_describe(op, context.device, &info));
    return info.route == OPDOCK_ROUTE_NATIVE && info.fallback_calls == 0;
}

static void runs_programs(void) {
    const opdock_instruction scaled_tanh[] = {
        {.opcode = OPDOCK_OPCODE_LOAD, .dtype = OPDOCK_F32},
        {.opcode = OPDOCK_OPCODE_SCALAR, .dtype = OPDOCK_F32},
        {.opcode = OPDOCK_OPCODE_TANH, .dtype = OPDOCK_F32, .operands = {0}},
        {.opcode = OPDOCK_OPCODE_MULTIPLY, .dtype = OPDOCK_F32, .operands = {2, 1}},
        {.opcode = OPDOCK_OPCODE_STORE, .dtype = OPDOCK_F32, .operands = {3}},
    };
    const opdock_program *program;
    OK(opdock_program_create(scaled_tanh, 5, &program));
    CHECK(program->inputs == 1 && program->reals == 1 && program->flags == 0);
    const opdock_tensor *x = FLOATS(SHAPE(2), 1, 2), *y = FLOATS(SHAPE(2), 0);
    const opdock_tensor *largest = FLOATS(SHAPE(1), 0), *position = INDICES(SHAPE(1), 0);
    CALL(map, .program = program, .inputs = TENSORS(x), .reals = LIST(double, 3), .outputs = TENSORS(y));
    HOLDS(y, 3 * tanh(1), 3 * tanh(2));
    OK(call("frozen::fourth_power", (uint64_t[]){24, (uintptr_t)x, (uintptr_t)y}));
    HOLDS(y, 1, 16);
    CHECK(never_fell_back("map"));
    CALL(map_reduce, .program = program, .inputs = TENSORS(x), .reals = LIST(double, 3), .reduction = OPDOCK_REDUCE_MAX,
         .dimensions = 1, .outputs = TENSORS(largest), .positions = position);
    HOLDS(largest, 3 * tanh(2));
    HOLDS(position, 1);
}

static void multiplies_and_indexes(void) {
    const opdock_tensor *matrix = FLOATS(SHAPE(2, 2), 1, 2, 3, 4), *product = FLOATS(SHAPE(2, 2), 0);
    CALL(matmul, .a = matrix, .b = matrix, .c = FLOATS(SHAPE(2), 1, 2), .alpha = 2, .beta = 10, .output = product);
    HOLDS(product, 24, 40, 40, 64);

    const opdock_tensor *table = FLOATS(SHAPE(3, 1), 10, 20, 30), *rows = INDICES(SHAPE(3), -1, 0, 7);
    const opdock_tensor *found = FLOATS(SHAPE(3), 0);
    const int64_t flags = OPDOCK_INDEX_FROM_END | OPDOCK_INDEX_SKIP;
    CALL(gather, .input = table, .indices = TENSORS(rows), .flags = flags, .output = found);
    HOLDS(found, 30, 10, 0);
    CALL(scatter, .input = found, .indices = TENSORS(rows), .reduction = OPDOCK_REDUCE_SUM, .flags = flags,
         .output = table);
    HOLDS(table, 20, 20, 60);
}

static void scans_and_sorts(void) {
    const opdock_tensor *line = FLOATS(SHAPE(3), 2, 5, 3), *sums = FLOATS(SHAPE(3), 0), *best = INDICES(SHAPE(2), 0);
    CALL(scan, .input = line, .reduction = OPDOCK_REDUCE_SUM, .output = sums);
    HOLDS(sums, 2, 7, 10);
    CALL(sort, .input = line, .flags = OPDOCK_SORT_DESCENDING, .positions = best);
    HOLDS(best, 1, 2);
}

static void runs_layers(void) {
    const opdock_tensor *row = FLOATS(SHAPE(1, 2), 0, logf(3));
    CALL(softmax, .input = row, .dimension = 1, .output = row);
    HOLDS(row, 0.25, 0.75);
    CHECK(never_fell_back("softmax"));
    CALL(layer_norm, .input = row, .output = row, .mean = FLOATS(SHAPE(1), 0), .invstd = FLOATS(SHAPE(1), 0));
    HOLDS(row, -1, 1);

    const opdock_tensor *signal = FLOATS(SHAPE(1, 1, 3), 1, 2, 4), *pair = FLOATS(SHAPE(1, 1, 2), 0);
    const opdock_list *zero = LIST(int64_t, 0), *one = LIST(int64_t, 1), *two = LIST(int64_t, 2);
    CALL(convolution, .input = signal, .weight = FLOATS(SHAPE(1, 1, 2), 1, 10), .stride = one, .padding = zero,
         .dilation = one, .groups = 1, .output = pair);
    HOLDS(pair, 21, 42);
    CALL(max_pool, .input = signal, .window = two, .stride = two, .padding = zero, .dilation = one,
         .flags = OPDOCK_POOL_CEIL, .output = pair);
    HOLDS(pair, 2, 4);

    const opdock_tensor *zeros = FLOATS(SHAPE(1, 1, 2, 1), 0, 0), *attended = FLOATS(SHAPE(1, 1, 2, 1), 0);
    CALL(attention, .query = zeros, .key = zeros, .value = FLOATS(SHAPE(1, 1, 2, 1), 2, 6), .scale = 1,
         .flags = OPDOCK_ATTENTION_CAUSAL, .output = attended);
    HOLDS(attended, 2, 4);
}

static void normalises_adds_and_rectifies(opdock_group *group) {
    const opdock_tensor *input = FLOATS(SHAPE(2, 1), 1, 5), *output = FLOATS(SHAPE(2, 1), 0);
    const opdock_tensor *mask = make(OPDOCK_U8, SHAPE(2, 1, 1), 0, memory), *count = INDICES(SHAPE(1), 0);
    const opdock_tensor *mean = FLOATS(SHAPE(1), 0), *invstd = FLOATS(SHAPE(1), 0);
    CALL(fused_batch_norm_forward, .group = group, .input = input, .residual = FLOATS(SHAPE(2, 1), 0.5, 2),
         .output = output, .mask = mask, .mean = mean, .invstd = invstd, .count = count);
    HOLDS(output, 0, 3);
    CALL(fused_batch_norm_backward, .group = group, .grad_output = FLOATS(SHAPE(2, 1), 7, 9), .input = input,
         .mask = mask, .mean = mean, .invstd = invstd, .count = count, .grad_residual = output);
    HOLDS(output, 0, 9);
}

static void copies_between_devices(void) {
    const opdock_tensor *source = FLOATS(SHAPE(1), 6), *target = FLOATS(SHAPE(1), 0);
    opdock_context other = {.struct_size = sizeof other};
    void *there;
    OK(opdock_device_find("frozen:1", &other.device));
    OK(opdock_memory_allocate(&other, 4, 0, OPDOCK_MEMORY_DEVICE, &there));
    OK(opdock_memory_copy_from_peer(&other, there, 0, context.device, memory, source->byte_offset, 4));
    OK(opdock_memory_copy_from_peer(&context, memory, target->byte_offset, other.device, there, 0, 4));
    HOLDS(target, 6);
    OK(opdock_memory_free(&other, there, OPDOCK_MEMORY_DEVICE));
}

int main(int count, char **arguments) {
    CHECK(count == 2 && opdock_abi_major() == OPDOCK_ABI_MAJOR && opdock_abi_minor() >= OPDOCK_ABI_MINOR);
    OK(opdock_adapter_load(arguments[1], NULL));
    OK(opdock_device_find("frozen", &context.device));
    OK(opdock_device_describe(context.device, &device));
    OK(opdock_memory_allocate(&context, MOST_TENSORS * TENSOR_BYTES, 0, OPDOCK_MEMORY_DEVICE, &memory));
    opdock_group *group;
    OK(opdock_group_create(NULL, &group));
    OK(opdock_group_set_timeout(group, 300));
    runs_programs();
    multiplies_and_indexes();
    scans_and_sorts();
    runs_layers();
    normalises_adds_and_rectifies(group);
    copies_between_devices();
    OK(opdock_group_destroy(group));
    OK(opdock_memory_free(&context, memory, OPDOCK_MEMORY_DEVICE));
    return 0;
}
