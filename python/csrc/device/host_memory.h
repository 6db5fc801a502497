// Host memory that the device copies to and from: a cache of pinned memory, and how long any other is kept.
#pragma once

#include <c10/core/Storage.h>
#include <c10/core/Stream.h>

namespace opdock_torch {

void install_pinned_allocator();

c10::Allocator *pinned_allocator();
bool is_pinned(const void *address);

// Keeps host memory from being freed or reused until the work queued on the stream so far is complete.
void keep_until_done(c10::Storage host_memory, c10::Stream stream);

} // namespace opdock_torch
