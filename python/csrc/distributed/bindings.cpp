#include "core/bindings.h"

#include "distributed/backend.h"
#include "distributed/lazy_views.h"
#include "distributed/watchdog.h"

#include <pybind11/chrono.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

namespace opdock_torch {
namespace {

using StorePtr = c10::intrusive_ptr<c10d::Store>;

auto join_as_backend(StorePtr store, int rank, int size, std::chrono::milliseconds timeout, bool serves_devices,
                     std::vector<uint64_t> global_ranks) {
    start_watchdog();
    const py::gil_scoped_release unlocked;
    return make_backend({store, rank, size, timeout, serves_devices}, std::move(global_ranks));
}

auto join_as_communicator(StorePtr store, int rank, int size, std::chrono::milliseconds timeout) {
    start_watchdog();
    const py::gil_scoped_release unlocked;
    return Communicator::connect({store, rank, size, timeout});
}

// For the interpreter's exit, after which no thread may touch a tensor.
void close_communicators() {
    stop_watchdog();
    const py::gil_scoped_release unlocked;
    for (const auto &communicator : Communicator::all()) {
        communicator->abandon();
    }
}

} // namespace

void bind_distributed(py::module_ &module) {
    pass_lazy_views_to_backend();
    bind_backend_class(module);
    py::class_<Communicator, std::shared_ptr<Communicator>>(module, "Communicator");
    module.def("make_backend", join_as_backend);
    module.def("connect", join_as_communicator);
    module.def("host_communicator_of", [](c10d::ProcessGroup &ranks) { return communicator_of(ranks, c10::kCPU); });
    module.def("close_communicators", close_communicators);
}

} // namespace opdock_torch
