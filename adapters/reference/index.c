// `gather` and `scatter`. The table is the tensor that is indexed: a gather's input, or a scatter's output.

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "reference.h"

#define FAULT "argument 'indices': item %d holds %" PRId64 ", which is out of range for the size %" PRId64
enum { FAULT_SIZE = 128 };

// Finds each element of a block in the table. One whose index is out of range gets NULL, and is described in `fault`.
static void locate(const opdock_tensor *table, const opdock_list *indices, int64_t flags, const block *at,
                   char **places, char *fault) {
    int64_t bytes = table->dtype.bits / 8;
    char *first = address_of(table, at);
    for (int64_t i = 0; i < at->count; i++) places[i] = first + i * table->strides[table->ndim - 1] * bytes;
    for (int dim = 0; dim < indices->count; dim++) {
        int64_t size = table->shape[dim];
        value given[BLOCK_SIZE];
        load_block(tensor_at(indices, dim), at, given);
        for (int64_t i = 0; i < at->count; i++) {
            int64_t index = given[i].integer;
            if (index < 0 && index >= -size && flags & OPDOCK_INDEX_FROM_END) index += size;
            int is_in_range = index >= 0 && index < size;
            places[i] = is_in_range && places[i] ? places[i] + index * table->strides[dim] * bytes : NULL;
            if (is_in_range || flags & OPDOCK_INDEX_SKIP || fault[0]) continue;
            snprintf(fault, FAULT_SIZE, FAULT, dim, index, size);
        }
    }
}

opdock_status reference_gather(void *user, const opdock_call *call, const void *slots) {
    (void)user;
    const opdock_gather_args *args = slots;
    const char zero[8] = {0};
    char *places[BLOCK_SIZE];
    char fault[FAULT_SIZE] = "";
    int64_t bytes = args->output->dtype.bits / 8;
    int64_t step = args->output->strides[args->output->ndim - 1] * bytes;
    for (int64_t number = 0, count = block_count(args->output); number < count; number++) {
        block at = block_at(args->output, number);
        locate(args->input, args->indices, args->flags, &at, places, fault);
        char *to = address_of(args->output, &at);
        for (int64_t i = 0; i < at.count; i++) memcpy(to + i * step, places[i] ? places[i] : zero, bytes);
    }
    return fault[0] ? call->host->fail(OPDOCK_OUT_OF_RANGE, fault) : OPDOCK_OK;
}

opdock_status reference_scatter(void *user, const opdock_call *call, const void *slots) {
    (void)user;
    const opdock_scatter_args *args = slots;
    char *places[BLOCK_SIZE];
    char fault[FAULT_SIZE] = "";
    element_type type = type_of(args->output->dtype);
    for (int64_t number = 0, count = block_count(args->input); number < count; number++) {
        block at = block_at(args->input, number);
        locate(args->output, args->indices, args->flags, &at, places, fault);
        value values[BLOCK_SIZE];
        load_block(args->input, &at, values);
        for (int64_t i = 0; i < at.count; i++) {
            if (!places[i]) continue;
            if (args->reduction) {
                value old;
                load(type, places[i], 0, 1, &old);
                values[i] = combine(args->reduction, type, old, values[i]);
            }
            store(type, places[i], 0, 1, &values[i]);
        }
    }
    return fault[0] ? call->host->fail(OPDOCK_OUT_OF_RANGE, fault) : OPDOCK_OK;
}
