// Device and pinned memory. A device storage's data pointer is what the adapter's `allocate` gave, which may be a
// handle: nothing here adds an offset to it.
#pragma once

#include <c10/core/Storage.h>
#include <c10/core/Stream.h>

namespace opdock_torch {

void install_allocator();

c10::Allocator *pinned_allocator();
bool is_pinned(const void *address);

// Keeps as many of the bytes as still fit.
void resize_storage(const c10::Storage &storage, size_t bytes);

// Keeps host memory alive until the work queued on the stream so far is complete.
void keep_until_done(c10::Storage host_memory, c10::Stream stream);

} // namespace opdock_torch
