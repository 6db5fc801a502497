// `map` and `map_reduce`. Both interpret the program block by block, and differ in what they do with its stores.

#include <math.h>
#include <stdlib.h>

#include "reference.h"

opdock_status reference_map(void *user, const opdock_call *call, const void *slots) {
    (void)user;
    const opdock_map_args *args = slots;
    value(*values)[BLOCK_SIZE] = calloc(args->program->count, sizeof *values);
    if (!values) return call->host->fail(OPDOCK_OUT_OF_MEMORY, "no memory for the program's values");
    // A program ends with its stores. All loads of a block come before them, so an output may be an input.
    value(*stored)[BLOCK_SIZE] = values + args->program->count - args->program->outputs;
    const opdock_tensor *first = tensor_at(args->outputs, 0);
    for (int64_t number = 0, count = block_count(first); number < count; number++) {
        block at = block_at(first, number);
        interpret(args, &at, values);
        for (int64_t slot = 0; slot < args->outputs->count; slot++) {
            const opdock_tensor *out = tensor_at(args->outputs, slot);
            store(type_of(out->dtype), address_of(out, &at), out->strides[at.ndim - 1], at.count, stored[slot]);
        }
    }
    free(values);
    return OPDOCK_OK;
}

// The result of `count` elements in a row, and where among them a minimum or maximum first occurs.
typedef struct partial { value result; int64_t count, position; } partial;

// Whether a minimum or maximum has moved. A NaN stays where it first occurred.
static int has_changed(element_type type, value before, value after) {
    if (!is_float(type)) return before.integer != after.integer;
    double old = cast(before, type, F64).f64;
    return !isnan(old) && old != cast(after, type, F64).f64;
}

// Adds to `total` the elements that follow its own.
static void append(const opdock_map_reduce_args *args, element_type type, partial *total, partial next) {
    value result = combine(args->reduction, type, total->result, next.result);
    if (args->positions && has_changed(type, total->result, result)) total->position = total->count + next.position;
    total->result = result;
    total->count += next.count;
}

// Reduces one block into `totals`, one for each output.
static void reduce_block(const opdock_map_reduce_args *args, int64_t number, value (*values)[BLOCK_SIZE],
                         partial *totals) {
    block at = block_at(tensor_at(args->inputs, 0), number);
    opdock_map_args map = {0, args->program, args->inputs, args->integers, args->reals, args->counters, NULL};
    interpret(&map, &at, values);
    for (int64_t slot = 0; slot < args->outputs->count; slot++) {
        element_type type = type_of(tensor_at(args->outputs, slot)->dtype);
        const value *stored = values[args->program->count - args->program->outputs + slot];
        totals[slot] = (partial){stored[0], 1, 0};
        for (int64_t i = 1; i < at.count; i++) append(args, type, &totals[slot], (partial){stored[i], 1, 0});
    }
}

// Reduces `count` blocks from `first` in the same way. Halving keeps a sum's error from growing with the count.
static void reduce(const opdock_map_reduce_args *args, int64_t first, int64_t count, value (*values)[BLOCK_SIZE],
                   partial *totals) {
    if (count == 1) {
        reduce_block(args, first, values, totals);
        return;
    }
    partial rest[OPDOCK_MAX_OUTPUTS];
    reduce(args, first, count / 2, values, totals);
    reduce(args, first + count / 2, count - count / 2, values, rest);
    for (int64_t slot = 0; slot < args->outputs->count; slot++) {
        append(args, type_of(tensor_at(args->outputs, slot)->dtype), &totals[slot], rest[slot]);
    }
}

opdock_status reference_map_reduce(void *user, const opdock_call *call, const void *slots) {
    (void)user;
    const opdock_map_reduce_args *args = slots;
    value(*values)[BLOCK_SIZE] = calloc(args->program->count, sizeof *values);
    if (!values) return call->host->fail(OPDOCK_OUT_OF_MEMORY, "no memory for the program's values");
    // The reduced dimensions come last, so each result is that of consecutive blocks.
    const opdock_tensor *input = tensor_at(args->inputs, 0);
    int64_t count = block_count(input);
    int64_t each = count / block_count(tensor_at(args->outputs, 0));
    for (int64_t first = 0; first < count; first += each) {
        partial totals[OPDOCK_MAX_OUTPUTS];
        reduce(args, first, each, values, totals);
        block at = block_at(input, first);
        for (int64_t slot = 0; slot < args->outputs->count; slot++) {
            const opdock_tensor *out = tensor_at(args->outputs, slot);
            store(type_of(out->dtype), address_of(out, &at), 0, 1, &totals[slot].result);
        }
        if (args->positions) *(int64_t *)address_of(args->positions, &at) = totals[0].position;
    }
    free(values);
    return OPDOCK_OK;
}
