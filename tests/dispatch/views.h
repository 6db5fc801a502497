// Random views of memory that is never touched, and a way to tell whether two calls visit the same elements.

#ifndef VIEWS_H
#define VIEWS_H

#include "random.h"

typedef struct shape {
    int32_t ndim;
    int64_t sizes[OPDOCK_MAX_DIMS];
} shape;

static inline shape shape_of(const opdock_tensor *tensor) {
    shape copy = {tensor->ndim, {0}};
    for (int dim = 0; dim < tensor->ndim; dim++) copy.sizes[dim] = tensor->shape[dim];
    return copy;
}

static inline shape any_shape(void) {
    const int64_t sizes[] = {1, 1, 2, 2, 3, 3};
    shape drawn = {(int32_t)below(6), {0}};
    for (int dim = 0; dim < drawn.ndim; dim++) drawn.sizes[dim] = below(60) ? PICK(sizes) : 0;
    return drawn;
}

static inline shape joined(shape first, shape second) {
    for (int dim = 0; dim < second.ndim; dim++) first.sizes[first.ndim++] = second.sizes[dim];
    return first;
}

// With some sizes of 1.
static inline shape shrunk(shape whole) {
    for (int dim = 0; dim < whole.ndim; dim++) whole.sizes[dim] = below(4) ? whole.sizes[dim] : 1;
    return whole;
}

// A shape that can be broadcast to `whole`.
static inline shape part_of(shape whole) {
    if (below(2)) return whole;
    const int32_t dropped = (int32_t)below((uint64_t)whole.ndim + 1);
    memmove(whole.sizes, whole.sizes + dropped, (size_t)(whole.ndim -= dropped) * sizeof *whole.sizes);
    return shrunk(whole);
}

// Dense, or else with dimensions that change places, have gaps or run backwards. It lasts for 63 more of these calls.
static inline opdock_tensor *any_view(const opdock_context *context, opdock_dtype dtype, shape sizes) {
    static struct {
        opdock_tensor tensor;
        shape sizes, strides;
    } views[64];
    static uintptr_t made;
    const uintptr_t at = made++ % COUNT(views);
    const int is_dense = (int)below(2), turned = is_dense || sizes.ndim == 0 ? 0 : (int)below((uint64_t)sizes.ndim);
    int64_t step = 1;
    for (int place = sizes.ndim - 1; place >= 0; place--) {
        const int dim = (place + turned) % sizes.ndim;
        step *= is_dense || below(4) ? 1 : 2;
        views[at].strides.sizes[dim] = is_dense || below(4) ? step : -step;
        step *= sizes.sizes[dim] ? sizes.sizes[dim] : 1;
    }
    views[at].sizes = sizes;
    views[at].tensor = f32_on(context, (void *)((at + 1) << 32), sizes.ndim, views[at].sizes.sizes);
    views[at].tensor.dtype = dtype;
    views[at].tensor.strides = views[at].strides.sizes;
    return &views[at].tensor;
}

// Loops over a shape, and where each operand is in them: at an address, or for a counter at a value.
typedef struct loops {
    shape sizes;
    int count;
    uint64_t starts[16], steps[16][OPDOCK_MAX_DIMS];
} loops;

// Its last dimensions are broadcast to the loops. `tensor` may be NULL.
static inline void add_tensor(loops *nest, const opdock_tensor *tensor) {
    if (!tensor) return;
    for (int dim = 0; dim < nest->sizes.ndim; dim++) {
        const int own = dim + tensor->ndim - nest->sizes.ndim;
        const int moves = own >= 0 && tensor->shape[own] != 1;
        nest->steps[nest->count][dim] = moves ? (uint64_t)tensor->strides[own] * (tensor->dtype.bits / 8) : 0;
    }
    nest->starts[nest->count++] = (uintptr_t)tensor->data + tensor->byte_offset;
}

static inline void add_tensors(loops *nest, const opdock_list *list) {
    for (int64_t at = 0; at < list->count; at++) add_tensor(nest, ((const opdock_tensor *const *)list->items)[at]);
}

static inline void add_counters(loops *nest, const opdock_list *list) {
    const uint64_t *numbers = list->items;
    for (int64_t at = 0; at < list->count; at += 1 + nest->sizes.ndim) {
        memcpy(nest->steps[nest->count], numbers + at + 1, (size_t)nest->sizes.ndim * sizeof *numbers);
        nest->starts[nest->count++] = numbers[at];
    }
}

// Adds an operand that counts in row-major order over the set `dims`, whose order thus matters.
static inline void add_order(loops *nest, int64_t dims) {
    uint64_t step = 1;
    for (int dim = nest->sizes.ndim - 1; dim >= 0; dim--) {
        nest->steps[nest->count][dim] = dims >> dim & 1 ? step : 0;
        if (dims >> dim & 1) step *= (uint64_t)nest->sizes.sizes[dim];
    }
    nest->starts[nest->count++] = 0;
}

// A sum, over all positions, of a hash of where every operand is. So the order of the visits does not change it.
static inline uint64_t fingerprint(const loops *nest) {
    uint64_t positions = 1, sum = 0;
    for (int dim = 0; dim < nest->sizes.ndim; dim++) positions *= (uint64_t)nest->sizes.sizes[dim];
    for (uint64_t position = 0; position < positions; position++) {
        uint64_t hash = 1;
        for (int operand = 0; operand < nest->count; operand++) {
            uint64_t place = nest->starts[operand], rest = position;
            for (int dim = 0; dim < nest->sizes.ndim; rest /= (uint64_t)nest->sizes.sizes[dim++]) {
                place += rest % (uint64_t)nest->sizes.sizes[dim] * nest->steps[operand][dim];
            }
            hash = (hash ^ place) * 0x9e3779b97f4a7c15u;
            hash ^= hash >> 29;
        }
        sum += hash;
    }
    return sum;
}

#endif
