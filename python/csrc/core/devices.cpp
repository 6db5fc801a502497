#include "core/devices.h"

#include <c10/core/impl/VirtualGuardImpl.h>

namespace opdock_torch {
namespace {

PrivateUseHooks installed_hooks;

Place find_place(const std::string &name, opdock_location location) {
    Place place{nullptr, location};
    check(api().opdock_device_find(name.c_str(), &place.device));
    return place;
}

} // namespace

void set_private_use_hooks(const PrivateUseHooks &hooks) { installed_hooks = hooks; }

const PrivateUseHooks &private_use_hooks() { return installed_hooks; }

Place place_of(c10::Device device) {
    if (device.is_cpu()) {
        static const Place host = find_place("cpu", {OPDOCK_LOCATION_HOST, 0});
        return host;
    }
    TORCH_CHECK_NOT_IMPLEMENTED(device.is_cuda() || (device.is_privateuseone() && installed_hooks.place),
                                "opdock: tensors on ", device,
                                " are not supported; use the CPU, CUDA, or a device from opdock.register_device");
    if (!device.has_index()) {
        device = c10::impl::VirtualGuardImpl(device.type()).getDevice();
    }
    return device.is_cuda() ? find_place(device.str(), {OPDOCK_LOCATION_CUDA, device.index()})
                            : installed_hooks.place(device.index());
}

Address address_of(c10::Device device, void *storage_data) {
    const bool resolved = storage_data && device.is_privateuseone() && installed_hooks.address;
    return resolved ? installed_hooks.address(storage_data) : Address{storage_data, 0};
}

} // namespace opdock_torch
