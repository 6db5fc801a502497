// The adapter's devices, streams and events behind torch's `opdock:N`.
#pragma once

#include "core/library.h"

#include <c10/core/Stream.h>

#include <memory>
#include <vector>

namespace opdock_torch {

void install_runtime(const std::vector<const opdock_device *> &devices);

// True in the child of a fork, which has none of the adapter's threads or driver state.
bool in_forked_child();

c10::DeviceIndex device_count();

// The device with its index filled in and checked.
c10::Device resolved(c10::Device device);

c10::Stream current_stream(c10::Device device);

// For memory, copies and events. An operator needs a `Context`.
opdock_context context_of(c10::Stream stream);

void synchronize(c10::Stream stream);
void synchronize_all_streams(c10::Device device);

using OwnedEvent = std::unique_ptr<opdock_event, decltype(&::opdock_event_destroy)>;

// Stands for the work queued on the stream so far.
OwnedEvent record_event(c10::Stream stream);
bool is_done(const opdock_event *event);

} // namespace opdock_torch
