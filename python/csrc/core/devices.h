// Which opdock device and stream stand behind torch's.
#pragma once

#include "core/library.h"

#include <c10/core/Allocator.h>
#include <c10/core/Device.h>

namespace opdock_torch {

// A place in memory as an adapter takes it. `base` may be a handle, so only the adapter adds the two.
struct AdapterAddress {
    void *base;
    uint64_t offset;
};

// How the PrivateUse1 device answers what is built in for CPU and CUDA.
struct PrivateUseHooks {
    const opdock::Device &(*device)(c10::DeviceIndex index);
    // Torch's current stream there; NULL for the default one.
    const opdock_stream *(*current_stream)(c10::DeviceIndex index);
    // Memory for one call on that stream, whose `AdapterAddress` has no offset.
    c10::DataPtr (*allocate_scratch)(c10::Device device, size_t bytes);
    // NULL if the adapter's memory has flat addresses.
    AdapterAddress (*address_of)(const c10::DataPtr &data);
};

inline PrivateUseHooks private_use_hooks;

// Where a storage starts. Its data pointer itself must never reach an adapter.
inline AdapterAddress adapter_address(const c10::DataPtr &data) {
    if (private_use_hooks.address_of && data.device().is_privateuseone()) {
        return private_use_hooks.address_of(data);
    }
    return {data.get(), 0};
}

// Throws for a device that opdock does not serve. One that is not the CPU must have its index, as a tensor's does.
const opdock::Device &device_behind(c10::Device device);

} // namespace opdock_torch
