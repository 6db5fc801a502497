// Shows a group's calls in torch's profiler and in its flight recorder, from their issue until they are complete.
#pragma once

#include <ATen/ThreadLocalState.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <mutex>

namespace opdock_torch {

class FlightLog;

// One call.
class Trace {
  public:
    // On any thread, once. A call that has failed stays unretired in the flight recorder.
    void finish(bool succeeded);

  private:
    friend class Tracer;

    std::optional<at::RecordFunction> profile_event_;
    // That of the thread which issued the call, since it holds the profiler.
    std::optional<at::ThreadLocalState> thread_state_;
    std::function<void()> retire_;
};

// NULL if nothing records the call.
using TracePtr = std::shared_ptr<Trace>;

inline void finish_trace(TracePtr trace, bool succeeded) {
    if (trace) {
        trace->finish(succeeded);
    }
}

class Tracer {
  public:
    explicit Tracer(c10d::Backend &backend) : backend_(backend) {}

    TracePtr begin(c10d::OpType type, const std::vector<at::Tensor> &inputs, const std::vector<at::Tensor> &outputs);

  private:
    c10d::Backend &backend_;
    // Made at the first call, since torch names a group only after it has made the backend.
    std::once_flag flight_log_made_;
    std::shared_ptr<FlightLog> flight_log_;
};

} // namespace opdock_torch
