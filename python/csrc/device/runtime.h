// The adapter's devices, streams and events behind torch's `opdock:N`.
#pragma once

#include "core/devices.h"
#include "core/library.h"

#include <c10/core/Stream.h>

#include <optional>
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

// For memory, copies and events: `opdock_f(StreamContext(stream), ...)`. An operator needs a `Context`.
class StreamContext {
  public:
    explicit StreamContext(c10::Stream stream);

    operator const opdock_context *() const { return &raw_; }

  private:
    opdock_context raw_;
    StreamUse use_;
};

// These wait, and then raise the first failure of the work.
void synchronize(c10::Stream stream);
void synchronize_all_streams(c10::Device device);

// These wait, and keep a failure for its stream's next `synchronize`. They are for waits that the user has not asked
// for: the stream may be another thread's, which would otherwise take its wrong results for right.
void drain(c10::Stream stream);
void drain_all_streams(c10::Device device);

// How often torch has waited for a stream or an event of the device.
uint64_t wait_count();

// An event that completes with the work queued on the stream so far.
opdock::Event record_event(c10::Stream stream);

// That same work, for a cache that holds memory until it is done. A deleter cannot throw, so this keeps a failure of
// its event as `drain` does, and waits for the stream if it gets no event.
class QueuedWork {
  public:
    explicit QueuedWork(c10::Stream stream);

    bool is_done() const;
    // The host does not wait.
    void make_wait(c10::Stream other) const;

  private:
    c10::Stream stream_;
    std::optional<opdock::Event> event_;
};

} // namespace opdock_torch
