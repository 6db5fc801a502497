// What opdock/device/_dlpack.py needs besides torch's own capsules.
#include "device/bind_dlpack.h"

#include "core/bindings.h"
#include "core/devices.h"
#include "core/tensor.h"
#include "device/runtime.h"

#include <ATen/dlpack.h>
#include <torch/csrc/utils/pybind.h>

namespace opdock_torch {
namespace {

DLTensor &tensor_in(const py::capsule &capsule) {
    const std::string_view name = capsule.name() ? capsule.name() : "";
    if (name == "dltensor") {
        return capsule.get_pointer<DLManagedTensor>()->dl_tensor;
    }
    TORCH_CHECK_VALUE(name == "dltensor_versioned", "opdock: expected a DLPack capsule that has not been used");
    auto *versioned = capsule.get_pointer<DLManagedTensorVersioned>();
    TORCH_CHECK_VALUE(versioned->version.major == DLPACK_MAJOR_VERSION, "opdock: cannot read DLPack version ",
                      versioned->version.major);
    return versioned->dl_tensor;
}

// Torch exports a tensor's address, which is made up if the adapter gives handles.
void point_at_adapters_memory(const py::capsule &capsule, const at::Tensor &tensor) {
    if (device_behind(tensor.device()).info().features & OPDOCK_FEATURE_FLAT_ADDRESSES) {
        return;
    }
    const AdapterAddress start = adapter_address(tensor.storage().data_ptr());
    DLTensor &exported = tensor_in(capsule);
    exported.data = start.base;
    exported.byte_offset = start.offset + tensor.storage_offset() * tensor.itemsize();
}

void set_capsule_device_type(const py::capsule &capsule, int32_t type) {
    tensor_in(capsule).device.device_type = static_cast<DLDeviceType>(type);
}

int32_t location_type(c10::Device device) { return device_behind(device).info().location.device_type; }

// Makes a stream of the adapter's wait for the work on torch's current one.
void hand_over_to_stream(c10::Device device, uintptr_t native) {
    const c10::Stream current = current_stream(device);
    if (current.native_handle() == reinterpret_cast<void *>(native)) {
        return;
    }
    const opdock::Device &adapter_device = device_behind(device);
    const opdock::Stream consumer(adapter_device, reinterpret_cast<void *>(native));
    record_event(current).wait(opdock::Context(adapter_device, consumer));
}

} // namespace

void bind_dlpack(py::module_ module) {
    module.def("point_at_adapters_memory", point_at_adapters_memory)
        .def("set_capsule_device_type", set_capsule_device_type)
        .def("location_type", location_type)
        .def("hand_over_to_stream", hand_over_to_stream, Unlocked());
}

} // namespace opdock_torch
