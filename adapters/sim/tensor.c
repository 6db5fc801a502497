// Tensors as queued work sees them.

#include "sim.h"

sim_tensor sim_tensor_from(const opdock_tensor *tensor) {
    sim_tensor copy = {0};
    if (!tensor) return copy;
    copy.data = sim_address(tensor->data, tensor->byte_offset);
    copy.ndim = tensor->ndim;
    for (int dim = 0; dim < copy.ndim; dim++) {
        copy.shape[dim] = tensor->shape[dim];
        copy.strides[dim] = tensor->strides[dim];
    }
    return copy;
}

int64_t sim_tensor_count(const sim_tensor *tensor) {
    int64_t count = 1;
    for (int dim = 0; dim < tensor->ndim; dim++) count *= tensor->shape[dim];
    return count;
}

float *sim_f32_at(const sim_tensor *tensor, int64_t index) {
    float *element = tensor->data;
    for (int dim = tensor->ndim - 1; dim >= 0; dim--) {
        element += index % tensor->shape[dim] * tensor->strides[dim];
        index /= tensor->shape[dim];
    }
    return element;
}

int sim_is_f32(const opdock_tensor *tensor) { return !tensor || opdock_dtype_equal(tensor->dtype, OPDOCK_F32); }
