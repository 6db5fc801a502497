// Chooses between the adapter's kernel, the primitives and the host.
#include "core/profile.h"
#include "device/adapter_kernel.h"
#include "device/fallback.h"
#include "device/kernels.h"
#include "device/lowered.h"
#include "device/other_forms.h"

#include <unordered_set>

namespace opdock_torch {
namespace {

// Filled in before the first tensor is on the device, and only read from then on.
auto &adapter_kernels = *new std::unordered_map<Operator, AdapterKernel>;
auto &other_forms = *new std::unordered_map<Operator, ThroughFunctional>;
auto &forced_to_host = *new std::unordered_set<Operator>;

// Gives the reason if the adapter's own kernel cannot run the call.
std::optional<std::string> run_adapter_kernel(const Operator &op, Stack &stack, c10::Device device) {
    if (const auto found = adapter_kernels.find(op); found != adapter_kernels.end()) {
        return found->second.run(op, stack, device);
    }
    if (const auto found = other_forms.find(op); found != other_forms.end()) {
        return found->second.run(op, stack);
    }
    return "the adapter has no kernel for it";
}

// Gives the reason if the call has to run on the host.
std::optional<std::string> run_on_device(const Operator &op, Stack &stack, c10::Device device) {
    if (forced_to_host.contains(op)) {
        return "OPDOCK_FORCE_FALLBACK matches it";
    }
    std::optional<std::string> reason = run_adapter_kernel(op, stack, device);
    return reason && has_lowering(op) ? run_lowered(op, stack, device) : reason;
}

bool spans_devices(std::span<const c10::IValue> arguments) {
    std::optional<c10::Device> first;
    bool spans = false;
    for (const c10::IValue &value : arguments) {
        if (value.isTensorList()) {
            for_each_tensor(value, [&](const at::Tensor &tensor) {
                first = first.value_or(tensor.device());
                spans |= tensor.device() != first;
            });
        }
    }
    return spans;
}

} // namespace

void take_over(const Operator &op, const opdock::Op &kernel, KernelMapping mapping) {
    adapter_kernels.try_emplace(op, kernel, std::move(mapping));
}

void run_through_functional(const Operator &op, const Operator &functional) { other_forms.try_emplace(op, functional); }

void force_to_host(const Operator &op) { forced_to_host.insert(op); }

void run_operator(const Operator &op, Stack *stack) {
    const BelowAutograd below_autograd;
    const std::span<const c10::IValue> arguments = arguments_of(op, *stack);
    if (is_foreach(op) && spans_devices(arguments)) {
        // As on CUDA, such lists go to the kernel that calls the plain operator for each position.
        return op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
    }
    const c10::Device device = device_of_call(op, arguments);
    const auto run = [&] {
        if (const std::optional<std::string> reason = run_on_device(op, *stack, device)) {
            run_on_host(op, *stack, device, *reason);
        }
    };
    is_profiling ? profile_operator(c10::toString(op.operator_name()), run) : run();
}

} // namespace opdock_torch
