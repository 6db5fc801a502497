#include "core/devices.h"

#include <map>

namespace opdock_torch {

const opdock::Device &device_behind(c10::Device device) {
    if (device.is_cpu()) {
        static const opdock::Device host("cpu");
        return host;
    }
    if (device.is_privateuseone() && private_use_hooks.device) {
        return private_use_hooks.device(device.index());
    }
    TORCH_CHECK_NOT_IMPLEMENTED(device.is_cuda(), "opdock: tensors on ", device,
                                " are not supported; use the CPU, CUDA, or a device from opdock.register_device");
    static std::mutex mutex;
    static auto &gpus = *new std::map<c10::DeviceIndex, opdock::Device>;
    const std::lock_guard lock(mutex);
    const auto known = gpus.find(device.index());
    return (known != gpus.end() ? known : gpus.try_emplace(device.index(), device.str()).first)->second;
}

} // namespace opdock_torch
