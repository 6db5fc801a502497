#include "device/lowered.h"

#include <c10/core/DeviceGuard.h>

namespace opdock_torch {
namespace {

struct Lowered {
    std::vector<Lowering> lowerings;
    // Where torch would compute the operator with others, if it had no lowering. A declined call goes there.
    std::optional<c10::DispatchKey> composite;
};

// Filled in before the first tensor is on the device, and only read from then on.
auto &lowered_operators = *new std::unordered_map<Operator, Lowered>;

std::optional<c10::DispatchKey> composite_key_of(const Operator &op) {
    using Key = c10::DispatchKey;
    for (const Key key : {Key::CompositeExplicitAutogradNonFunctional, Key::CompositeExplicitAutograd,
                          Key::CompositeImplicitAutograd}) {
        if (op.hasKernelForDispatchKey(key)) {
            return key;
        }
    }
    return std::nullopt;
}

template <class Test> bool any_tensor(std::span<const c10::IValue> arguments, Test test) {
    bool found = false;
    for (const c10::IValue &value : arguments) {
        for_each_tensor(value, [&](const at::Tensor &tensor) { found |= test(tensor); });
    }
    return found;
}

} // namespace

bool has_primitives() {
    // The first lowering that needs them.
    static const Operator copy = c10::Dispatcher::singleton().findSchemaOrThrow("aten::copy_", "");
    return has_lowering(copy);
}

void add_lowering(const Operator &op, Lowering lowering) {
    lowered_operators[op].lowerings.push_back(std::move(lowering));
}

bool has_lowering(const Operator &op) { return lowered_operators.contains(op); }

std::vector<std::string> enable_lowerings(const std::set<std::string> &routed, const std::set<std::string> &claimed) {
    std::vector<std::string> names;
    for (auto &[op, lowered] : lowered_operators) {
        const std::string name = c10::toString(op.operator_name());
        if (routed.contains(name)) {
            continue;
        }
        lowered.composite = composite_key_of(op);
        if (!lowered.composite || !claimed.contains(std::string(family_of(op)))) {
            names.push_back(name);
        }
    }
    return names;
}

void run_lowerings(const Operator &op, Stack &stack) {
    const std::vector<Lowering> &lowerings = lowered_operators.at(op).lowerings;
    for (const Lowering &lowering : std::span(lowerings).first(lowerings.size() - 1)) {
        try {
            return lowering(op, stack);
        } catch (const Declined &) {
            // The last one's reason is reported.
        }
    }
    lowerings.back()(op, stack);
}

std::optional<std::string> run_lowered(const Operator &op, Stack &stack, c10::Device device) {
    const auto is_sparse = [](const at::Tensor &tensor) { return tensor.layout() != c10::kStrided; };
    const auto is_special = [&](const at::Tensor &it) { return is_sparse(it) || it.is_conj() || it.is_neg(); };
    std::string reason = "a tensor is sparse, or lazily conjugated or negated";
    if (!any_tensor(arguments_of(op, stack), is_special)) {
        try {
            const c10::DeviceGuard on_device(device);
            run_lowerings(op, stack);
            return std::nullopt;
        } catch (Declined &declined) {
            reason = std::move(declined.reason);
        }
    }
    const std::optional<c10::DispatchKey> composite = lowered_operators.at(op).composite;
    if (!composite || any_tensor(arguments_of(op, stack), is_sparse)) {
        return reason;
    }
    op.callBoxedForDispatchKey(*composite, stack);
    return std::nullopt;
}

} // namespace opdock_torch
