// When a stream reaches a point in its work.
#pragma once

#include "core/library.h"

#include <c10/core/Stream.h>

#include <optional>

namespace opdock_torch {

class StreamTime {
  public:
    // Marks the end of the work queued so far. If the adapter cannot time events, this waits for the stream.
    explicit StreamTime(c10::Stream stream);

    c10::Stream stream() const { return stream_; }

    // On the host's clock, in nanoseconds.
    int64_t queued_at() const { return queued_at_; }

    // Waits for both, which are of one device.
    int64_t nanoseconds_until(const StreamTime &end) const;

    // Waits until the stream gets there, and gives the host's clock then.
    int64_t wait() const;

  private:
    c10::Stream stream_;
    std::optional<opdock::Event> event_;
    int64_t queued_at_;
};

} // namespace opdock_torch
