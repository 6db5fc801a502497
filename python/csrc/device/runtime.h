// The adapter's devices, streams and events behind torch's `opdock:N`.
#pragma once

#include "core/library.h"

#include <c10/core/Stream.h>

#include <vector>

namespace opdock_torch {

void install_runtime(const std::vector<std::string> &device_names);

// True in the child of a fork, which has none of the adapter's threads or driver state.
bool in_forked_child();

void refuse_forked_child();

// For a deleter, which cannot throw. A forked child leaves its parent's memory alone.
template <class Body> void free_or_warn(Body &&body) noexcept {
    if (!in_forked_child() && guarded(body) != OPDOCK_OK) {
        TORCH_WARN("opdock: memory could not be freed: ", api().opdock_last_error());
    }
}

c10::DeviceIndex device_count();

// The device with its index filled in and checked.
c10::Device resolved(c10::Device device);

c10::Stream current_stream(c10::Device device);

// For memory, copies and events. An operator needs a `Context`.
opdock_context context_of(c10::Stream stream);

void synchronize(c10::Stream stream);
void synchronize_all_streams(c10::Device device);

// How often torch has waited for a stream or an event of the device.
uint64_t wait_count();

// An event that completes with the work queued on the stream so far.
opdock::Event record_event(c10::Stream stream);

} // namespace opdock_torch
