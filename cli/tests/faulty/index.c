// Faults in `gather` and `scatter`.

#include "primitives.h"

static int64_t spoiled_flags(int64_t flags) {
    if (has("keeps_quiet_about_a_bad_index")) return flags | OPDOCK_INDEX_SKIP;
    if (has("reports_an_index_that_it_should_skip")) return flags & ~OPDOCK_INDEX_SKIP;
    if (has("always_counts_from_the_end")) return flags | OPDOCK_INDEX_FROM_END;
    return flags;
}

// Gives the copy of the indices. `table` is a copy of the tensor that they index.
static const opdock_list *spoil_indexing(views *indices, const opdock_list *original, view *table) {
    copy_views(indices, original);
    if (has("admits_an_index_equal_to_the_size")) table->shape[0]++;
    if (has("takes_rows_for_dense")) table->strides[0] = table->shape[table->tensor.ndim - 1];
    for (int64_t at = 0; at < original->count && has("reads_the_low_half_of_an_index"); at++) {
        view *index = &indices->views[at];
        for (int dim = 0; dim < index->tensor.ndim; dim++) index->strides[dim] *= index->tensor.dtype.bits / 32;
        index->tensor.dtype = OPDOCK_I32;
    }
    return &indices->list;
}

opdock_status faulty_gather(void *kernel, const opdock_call *call, const void *slots) {
    opdock_gather_args args = *(const opdock_gather_args *)slots;
    view table;
    views indices;
    args.input = copy_view(&table, args.input);
    args.indices = spoil_indexing(&indices, args.indices, &table);
    args.flags = spoiled_flags(args.flags);
    return run_sound(kernel, call, &args);
}

opdock_status faulty_scatter(void *kernel, const opdock_call *call, const void *slots) {
    opdock_scatter_args args = *(const opdock_scatter_args *)slots;
    view table, values;
    views indices;
    args.output = copy_view(&table, args.output);
    args.input = copy_view(&values, args.input);
    args.indices = spoil_indexing(&indices, args.indices, &table);
    args.flags = spoiled_flags(args.flags);
    const int is_backwards = args.reduction ? has("adds_with_atomics") : has("lets_the_first_write_win");
    if (is_backwards && !(args.flags & OPDOCK_INDEX_ANY_ORDER)) {
        flip(&values, 0);
        for (int64_t at = 0; at < args.indices->count; at++) flip(&indices.views[at], 0);
    }
    // As threads do that each read, add and write without a lock.
    if (has("takes_any_order_for_distinct_places") && args.flags & OPDOCK_INDEX_ANY_ORDER) args.reduction = 0;
    return run_sound(kernel, call, &args);
}
