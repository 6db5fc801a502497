// Spies in the place of the five primitives' kernels, on a `sim` without its own. For seeded random calls, each sees
// the simple form that the header promises, over the caller's own elements. A malformed call never reaches one.

#include "views.h"

#define TENSOR(list, at) ((const opdock_tensor *const *)(list)->items)[at]
#define LIST(count, items) (&(opdock_list){sizeof(opdock_list), count, items})

static opdock_context sim;
static uint64_t spied_calls, spied_fingerprint;

// What the caller and the kernel are given, as loops.

static loops map_loops(const opdock_map_args *args, shape sizes) {
    loops nest = {.sizes = sizes};
    add_tensors(&nest, args->outputs);
    add_tensors(&nest, args->inputs);
    add_counters(&nest, args->counters);
    return nest;
}

static loops reduce_loops(const opdock_map_reduce_args *args, shape sizes) {
    const opdock_map_args map = {0, args->program, args->inputs, NULL, NULL, args->counters, args->outputs};
    loops nest = map_loops(&map, sizes);
    add_tensor(&nest, args->positions);
    if (args->positions) add_order(&nest, args->dimensions);
    return nest;
}

// Over the batch, the rows, the columns and the depth.
static loops matmul_loops(const opdock_matmul_args *args) {
    loops nest = {.sizes = shape_of(args->output)};
    const opdock_tensor *tensors[] = {args->a, args->b, args->output, args->beta ? args->c : NULL};
    for (size_t at = 0; at < COUNT(tensors); at++) add_tensor(&nest, tensors[at]);
    const int depth = nest.sizes.ndim++, columns = depth - 1, rows = depth - 2;
    nest.sizes.sizes[depth] = args->a->shape[args->a->ndim - 1];
    nest.steps[0][depth] = nest.steps[0][columns];
    nest.steps[1][depth] = nest.steps[1][rows];
    nest.steps[0][columns] = nest.steps[1][rows] = 0;
    return nest;
}

// The dimensions of the values in which the table has a size of 1.
static int64_t meeting_dims(const opdock_tensor *table, const opdock_list *indices) {
    int64_t dims = 0;
    const int64_t *sizes = table->shape + indices->count;
    for (int dim = 0; dim < table->ndim - indices->count; dim++) dims |= (sizes[dim] == 1) << dim;
    return dims;
}

static loops index_loops(const opdock_tensor *table, const opdock_tensor *values, const opdock_list *indices) {
    loops nest = {.sizes = shape_of(values)};
    add_tensor(&nest, values);
    add_tensor(&nest, table);
    add_tensors(&nest, indices);
    for (int64_t dim = 0; dim < indices->count; dim++) {
        nest.starts[nest.count++] = (uint64_t)table->shape[dim];
        nest.starts[nest.count++] = table->shape[dim] > 1 ? (uint64_t)table->strides[dim] : 0;
    }
    return nest;
}

static loops scatter_loops(const opdock_scatter_args *args) {
    loops nest = index_loops(args->output, args->input, args->indices);
    add_order(&nest, meeting_dims(args->output, args->indices));
    return nest;
}

// The promises.

// The last dimensions of `tensor` are `sizes`, with 1 in the set `ones`.
static void check_shape(const opdock_tensor *tensor, int64_t leading, shape sizes, int64_t ones) {
    CHECK(tensor->strides && tensor->ndim == leading + sizes.ndim && sizes.ndim >= 1);
    for (int dim = 0; dim < tensor->ndim; dim++) CHECK(tensor->shape[dim] > 0);
    for (int dim = 0; dim < sizes.ndim; dim++) {
        CHECK(tensor->shape[leading + dim] == (ones >> dim & 1 ? 1 : sizes.sizes[dim]));
    }
}

static void check_shapes(const opdock_list *tensors, shape sizes, int64_t ones) {
    for (int64_t at = 0; at < tensors->count; at++) check_shape(TENSOR(tensors, at), 0, sizes, ones);
}

// From `first` up to `end`, a size is 1 only if it is alone, and no two neighbours could be one.
static void check_merged(const loops *nest, int first, int end) {
    CHECK(first < end);
    for (int dim = first + 1; dim < end; dim++) {
        CHECK(nest->sizes.sizes[dim - 1] > 1 && nest->sizes.sizes[dim] > 1);
        int could_merge = 1;
        for (int at = 0; at < nest->count; at++) {
            could_merge &= nest->steps[at][dim - 1] == nest->steps[at][dim] * (uint64_t)nest->sizes.sizes[dim];
        }
        CHECK(!could_merge);
    }
}

static void check_as_for_map(const loops *nest, const opdock_tensor *output) {
    check_merged(nest, 0, output->ndim);
    for (int dim = 1; dim < output->ndim; dim++) CHECK(llabs(output->strides[dim - 1]) >= llabs(output->strides[dim]));
}

static opdock_status record(loops nest) {
    spied_calls++;
    spied_fingerprint += fingerprint(&nest);
    return OPDOCK_OK;
}

#define SPY(op)                                                                              \
    static loops check_##op(const opdock_##op##_args *args);                                 \
    static opdock_status spy_##op(void *user, const opdock_call *call, const void *slots) {  \
        (void)user, (void)call;                                                              \
        return record(check_##op(slots));                                                    \
    }                                                                                        \
    static loops check_##op(const opdock_##op##_args *args)

SPY(map) {
    const shape sizes = shape_of(TENSOR(args->outputs, 0));
    CHECK(args->integers && args->reals && args->counters);
    CHECK(args->counters->count == args->program->counters * (1 + sizes.ndim));
    check_shapes(args->inputs, sizes, 0);
    check_shapes(args->outputs, sizes, 0);
    const loops nest = map_loops(args, sizes);
    check_as_for_map(&nest, TENSOR(args->outputs, 0));
    return nest;
}

SPY(map_reduce) {
    const shape sizes = shape_of(TENSOR(args->inputs, 0));
    const int kept = __builtin_ctzll((uint64_t)args->dimensions);
    CHECK(args->integers && args->reals && args->counters && args->dimensions == (1 << sizes.ndim) - (1 << kept));
    check_shapes(args->inputs, sizes, 0);
    check_shapes(args->outputs, sizes, args->dimensions);
    if (args->positions) check_shape(args->positions, 0, sizes, args->dimensions);
    const loops nest = reduce_loops(args, sizes);
    check_merged(&nest, 0, kept);
    check_merged(&nest, kept, sizes.ndim);
    return nest;
}

SPY(matmul) {
    const int64_t *sizes = args->output->shape, depth = args->a->shape[3];
    CHECK(opdock_dtype_equal(args->a->dtype, OPDOCK_F32) && args->output->ndim == 4 && !args->c == (args->beta == 0));
    check_shape(args->a, 0, (shape){4, {sizes[0], sizes[1], sizes[2], depth}}, 0);
    check_shape(args->b, 0, (shape){4, {sizes[0], sizes[1], depth, sizes[3]}}, 0);
    if (args->c) check_shape(args->c, 0, shape_of(args->output), 0);
    return matmul_loops(args);
}

SPY(gather) {
    check_shapes(args->indices, shape_of(args->output), 0);
    check_shape(args->input, args->indices->count, shape_of(args->output), 0);
    const loops nest = index_loops(args->input, args->output, args->indices);
    check_as_for_map(&nest, args->output);
    return nest;
}

SPY(scatter) {
    const int64_t meeting = meeting_dims(args->output, args->indices);
    CHECK((meeting & (meeting + 1)) == 0);
    check_shapes(args->indices, shape_of(args->input), 0);
    check_shape(args->output, args->indices->count, shape_of(args->input), meeting);
    return scatter_loops(args);
}

// The calls.

static opdock_status dispatch(const char *name, const void *args) {
    const opdock_op *op = NULL;
    OK(opdock_op_find(name, &op));
    spied_calls = spied_fingerprint = 0;
    return opdock_dispatch(op, &sim, args);
}

// An empty call, and a product of integers, may reach the spies of other primitives, and those make their own checks.
static void expect_same_visits(const char *name, const void *args, loops nest) {
    OK(dispatch(name, args));
    CHECK(fingerprint(&nest) == 0 || spied_fingerprint == fingerprint(&nest), "%s", name);
}

// Dispatches a copy of `args` in which one field has a bad value.
#define EXPECT_REFUSAL(op, field, value)                                                        \
    do {                                                                                        \
        opdock_##op##_args spoiled = args;                                                      \
        spoiled.field = value;                                                                  \
        CHECK(dispatch(#op, &spoiled) == OPDOCK_INVALID_ARGUMENT && spied_calls == 0, #field);  \
    } while (0)

// A tensor that fits nowhere: it has another dtype, or a size that no other has.
static const opdock_tensor *misfit(const opdock_tensor *tensor) {
    shape sizes = shape_of(tensor);
    if (sizes.ndim == 0 || below(2)) return any_view(&sim, opdock_dtype_make(OPDOCK_DTYPE_COMPLEX, 64), sizes);
    sizes.sizes[sizes.ndim - 1] = 7;
    return any_view(&sim, tensor->dtype, sizes);
}

static void call_programs(void) {
    const shape sizes = any_shape();
    draft steps = {.count = 0};
    for (int32_t slot = 0; slot < 2; slot++) append(&steps, OPDOCK_OPCODE_LOAD, OPDOCK_F32, 0, slot);
    if (below(2)) append(&steps, OPDOCK_OPCODE_COUNTER, OPDOCK_I64, 0, 0);
    append_store(&steps, steps.count - 1, OPDOCK_F16, 0);
    const opdock_program *program = NULL;
    OK(opdock_program_create(steps.steps, steps.count, &program));
    const opdock_program forged = *program;
    const opdock_tensor *inputs[] = {any_view(&sim, OPDOCK_F32, sizes), any_view(&sim, OPDOCK_F32, part_of(sizes))};
    const opdock_tensor *bad_inputs[] = {inputs[0], misfit(inputs[1])}, *output = any_view(&sim, OPDOCK_F16, sizes);
    int64_t counter[1 + OPDOCK_MAX_DIMS] = {extreme()};
    memcpy(counter + 1, (below(2) ? output : inputs[0])->strides, (size_t)sizes.ndim * sizeof *counter);
    const opdock_list *counters = LIST(program->counters * (1 + sizes.ndim), counter);
    {
        const opdock_map_args args = {sizeof args, program, LIST(2, inputs), NULL, NULL, counters, LIST(1, &output)};
        expect_same_visits("map", &args, map_loops(&args, sizes));
        EXPECT_REFUSAL(map, program, below(2) ? &forged : NULL);
        EXPECT_REFUSAL(map, inputs, below(2) ? LIST(2, bad_inputs) : LIST(1, inputs));
        EXPECT_REFUSAL(map, reals, LIST(1, counter));
        EXPECT_REFUSAL(map, counters, LIST(counters->count + 1, counter));
        EXPECT_REFUSAL(map, outputs, LIST((int64_t)below(2), inputs));
    }
    shape kept = sizes;
    int64_t dims = (int64_t)below(1u << sizes.ndim), has_positions = (int64_t)below(2);
    for (int dim = 0; dim < sizes.ndim; dim++) {
        if (dims >> dim & 1) kept.sizes[dim] = 1;
        if (sizes.sizes[dim] == 0) has_positions = 0;
    }
    output = any_view(&sim, OPDOCK_F16, kept);
    const int64_t reduction = has_positions ? OPDOCK_REDUCE_MAX : OPDOCK_REDUCE_SUM;
    const opdock_tensor *positions = has_positions ? any_view(&sim, OPDOCK_I64, kept) : NULL;
    const opdock_map_reduce_args args = {sizeof args, program,   LIST(2, inputs), NULL,             NULL,
                                         counters,    reduction, dims,            LIST(1, &output), positions};
    expect_same_visits("map_reduce", &args, reduce_loops(&args, sizes));
    EXPECT_REFUSAL(map_reduce, program, &forged);
    EXPECT_REFUSAL(map_reduce, reduction, below(2) ? OPDOCK_REDUCE_AND : extreme());
    EXPECT_REFUSAL(map_reduce, dimensions, dims | (below(2) ? 1 << sizes.ndim : INT64_MIN));
    EXPECT_REFUSAL(map_reduce, positions, any_view(&sim, OPDOCK_I32, kept));
}

static void call_matmul(void) {
    const shape batch = any_shape();
    const int64_t rows = 1 + (int64_t)below(3), depth = (int64_t)below(4), columns = 1 + (int64_t)below(3);
    const shape sizes = joined(batch, (shape){2, {rows, columns}});
    const int is_float = below(8) != 0;
    const opdock_dtype dtype = is_float ? OPDOCK_F32 : OPDOCK_I32;
    opdock_matmul_args args = {.struct_size = sizeof args, .alpha = 1, .beta = (double)below(2)};
    args.a = any_view(&sim, dtype, joined(part_of(batch), (shape){2, {rows, depth}}));
    args.b = any_view(&sim, dtype, joined(part_of(batch), (shape){2, {depth, columns}}));
    args.c = any_view(&sim, dtype, part_of(sizes));
    args.output = any_view(&sim, dtype, sizes);
    expect_same_visits("matmul", &args, is_float ? matmul_loops(&args) : (loops){.sizes = {1, {0}}});
    EXPECT_REFUSAL(matmul, a, misfit(args.a));
    EXPECT_REFUSAL(matmul, b, misfit(args.b));
    EXPECT_REFUSAL(matmul, c, args.beta && below(2) ? NULL : misfit(args.c));
    EXPECT_REFUSAL(matmul, output, misfit(args.output));
    if (!is_float) EXPECT_REFUSAL(matmul, alpha, below(2) ? 0.5 : 1e30);
}

static void call_with_indices(void) {
    const shape sizes = any_shape(), indexed = {1 + (int32_t)below(2), {1 + (int64_t)below(3), 4}};
    const opdock_tensor *table = any_view(&sim, OPDOCK_BF16, joined(indexed, shrunk(sizes)));
    const opdock_tensor *values = any_view(&sim, OPDOCK_BF16, sizes);
    const opdock_tensor *items[] = {any_view(&sim, OPDOCK_I64, part_of(sizes)), any_view(&sim, OPDOCK_I32, sizes)};
    const opdock_tensor *bad_items[] = {misfit(items[0]), items[1]};
    const opdock_list *indices = LIST(indexed.ndim, items);
    {
        const opdock_gather_args args = {sizeof args, table, indices, (int64_t)below(4), values};
        expect_same_visits("gather", &args, index_loops(table, values, indices));
        EXPECT_REFUSAL(gather, indices, below(2) ? LIST(indexed.ndim, bad_items) : LIST(indexed.ndim - 1, items));
        EXPECT_REFUSAL(gather, flags, OPDOCK_INDEX_ANY_ORDER << below(20));
        EXPECT_REFUSAL(gather, output, any_view(&sim, OPDOCK_F16, sizes));
    }
    const opdock_scatter_args args = {sizeof args, values, indices, below(2) ? OPDOCK_REDUCE_SUM : 0, 0, table};
    expect_same_visits("scatter", &args, scatter_loops(&args));
    EXPECT_REFUSAL(scatter, indices, LIST(indexed.ndim, bad_items));
    EXPECT_REFUSAL(scatter, reduction, OPDOCK_REDUCE_AND);
    EXPECT_REFUSAL(scatter, output, any_view(&sim, OPDOCK_BF16, sizes));
}

#define REGISTER(op, set)                                                                       \
    do {                                                                                        \
        opdock_kernel_desc desc = kernel(#op, "sim", spy_##op, sizeof(opdock_##op##_args) / 8 - 1); \
        desc.opcodes = set;                                                                     \
        OK(opdock_kernel_register(&desc));                                                      \
    } while (0)

int main(void) {
    sim = context_on("sim");
    REGISTER(map, OPDOCK_OPCODES_1_1);
    REGISTER(map_reduce, OPDOCK_OPCODES_1_1);
    REGISTER(matmul, 0);
    REGISTER(gather, 0);
    REGISTER(scatter, 0);
    for (int round = 0; round < 1500; round++) {
        call_programs();
        call_matmul();
        call_with_indices();
    }
    return 0;
}
