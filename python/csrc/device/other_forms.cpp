#include "device/other_forms.h"

#include "device/transfer.h"

namespace opdock_torch {

ThroughFunctional::ThroughFunctional(const Operator &functional)
    : functional_(functional), shapes_(/*depends_on_data=*/functional.hasTag(at::Tag::dynamic_output_shape)) {}

std::optional<std::string> ThroughFunctional::run(const Operator &op, Stack &stack) {
    const std::span<const c10::IValue> arguments = arguments_of(op, stack);
    if (!are_plain_tensors(arguments)) {
        return NOT_PLAIN;
    }
    const Aliasing aliasing = find_aliasing(op, arguments);
    // Only for its checks: the results of the functional form have the shapes.
    shapes_.check_and_shape(op, arguments, aliasing.aliases);
    if (aliasing.overlaps) {
        return ORDER_MATTERS;
    }

    const std::span<const c10::IValue> inputs = arguments.first(functional_.schema().arguments().size());
    Stack results(inputs.begin(), inputs.end());
    functional_.callBoxed(results);
    // Such an operator computes in the dtype of `out`, which the functional form does not know.
    if (op.schema().argumentIndexWithName("dtype") &&
        results[0].toTensor().dtype() != arguments[*argument_returned(op, 0)].toTensor().dtype()) {
        return "the adapter's kernel gives another dtype than that of 'out'";
    }
    for (size_t index = 0; index < results.size(); ++index) {
        const at::Tensor &result = results[index].toTensor();
        const at::Tensor &out = arguments[*argument_returned(op, index)].toTensor();
        if (out.sizes() != result.sizes()) {
            reshape_in_place(out, result.sizes(), result.strides());
        }
        results[index] = out.copy_(result);
    }
    finish(op, stack, std::move(results));
    return std::nullopt;
}

} // namespace opdock_torch
