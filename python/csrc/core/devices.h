// Which opdock device and stream stand behind torch's.
#pragma once

#include "core/library.h"

#include <c10/core/Device.h>

namespace opdock_torch {

// How the PrivateUse1 device answers what is built in for CPU and CUDA.
struct PrivateUseHooks {
    const opdock::Device &(*device)(c10::DeviceIndex index);
    // Torch's current stream there; NULL for the default one.
    const opdock_stream *(*current_stream)(c10::DeviceIndex index);
};

inline PrivateUseHooks private_use_hooks;

// Throws for a device that opdock does not serve. One that is not the CPU must have its index, as a tensor's does.
const opdock::Device &device_behind(c10::Device device);

} // namespace opdock_torch
