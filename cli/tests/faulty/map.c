// Faults in how `map` and `map_reduce` run a program.

#include "primitives.h"

// As a chip does that builds the scalars into the code, and caches that by the program's id.
static const opdock_list *first_reals(const opdock_map_args *args) {
    enum { PROGRAMS = 64 };
    static double reals[PROGRAMS][OPDOCK_MAX_SCALARS];
    static opdock_list lists[PROGRAMS];
    const uint64_t id = args->program->id % PROGRAMS;
    if (lists[id].count == 0 && args->reals->count > 0) {
        lists[id] = *args->reals;
        lists[id].items = memcpy(reals[id], args->reals->items, args->reals->count * sizeof(double));
    }
    return &lists[id];
}

static opdock_status launch_for_each_output(void *kernel, const opdock_call *call, const opdock_map_args *args) {
    opdock_status status = OPDOCK_OK;
    for (int32_t slot = 0; slot < args->outputs->count && status == OPDOCK_OK; slot++) {
        const opdock_list output = {sizeof output, 1, (const opdock_tensor *const *)args->outputs->items + slot};
        opdock_map_args single = *args;
        single.program = miscompiled(args->program, slot);
        single.outputs = &output;
        status = run_sound(kernel, call, &single);
    }
    return status;
}

opdock_status faulty_map(void *kernel, const opdock_call *call, const void *slots) {
    opdock_map_args args = *(const opdock_map_args *)slots;
    if (has("has_no_f64") && args.program->flags & OPDOCK_PROGRAM_USES_F64) {
        return sim_host->fail(OPDOCK_UNSUPPORTED, "the chip has no f64");
    }
    if (has("launches_once_for_each_output")) return launch_for_each_output(kernel, call, &args);
    // As a chip does that saves registers by loading a value only when it is needed.
    const int only_moves = args.program->count == args.program->inputs + args.program->outputs;
    if (has("loads_just_before_a_store") && only_moves) return launch_for_each_output(kernel, call, &args);
    if (has("builds_scalars_into_its_code")) args.reals = first_reals(&args);
    views inputs;
    args.inputs = copy_views(&inputs, args.inputs);
    for (int64_t at = 0; at < args.inputs->count && has("takes_a_stride_of_0_for_1"); at++) {
        int64_t *last = &inputs.views[at].strides[inputs.items[at]->ndim - 1];
        if (*last == 0) *last = 1;
    }
    args.program = miscompiled(args.program, -1);
    return run_sound(kernel, call, &args);
}

typedef struct row_sums {
    sim_tensor input, output;
    int64_t first;
} row_sums;

// One running sum for each row of f32, which starts at the element `first` and goes round.
static void run_row_sums(void *payload) {
    const row_sums *job = payload;
    const int64_t rows = sim_tensor_count(&job->output), length = sim_tensor_count(&job->input) / rows;
    for (int64_t row = 0; row < rows; row++) {
        float sum = 0;
        for (int64_t at = job->first; at < job->first + length; at++) {
            sum += *sim_f32_at(&job->input, row * length + at % length);
        }
        *sim_f32_at(&job->output, row) = sum;
    }
}

typedef struct mirroring {
    sim_tensor positions;
    int64_t length;
} mirroring;

// After a search from the far end, it counts each position from the near one again.
static void run_mirroring(void *payload) {
    const mirroring *job = payload;
    // The positions of the cases that find this fault are dense.
    int64_t *positions = job->positions.data;
    for (int64_t at = 0; at < sim_tensor_count(&job->positions); at++) positions[at] = job->length - 1 - positions[at];
}

opdock_status faulty_map_reduce(void *kernel, const opdock_call *call, const void *slots) {
    opdock_map_reduce_args args = *(const opdock_map_reduce_args *)slots;
    views inputs, outputs;
    args.inputs = copy_views(&inputs, args.inputs);
    args.outputs = copy_views(&outputs, args.outputs);
    const int last = inputs.items[0]->ndim - 1;
    const int is_plain_sum =
        args.program->count == 2 && args.reduction == OPDOCK_REDUCE_SUM && sim_is_f32(inputs.items[0]);
    if (is_plain_sum && (has("keeps_one_running_sum") || has("sums_in_order_of_arrival"))) {
        static int64_t calls;
        const int64_t first = has("sums_in_order_of_arrival") ? 1009 * calls++ : 0;
        row_sums job = {sim_tensor_from(inputs.items[0]), sim_tensor_from(outputs.items[0]), first};
        return launch(call, run_row_sums, &job, sizeof job);
    }
    if (has("finds_the_last_of_equals") && args.positions) {
        flip(&inputs.views[0], last);
        mirroring job = {sim_tensor_from(args.positions), inputs.views[0].shape[last]};
        const opdock_status status = run_sound(kernel, call, &args);
        return status == OPDOCK_OK ? launch(call, run_mirroring, &job, sizeof job) : status;
    }
    if (has("reduces_whole_blocks_only") && inputs.views[0].shape[last] > 256) {
        inputs.views[0].shape[last] -= inputs.views[0].shape[last] % 256;
    }
    if (has("adds_bools_as_bytes")) outputs.views[0].tensor.dtype = OPDOCK_U8;
    args.program = miscompiled(args.program, -1);
    return run_sound(kernel, call, &args);
}
