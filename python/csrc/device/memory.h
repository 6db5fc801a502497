// Torch's allocator of device memory. A storage's data pointer may be made up: `adapter_address` gives the adapter's.
#pragma once

#include <c10/core/Storage.h>

namespace opdock_torch {

// Unless `keeps_memory`, each tensor is an allocation of the adapter.
void install_allocator(bool keeps_memory);

// Keeps as many of the bytes as still fit.
void resize_storage(const c10::Storage &storage, size_t bytes);

} // namespace opdock_torch
