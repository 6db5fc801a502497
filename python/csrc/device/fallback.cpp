#include "device/fallback.h"

#include "core/profile.h"
#include "device/generator.h"
#include "device/lowered.h"
#include "device/mirror.h"
#include "device/runtime.h"
#include "device/switches.h"

#include <chrono>
#include <mutex>

namespace opdock_torch {
namespace {

std::mutex fallback_mutex;
std::map<std::string, FallbackCount> &counts = *new std::map<std::string, FallbackCount>;

// Gives the number of the operator's fallbacks so far.
uint64_t count_fallback(const std::string &name, double seconds, const std::string &reason) {
    const std::lock_guard lock(fallback_mutex);
    FallbackCount &count = counts[name];
    count.seconds += seconds;
    count.reason = reason;
    return ++count.calls;
}

Use use_of(const Operator &op, const c10::Argument &argument) {
    if (!is_written(op, argument)) {
        return Use::Read;
    }
    return argument.is_out() ? Use::Overwrite : Use::Update;
}

// An adapter's layer norm saves f32 statistics for 16-bit data, as CUDA's does, but the CPU's backward kernel wants
// them in the dtype of the weight.
void convert_layer_norm_statistics(Stack &host) {
    enum Argument { INPUT = 1, MEAN = 3, RSTD = 4, WEIGHT = 5 };
    const at::Tensor weight = tensor_or_none(host[WEIGHT]);
    const c10::ScalarType type = (weight.defined() ? weight : host[INPUT].toTensor()).scalar_type();
    host[MEAN] = host[MEAN].toTensor().to(type);
    host[RSTD] = host[RSTD].toTensor().to(type);
}

// Gives the results, on the host. The device's tensors are not yet changed.
Stack call_on_mirror(const Operator &op, Stack &stack, c10::Device device, Mirror &mirror) {
    const std::vector<c10::Argument> &declared = op.schema().arguments();
    const std::span<c10::IValue> arguments = arguments_of(op, stack);
    for (size_t index = 0; index < arguments.size(); ++index) {
        const Use use = use_of(op, declared[index]);
        for_each_tensor(arguments[index], [&](const at::Tensor &tensor) { mirror.add(tensor, use); });
    }
    mirror.fetch();

    Stack host;
    for (size_t index = 0; index < arguments.size(); ++index) {
        const c10::IValue &value = arguments[index];
        if (is_generator(declared[index])) {
            host.emplace_back(host_generator(value.toOptional<at::Generator>(), device));
        } else if (value.isDevice()) {
            host.emplace_back(c10::Device(c10::kCPU));
        } else {
            host.push_back(map_tensors(value, [&](const at::Tensor &tensor) { return mirror.host(tensor); }));
        }
    }
    call_on_cpu(op, host);
    return host;
}

void call_with_host_copies(const Operator &op, Stack &stack, c10::Device device) {
    Mirror mirror;
    Stack host = call_on_mirror(op, stack, device, mirror);
    for (c10::IValue &result : host) {
        result = map_tensors(result, [&](const at::Tensor &tensor) { return mirror.result(tensor, device); });
    }
    mirror.write_back();
    finish(op, stack, std::move(host));
}

} // namespace

void call_on_cpu(const Operator &op, Stack &stack) {
    if (op.schema().name() == "aten::native_layer_norm_backward") {
        convert_layer_norm_statistics(stack);
    }
    // The profiler has the call already, and would count it twice.
    const at::DisableRecordFunctionGuard unprofiled;
    op.callBoxed(stack);
}

void run_on_host(const Operator &op, Stack &stack, c10::Device device, const std::string &reason) {
    const std::string name = c10::toString(op.operator_name());
    const bool is_forbidden = is_switched_on(OPDOCK_DEBUG_FORBID_FALLBACK, name);
    if (is_forbidden && has_lowering(op)) {
        // Lowerings decline invalid calls too, and for those the CPU's error is the one to raise.
        Mirror mirror;
        call_on_mirror(op, stack, device, mirror);
    }
    TORCH_CHECK_NOT_IMPLEMENTED(!is_forbidden, "opdock: ", name, ": ", reason,
                                ", and fallback to the host is forbidden");
    TORCH_WARN_ONCE("opdock: ", name, " falls back to the host: ", reason,
                    ". Other operators will do so silently; opdock.device.fallback_report() lists them all.");
    // The device's earlier work is not this operator's cost.
    synchronize(current_stream(device));
    const auto start = std::chrono::steady_clock::now();
    const auto run = [&]() -> opdock_status {
        call_with_host_copies(op, stack, device);
        return OPDOCK_OK;
    };
    is_profiling ? profile_launch("", device, run) : run();
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    if (count_fallback(name, elapsed.count(), reason) == 1) {
        warn_of_switches_without_effect(name);
    }
}

std::map<std::string, FallbackCount> fallback_counts() {
    const std::lock_guard lock(fallback_mutex);
    return counts;
}

} // namespace opdock_torch
