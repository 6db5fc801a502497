// Moving a tensor's bytes, with no change of type or layout.
#pragma once

#include <ATen/core/Tensor.h>

namespace opdock_torch {

// From the start of the storage.
inline size_t first_byte(const at::TensorBase &tensor) { return tensor.storage_offset() * tensor.itemsize(); }

// From the first element to the end of the last, gaps included.
size_t span_bytes(const at::TensorBase &tensor);

// Queues a copy on the current stream of the storage that is on the device, and gives that stream.
c10::Stream queue_copy(const c10::Storage &to, size_t to_offset, const c10::Storage &from, size_t from_offset,
                       size_t bytes);

// The same for the span of two tensors that have the same layout.
c10::Stream queue_copy(const at::TensorBase &to, const at::TensorBase &from);

// The same between two devices, and it waits. Gives false if the adapter has no direct way between them.
bool copy_from_peer(const at::TensorBase &to, const at::TensorBase &from);

// Gives a device tensor these sizes and strides, and grows its storage if they need more.
void reshape_in_place(const at::TensorBase &tensor, c10::IntArrayRef sizes, c10::IntArrayRef strides);

// A copy on `device` with the same strides, of a tensor on that device or the host.
// One on the host must stay alive and unchanged until the current stream has run the copy.
at::Tensor queue_clone(const at::Tensor &source, c10::Device device);

// The same for a temporary on the host, which this keeps alive.
at::Tensor upload_without_waiting(at::Tensor host, c10::Device device);

} // namespace opdock_torch
