#include "device/call.h"

#include "device/runtime.h"

namespace opdock_torch {
namespace {

bool is_list_of_tensors(const c10::IValue &value) { return value.isTensorList() || value.isOptionalTensorList(); }

// Torch lets numbers, indices and lengths stay on the CPU, and other libraries have rules of their own.
bool may_stay_on_host(const Operator &op, const c10::Argument &argument, const c10::IValue &value,
                      const at::Tensor &tensor) {
    const bool is_number = tensor.dim() == 0 && !is_marked_written(argument);
    return tensor.is_cpu() && (is_number || tensor.numel() == 0 || value.isOptionalTensorList() ||
                               argument.name().ends_with("lengths") || !op.schema().name().starts_with("aten::"));
}

} // namespace

void for_each_tensor(const c10::IValue &value, const std::function<void(const at::Tensor &)> &visit) {
    if (value.isTensor() && value.toTensor().defined()) {
        visit(value.toTensor());
    } else if (is_list_of_tensors(value)) {
        for (const c10::IValue &item : value.toListRef()) {
            for_each_tensor(item, visit);
        }
    }
}

c10::IValue map_tensors(const c10::IValue &value, const std::function<at::Tensor(const at::Tensor &)> &replace) {
    if (value.isTensor() && value.toTensor().defined()) {
        return replace(value.toTensor());
    }
    if (!is_list_of_tensors(value)) {
        return value;
    }
    c10::impl::GenericList items(value.toList().elementType());
    for (const c10::IValue &item : value.toListRef()) {
        items.push_back(map_tensors(item, replace));
    }
    return items;
}

c10::Device device_of_call(const Operator &op, std::span<const c10::IValue> arguments) {
    std::optional<c10::Device> device, other;
    const auto see = [&](c10::Device seen) {
        if (seen.is_privateuseone() && !device) {
            device = seen;
        } else if (seen != device) {
            other = seen;
        }
    };
    for (size_t index = 0; index < arguments.size(); ++index) {
        const c10::IValue &value = arguments[index];
        if (value.isDevice() && value.toDevice().is_privateuseone()) {
            see(resolved(value.toDevice()));
        }
        for_each_tensor(value, [&](const at::Tensor &tensor) {
            if (!may_stay_on_host(op, op.schema().arguments()[index], value, tensor)) {
                see(tensor.device());
            }
        });
    }
    TORCH_CHECK(device, op.operator_name(), ": got a generator of the opdock device, but no tensor on it");
    TORCH_CHECK(!other, "Expected all tensors to be on the same device, but found at least two devices, ", *device,
                " and ", *other, ", in ", op.operator_name());
    return *device;
}

} // namespace opdock_torch
