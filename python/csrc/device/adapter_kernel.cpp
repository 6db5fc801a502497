#include "device/adapter_kernel.h"

#include "core/arguments.h"
#include "core/context.h"
#include "core/tensor.h"
#include "device/generator.h"
#include "device/transfer.h"

#include <ATen/ops/empty_strided.h>

namespace opdock_torch {
namespace {

bool can_be_described(std::span<const c10::IValue> arguments) {
    bool plain = true;
    for (const c10::IValue &value : arguments) {
        for_each_tensor(value, [&](const at::Tensor &tensor) {
            plain &= tensor.layout() == c10::kStrided && !tensor.is_conj() && !tensor.is_neg() &&
                     try_dtype_of(tensor.scalar_type());
        });
    }
    return plain;
}

// Python's numbers are doubles and longs, but beside floating-point data torch computes with them in its precision.
std::optional<c10::ScalarType> type_for_numbers(std::span<const c10::IValue> arguments) {
    std::optional<c10::ScalarType> type;
    for (const c10::IValue &value : arguments) {
        for_each_tensor(value, [&](const at::Tensor &tensor) {
            if (!tensor.is_cpu() && tensor.is_floating_point() && type != c10::kDouble) {
                type = tensor.scalar_type() == c10::kDouble ? c10::kDouble : c10::kFloat;
            }
        });
    }
    return type;
}

// Uploads what torch lets stay on the CPU, such as the 2 in `x * 2`.
at::Tensor on_device(const at::Tensor &tensor, c10::Device device, std::span<const c10::IValue> arguments) {
    if (!tensor.is_cpu()) {
        return tensor;
    }
    const bool is_number = tensor.unsafeGetTensorImpl()->is_wrapped_number() && !tensor.is_complex();
    const auto type = (is_number ? type_for_numbers(arguments) : std::nullopt).value_or(tensor.scalar_type());
    return upload_without_waiting(tensor.to(type, /*non_blocking=*/false, /*copy=*/true), device);
}

// The argument that a result is, as with in-place and `out=` operators.
const c10::IValue *argument_returned(const Operator &op, std::span<const c10::IValue> arguments, size_t result) {
    const c10::AliasInfo *alias = op.schema().returns()[result].alias_info();
    for (size_t index = 0; alias && index < arguments.size(); ++index) {
        const c10::AliasInfo *candidate = op.schema().arguments()[index].alias_info();
        if (candidate && *candidate == *alias) {
            return &arguments[index];
        }
    }
    return nullptr;
}

// The tensor for a result that should look like `shape`.
at::Tensor prepare_result(const c10::IValue *argument, const at::Tensor &shape, c10::Device device) {
    if (!argument) {
        return shape.defined() ? at::empty_strided(shape.sizes(), shape.strides(), shape.options().device(device))
                               : at::Tensor();
    }
    if (shape.defined() && argument->toTensor().sizes() != shape.sizes()) {
        reshape_in_place(argument->toTensor(), shape.sizes(), shape.strides());
    }
    return argument->toTensor();
}

} // namespace

AdapterKernel::AdapterKernel(const opdock::Op &op, const std::vector<size_t> &sources) : op_(op.get()) {
    for (const size_t source : sources) {
        const opdock_argument_info info = op.argument(static_cast<int64_t>(slots_.size()));
        makes_own_results_ |= info.access == OPDOCK_ACCESS_NEW;
        slots_.push_back({source, info});
    }
}

std::optional<std::string> AdapterKernel::run(const Operator &op, Stack &stack, c10::Device device) {
    const std::span<const c10::IValue> arguments = arguments_of(op, stack);
    if (!can_be_described(arguments)) {
        return "a tensor is sparse, lazily conjugated or negated, or of a dtype that adapters cannot be given";
    }
    std::vector<at::Tensor> shapes(op.schema().returns().size());
    if (!makes_own_results_ && !shapes.empty()) {
        try {
            shapes = shapes_(op, arguments);
        } catch (const std::exception &error) {
            // If the call is wrong, the CPU kernel says so in the words that users know.
            const std::string_view message = error.what();
            return c10::str("torch's meta kernel could not shape the result: ", message.substr(0, message.find('\n')));
        }
    }
    std::vector<c10::IValue> results;
    for (size_t index = 0; index < shapes.size(); ++index) {
        results.emplace_back(prepare_result(argument_returned(op, arguments, index), shapes[index], device));
    }

    const bool broadcasts = op.hasTag(at::Tag::pointwise) && !shapes.empty() && shapes[0].defined();
    const auto prepare_input = [&](const at::Tensor &tensor) {
        const at::Tensor input = on_device(tensor, device, arguments);
        return broadcasts && input.sizes() != shapes[0].sizes() ? input.expand(shapes[0].sizes()) : input;
    };
    PackedArguments packed;
    for (const auto &[source, info] : slots_) {
        c10::IValue value;
        if (source >= arguments.size()) {
            value = results[source - arguments.size()];
        } else if (is_generator(op.schema().arguments()[source])) {
            value = static_cast<int64_t>(draw_seed(arguments[source].toOptional<at::Generator>(), device));
        } else {
            value = info.access == OPDOCK_ACCESS_IN ? map_tensors(arguments[source], prepare_input) : arguments[source];
        }
        packed.push(info.value_type, std::move(value));
    }

    const Context context(device);
    const opdock_status status = api().opdock_dispatch(op_, context, packed.data());
    // Either way nothing was written, and torch allows more than opdock does: more dimensions, more overlap.
    if (status == OPDOCK_UNSUPPORTED || status == OPDOCK_INVALID_ARGUMENT) {
        return api().opdock_last_error();
    }
    check(status);
    for (size_t index = 0; index < slots_.size(); ++index) {
        if (const auto &[source, info] = slots_[index]; info.access == OPDOCK_ACCESS_NEW) {
            const at::Tensor made = context.output(static_cast<int64_t>(index));
            TORCH_CHECK(made.defined() || (info.flags & OPDOCK_ARGUMENT_OPTIONAL), "opdock: the kernel for ",
                        op.operator_name(), " succeeded without making '", info.name, "'");
            results[source - arguments.size()] = made;
        }
    }
    finish(op, stack, std::move(results));
    return std::nullopt;
}

} // namespace opdock_torch
