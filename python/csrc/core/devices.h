// Which opdock device, stream and allocation stand behind torch's.
#pragma once

#include "core/library.h"

#include <c10/core/Device.h>

namespace opdock_torch {

struct Place {
    const opdock_device *device;
    // What tensors on it carry as their `device`.
    opdock_location location;
};

struct Address {
    // What the adapter's `allocate` gave, or any address on a device whose addresses are flat.
    void *base;
    uint64_t offset;
};

// How the PrivateUse1 device answers what is built in for CPU and CUDA.
struct PrivateUseHooks {
    Place (*place)(c10::DeviceIndex index);
    // Torch's current stream there; NULL for the default one.
    const opdock_stream *(*current_stream)(c10::DeviceIndex index);
    // Resolves a storage's data pointer. If this is NULL, the pointer is the base.
    Address (*address)(void *storage_data);
};

void set_private_use_hooks(const PrivateUseHooks &hooks);
const PrivateUseHooks &private_use_hooks();

// Throws for a device that opdock does not serve.
Place place_of(c10::Device device);

Address address_of(c10::Device device, void *storage_data);

} // namespace opdock_torch
