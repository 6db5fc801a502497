#include "device/fallback.h"

#include "device/generator.h"
#include "device/mirror.h"
#include "device/runtime.h"

#include <c10/util/env.h>
#include <fnmatch.h>

#include <chrono>
#include <mutex>
#include <sstream>

namespace opdock_torch {
namespace {

std::mutex fallback_mutex;
std::string &forbidden_patterns = *new std::string(c10::utils::get_env("OPDOCK_FORBID_FALLBACK").value_or(""));
std::map<std::string, FallbackCount> &counts = *new std::map<std::string, FallbackCount>;

// The library matches patterns only against operators that an adapter has defined.
bool is_forbidden(const std::string &name) {
    const std::lock_guard lock(fallback_mutex);
    std::istringstream patterns(forbidden_patterns);
    bool forbidden = false;
    for (std::string pattern; std::getline(patterns >> std::ws, pattern, ',');) {
        pattern.erase(pattern.find_last_not_of(' ') + 1);
        const bool excludes = pattern.starts_with('-');
        forbidden = fnmatch(pattern.c_str() + excludes, name.c_str(), 0) == 0 ? !excludes : forbidden;
    }
    return forbidden;
}

Use use_of(const Operator &op, const c10::Argument &argument) {
    if (is_marked_written(argument)) {
        return argument.is_out() ? Use::Overwrite : Use::Update;
    }
    // The batch-norm operators update their running statistics without saying so in their schemas.
    const bool unmarked = argument.name().starts_with("running_") && !op.schema().name().ends_with("backward");
    return unmarked ? Use::Update : Use::Read;
}

void call_with_host_copies(const Operator &op, Stack &stack, c10::Device device) {
    const std::vector<c10::Argument> &declared = op.schema().arguments();
    const std::span<c10::IValue> arguments = arguments_of(op, stack);
    Mirror mirror;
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
    op.callBoxed(host);
    for (c10::IValue &result : host) {
        result = map_tensors(result, [&](const at::Tensor &tensor) { return mirror.result(tensor, device); });
    }
    mirror.write_back();
    finish(op, stack, std::move(host));
}

} // namespace

void run_on_host(const Operator &op, Stack &stack, c10::Device device, const std::string &reason) {
    const std::string name = c10::toString(op.operator_name());
    TORCH_CHECK_NOT_IMPLEMENTED(!is_forbidden(name), "opdock: ", name, ": ", reason,
                                ", and fallback to the host is forbidden");
    TORCH_WARN_ONCE("opdock: ", name, " falls back to the host: ", reason,
                    ". Other operators will do so silently; opdock.device.fallback_report() lists them all.");
    // The device's earlier work is not this operator's cost.
    synchronize(current_stream(device));
    const auto start = std::chrono::steady_clock::now();
    call_with_host_copies(op, stack, device);
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;

    const std::lock_guard lock(fallback_mutex);
    FallbackCount &count = counts[name];
    count = {count.calls + 1, count.seconds + elapsed.count(), reason};
}

std::map<std::string, FallbackCount> fallback_counts() {
    const std::lock_guard lock(fallback_mutex);
    return counts;
}

void forbid_fallback(const std::string &patterns) {
    check(api().opdock_debug_set(OPDOCK_DEBUG_FORBID_FALLBACK, patterns.c_str()));
    const std::lock_guard lock(fallback_mutex);
    forbidden_patterns = patterns;
}

} // namespace opdock_torch
