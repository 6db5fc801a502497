// One boxed call of a torch operator.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/stack.h>

#include <algorithm>
#include <span>

namespace opdock_torch {

using Operator = c10::OperatorHandle;
using Stack = torch::jit::Stack;

// The operator's arguments, which are the top of the stack.
inline std::span<c10::IValue> arguments_of(const Operator &op, Stack &stack) {
    return std::span(stack).last(op.schema().arguments().size());
}

// Replaces the arguments with the results.
inline void finish(const Operator &op, Stack &stack, std::vector<c10::IValue> results) {
    torch::jit::drop(stack, op.schema().arguments().size());
    std::ranges::move(results, std::back_inserter(stack));
}

inline bool is_marked_written(const c10::Argument &argument) {
    return argument.alias_info() && argument.alias_info()->isWrite();
}

inline bool is_generator(const c10::Argument &argument) {
    const auto optional = argument.type()->cast<c10::OptionalType>();
    return (optional ? optional->getElementType() : argument.type())->kind() == c10::TypeKind::GeneratorType;
}

// Undefined for None.
inline at::Tensor tensor_or_none(const c10::IValue &value) { return value.isNone() ? at::Tensor() : value.toTensor(); }

// Visits the defined tensors in a tensor or a list.
void for_each_tensor(const c10::IValue &value, const std::function<void(const at::Tensor &)> &visit);

// A copy of the value with each defined tensor replaced.
c10::IValue map_tensors(const c10::IValue &value, const std::function<at::Tensor(const at::Tensor &)> &replace);

// The one device that the call is for. Refuses a mixture, as CUDA does.
c10::Device device_of_call(const Operator &op, std::span<const c10::IValue> arguments);

// For the calls that a kernel makes: autograd and autocast have had their turn.
struct BelowAutograd {
    c10::impl::ExcludeDispatchKeyGuard guard{c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                             c10::autocast_dispatch_keyset};
};

} // namespace opdock_torch
