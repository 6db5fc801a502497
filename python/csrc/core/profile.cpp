#include "core/profile.h"

#include "core/bindings.h"
#include "core/devices.h"

#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/ScopeExit.h>
#include <pybind11/stl.h>

#include <chrono>
#include <map>
#include <mutex>

namespace opdock_torch {
namespace {

struct Profile {
    std::map<std::string, uint64_t> calls;
    // By the operator, the kernel, and whether the host had a part: the number of launches, and their seconds.
    std::map<std::tuple<std::string, std::string, bool>, std::pair<uint64_t, double>> launches;
};

std::mutex profile_mutex;
auto &profile = *new Profile;
thread_local const std::string *outermost_operator = nullptr;

// Those of the library, which a composite's steps can cause too.
uint64_t fallbacks_so_far(c10::Device device) {
    uint64_t total = 0;
    int64_t count = 0;
    check(api().opdock_op_count(&count));
    for (int64_t index = 0; index < count; ++index) {
        const opdock_op *op = nullptr;
        check(api().opdock_op_at(index, &op));
        auto route = sized<opdock_route_info>();
        check(api().opdock_op_route_describe(op, device_behind(device).get(), &route));
        total += route.fallback_calls;
    }
    return total;
}

void start_profile() { TORCH_CHECK(!is_profiling.exchange(true), "opdock: a profile is running already"); }

auto stop_profile() {
    is_profiling = false;
    const std::lock_guard lock(profile_mutex);
    const Profile taken = std::exchange(profile, {});
    return std::pair(taken.calls, taken.launches);
}

} // namespace

void profile_operator(const std::string &op, c10::function_ref<void()> body) {
    if (outermost_operator) {
        return body();
    }
    outermost_operator = &op;
    const auto leave = c10::make_scope_exit([] { outermost_operator = nullptr; });
    body();
    const std::lock_guard lock(profile_mutex);
    profile.calls[op]++;
}

opdock_status profile_launch(const char *kernel, c10::Device device, c10::function_ref<opdock_status()> launch) {
    if (!device.is_privateuseone()) {
        return launch();
    }
    const std::string own_name = kernel;
    opdock_status status = OPDOCK_OK;
    profile_operator(own_name, [&] {
        const c10::Stream stream = c10::impl::VirtualGuardImpl(device.type()).getStream(device);
        stream.synchronize();
        const uint64_t fallbacks = fallbacks_so_far(device);
        const auto start = std::chrono::steady_clock::now();
        status = launch();
        if (status != OPDOCK_OK) {
            return;
        }
        stream.synchronize();
        const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
        const bool used_host = own_name.empty() || fallbacks_so_far(device) != fallbacks;
        const std::lock_guard lock(profile_mutex);
        auto &[count, seconds] = profile.launches[{*outermost_operator, own_name, used_host}];
        count++;
        seconds += elapsed.count();
    });
    return status;
}

opdock_status observe_launch(const char *kernel, c10::Device device, c10::function_ref<opdock_status()> launch) {
    const LaunchTracer tracer = launch_tracer;
    const auto traced = [&] { return tracer && device.is_privateuseone() ? tracer(kernel, device, launch) : launch(); };
    return is_profiling ? profile_launch(kernel, device, traced) : traced();
}

void bind_profile(pybind11::module_ &module) {
    module.def("start_profile", start_profile).def("stop_profile", stop_profile);
}

} // namespace opdock_torch
