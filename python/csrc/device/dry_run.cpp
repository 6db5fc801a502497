#include "device/dry_run.h"

#include <ATen/CPUGeneratorImpl.h>
#include <c10/core/CPUAllocator.h>

#include <limits>

namespace opdock_torch {
namespace {

constexpr std::string_view REACHED_DATA = "opdock: a dry run has no data";
// The size of a storage without data, so that resizing a tensor never has to grow it.
constexpr size_t ENDLESS_BYTES = std::numeric_limits<int64_t>::max();

bool is_without_data(const at::Tensor &tensor) {
    return tensor.has_storage() && tensor.storage().nbytes() == ENDLESS_BYTES;
}

at::Tensor without_data(const at::Tensor &tensor) {
    if (tensor.is_cpu()) {
        return tensor;
    }
    const c10::Storage storage(c10::Storage::use_byte_size_t(), ENDLESS_BYTES, c10::DataPtr(nullptr, c10::kCPU),
                               c10::GetCPUAllocator(), /*resizable=*/true);
    at::Tensor made = at::detail::make_tensor<c10::TensorImpl>(
        c10::Storage(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
    made.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides());
    storage.unsafeGetStorageImpl()->release_data_and_set_meta_custom_data_ptr_error_msg_(std::string(REACHED_DATA));
    return made;
}

at::Tensor tensor_at(const Stack &stack, TensorIndex index) {
    const c10::IValue &value = stack[index.argument];
    return value.isList() ? value.toListRef()[index.item].toTensor() : value.toTensor();
}

void set_tensor_at(Stack &stack, TensorIndex index, const at::Tensor &tensor) {
    c10::IValue &value = stack[index.argument];
    if (value.isList()) {
        value.toList().set(index.item, tensor);
    } else {
        value = tensor;
    }
}

Stack cpu_arguments(const Operator &op, std::span<const c10::IValue> arguments, std::span<const Alias> aliases) {
    Stack stack;
    for (size_t index = 0; index < arguments.size(); ++index) {
        if (is_generator(op.schema().arguments()[index])) {
            stack.emplace_back(at::detail::createCPUGenerator());
        } else if (arguments[index].isDevice()) {
            stack.emplace_back(c10::Device(c10::kCPU));
        } else {
            stack.push_back(map_tensors(arguments[index], without_data));
        }
    }
    for (const Alias &alias : aliases) {
        set_tensor_at(stack, alias.input, tensor_at(stack, alias.written));
    }
    return stack;
}

// Kernels often touch data before they have checked everything: to copy a strided input, or to test a dense output for
// overlap with the inputs. This gives a tensor the layout that puts that moment off longest.
void postpone_data_access(const Operator &op, const c10::Argument &argument, bool is_aliased, c10::TensorImpl &tensor) {
    // `normal` takes the shape of its result from `out`.
    if (argument.is_out() && !is_aliased && family_of(op) != "normal") {
        tensor.set_sizes_contiguous({0});
        return;
    }
    const at::DimVector sizes(tensor.sizes());
    tensor.set_sizes_contiguous(sizes);
    if (is_foreach(op)) {
        at::DimVector with_gaps(tensor.strides());
        std::ranges::for_each(with_gaps, [](int64_t &stride) { stride *= 2; });
        tensor.set_sizes_and_strides(sizes, with_gaps);
    }
}

void run_until_data_is_needed(const Operator &op, Stack stack) {
    // The profiler would take this for the real call, and drop that one's device time.
    const at::DisableRecordFunctionGuard unprofiled;
    try {
        op.callBoxed(stack);
    } catch (const c10::NotImplementedError &) {
        // The device may have an operator or a dtype that the CPU lacks.
    } catch (const c10::Error &error) {
        if (error.msg().find(REACHED_DATA) == std::string::npos) {
            throw;
        }
    }
}

bool has_device_tensor(std::span<const c10::IValue> arguments) {
    bool found = false;
    for (const c10::IValue &value : arguments) {
        for_each_tensor(value, [&](const at::Tensor &tensor) { found |= !tensor.is_cpu(); });
    }
    return found;
}

} // namespace

std::optional<std::string> check_as_on_cpu(const Operator &op, std::span<const c10::IValue> arguments,
                                           std::span<const Alias> aliases) {
    // Nothing would stop a factory from computing its whole result.
    if (!has_device_tensor(arguments)) {
        return std::nullopt;
    }
    const Stack stack = cpu_arguments(op, arguments, aliases);
    for (size_t index = 0; index < stack.size(); ++index) {
        const bool is_aliased =
            std::ranges::any_of(aliases, [&](const Alias &alias) { return alias.written.argument == index; });
        for_each_tensor(stack[index], [&](const at::Tensor &tensor) {
            if (is_without_data(tensor)) {
                postpone_data_access(op, op.schema().arguments()[index], is_aliased, *tensor.unsafeGetTensorImpl());
            }
        });
    }
    try {
        run_until_data_is_needed(op, stack);
    } catch (const c10::Error &error) {
        if (std::ranges::none_of(op.schema().arguments(), &c10::Argument::is_out)) {
            throw;
        }
        // Emptying `out` may have been the cause, so only an error of the call as it was made is certain.
        run_until_data_is_needed(op, cpu_arguments(op, arguments, aliases));
        return error.msg();
    }
    return std::nullopt;
}

Stack arguments_after_dry_run(const Operator &op, std::span<const c10::IValue> arguments) {
    const Stack stack = cpu_arguments(op, arguments, {});
    run_until_data_is_needed(op, stack);
    return stack;
}

} // namespace opdock_torch
