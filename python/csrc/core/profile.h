// The device time of each launch, by the torch operator that made it. opdock.device.profile() turns it on.
#pragma once

#include "core/library.h"

#include <c10/core/Device.h>
#include <c10/util/FunctionRef.h>

#include <atomic>
#include <string>

namespace opdock_torch {

inline std::atomic<bool> is_profiling = false;

// Runs a launch on the opdock device, and notes it for `torch.profiler`. It is NULL unless that is running.
using LaunchTracer = opdock_status (*)(const char *kernel, c10::Device, c10::function_ref<opdock_status()> launch);
inline std::atomic<LaunchTracer> launch_tracer = nullptr;

// Runs a launch of an opdock operator under whichever of the two profilers are running.
opdock_status observe_launch(const char *kernel, c10::Device device, c10::function_ref<opdock_status()> launch);

// Runs `body`, whose launches are counted for `op` unless this thread is inside another operator already.
void profile_operator(const std::string &op, c10::function_ref<void()> body);

// Runs `launch` between two waits for the stream. `kernel` is an opdock operator, or empty for torch's CPU kernel.
// A launch that fails or is declined is not counted.
opdock_status profile_launch(const char *kernel, c10::Device device, c10::function_ref<opdock_status()> launch);

} // namespace opdock_torch
