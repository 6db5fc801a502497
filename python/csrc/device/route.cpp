// Chooses between the adapter's kernel and the host.
#include "device/adapter_kernel.h"
#include "device/fallback.h"
#include "device/kernels.h"

namespace opdock_torch {
namespace {

// Filled in before the first tensor is on the device, and only read from then on.
auto &adapter_kernels = *new std::unordered_map<Operator, AdapterKernel>;

} // namespace

void take_over(const Operator &op, const opdock::Op &kernel, const std::vector<size_t> &sources) {
    adapter_kernels.try_emplace(op, kernel, sources);
}

void run_operator(const Operator &op, Stack *stack) {
    const BelowAutograd below_autograd;
    const c10::Device device = device_of_call(op, arguments_of(op, *stack));
    const auto found = adapter_kernels.find(op);
    if (found == adapter_kernels.end()) {
        run_on_host(op, *stack, device, "the adapter has no kernel for it");
    } else if (const std::optional<std::string> declined = found->second.run(op, *stack, device)) {
        run_on_host(op, *stack, device, *declined);
    }
}

} // namespace opdock_torch
