// Records the device's launches and copies while torch's profiler runs, without waiting for them.
#pragma once

#include "device/stream_time.h"

#include <c10/util/FunctionRef.h>

#include <string>
#include <vector>

namespace opdock_torch {

struct TracedWork {
    std::string name;
    // Empty for a launch.
    std::optional<size_t> copied_bytes;
    // The profiler's number for the operator that queued it, or 0.
    uint64_t operator_id;
    // The system's number for the thread that queued it.
    int32_t thread;
    StreamTime start;
    StreamTime end;
};

void set_tracing(bool is_on);

// Gives what was recorded since it was last called.
std::vector<TracedWork> take_trace();

// The calling thread enters or leaves an operator.
void enter_traced_operator(uint64_t id);
void leave_traced_operator();

// Runs `copy`, which queues that on `stream`. `name` is as CUDA's profiler has it, such as "Memcpy HtoD".
opdock_status trace_copy(const char *name, size_t bytes, c10::Stream stream, c10::function_ref<opdock_status()> copy);

} // namespace opdock_torch
