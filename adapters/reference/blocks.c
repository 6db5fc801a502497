// Cuts a shape into blocks, and finds a block in a tensor.

#include "reference.h"

static int64_t blocks_per_row(const opdock_tensor *tensor) {
    return (tensor->shape[tensor->ndim - 1] + BLOCK_SIZE - 1) / BLOCK_SIZE;
}

int64_t block_count(const opdock_tensor *tensor) {
    int64_t count = blocks_per_row(tensor);
    for (int dim = 0; dim < tensor->ndim - 1; dim++) count *= tensor->shape[dim];
    return count;
}

block block_at(const opdock_tensor *tensor, int64_t number) {
    int last = tensor->ndim - 1;
    block at = {.ndim = tensor->ndim};
    at.position[last] = number % blocks_per_row(tensor) * BLOCK_SIZE;
    int64_t row = number / blocks_per_row(tensor);
    for (int dim = last - 1; dim >= 0; dim--) {
        at.position[dim] = row % tensor->shape[dim];
        row /= tensor->shape[dim];
    }
    int64_t left = tensor->shape[last] - at.position[last];
    at.count = left < BLOCK_SIZE ? left : BLOCK_SIZE;
    return at;
}

char *address_of(const opdock_tensor *tensor, const block *at) {
    const int64_t *strides = tensor->strides + tensor->ndim - at->ndim;
    int64_t offset = 0;
    for (int dim = 0; dim < at->ndim; dim++) offset += at->position[dim] * strides[dim];
    return (char *)tensor->data + tensor->byte_offset + offset * (tensor->dtype.bits / 8);
}

void load_block(const opdock_tensor *tensor, const block *at, value *values) {
    load(type_of(tensor->dtype), address_of(tensor, at), tensor->strides[tensor->ndim - 1], at->count, values);
}

const opdock_tensor *tensor_at(const opdock_list *tensors, int64_t index) {
    return ((const opdock_tensor *const *)tensors->items)[index];
}
