// Which opdock device and stream stand behind torch's.
#pragma once

#include "core/library.h"

#include <c10/core/Allocator.h>
#include <c10/core/Device.h>

#include <atomic>
#include <memory>

namespace opdock_torch {

// A place in memory as an adapter takes it. `base` may be a handle, so only the adapter adds the two.
struct AdapterAddress {
    void *base;
    uint64_t offset;
};

// Hold it while work is queued on a stream. It marks the stream as used at both ends, since another thread's wait may
// clear the first mark before the work is there.
class StreamUse {
  public:
    StreamUse(const opdock_stream *handle, std::atomic<bool> &used) : handle_(handle), used_(&used) { used = true; }

    // NULL for the default stream.
    const opdock_stream *handle() const { return handle_; }

  private:
    struct Mark {
        void operator()(std::atomic<bool> *used) const { *used = true; }
    };

    const opdock_stream *handle_;
    std::unique_ptr<std::atomic<bool>, Mark> used_;
};

// How the PrivateUse1 device answers what is built in for CPU and CUDA.
struct PrivateUseHooks {
    const opdock::Device &(*device)(c10::DeviceIndex index);
    StreamUse (*use_current_stream)(c10::DeviceIndex index);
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
