// What opdock/device and the checker call to compare kernels with the CPU.
#include "device/bind_debug.h"

#include "core/library.h"

#include <pybind11/stl.h>

#include <mutex>

namespace opdock_torch {
namespace {

std::mutex log_mutex;
auto &kept_log = *new std::vector<std::string>;

void keep_log() {
    auto logger = sized<opdock_logger>();
    logger.write = [](void *, int32_t, const char *message) {
        const std::lock_guard lock(log_mutex);
        kept_log.emplace_back(message);
    };
    check(api().opdock_logger_set(&logger));
}

std::vector<std::string> take_log() {
    const std::lock_guard lock(log_mutex);
    return std::exchange(kept_log, {});
}

template <int32_t WHICH> void set_switch(const std::string &patterns) {
    check(api().opdock_debug_set(WHICH, patterns.c_str()));
}

void set_folder(const std::string &folder) { check(api().opdock_debug_folder_set(folder.c_str())); }

// Whether the device has a kernel for the operator, and how many calls of it were compared, differed, or were declined.
std::tuple<bool, uint64_t, uint64_t, uint64_t> kernel_counts(const std::string &op, const std::string &device) {
    const opdock_route_info route = opdock::Op(op).route(opdock::Device(device));
    return {route.route == OPDOCK_ROUTE_NATIVE, route.compared_calls, route.mismatched_calls, route.declined_calls};
}

} // namespace

void bind_debug(pybind11::module_ module) {
    module.def("keep_log", keep_log)
        .def("take_log", take_log)
        .def("compare", set_switch<OPDOCK_DEBUG_COMPARE>)
        .def("capture", set_switch<OPDOCK_DEBUG_CAPTURE>)
        .def("trace", set_switch<OPDOCK_DEBUG_TRACE>)
        .def("set_debug_folder", set_folder)
        .def("kernel_counts", kernel_counts);
}

} // namespace opdock_torch
