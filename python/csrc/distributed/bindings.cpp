#include "core/bindings.h"

#include "distributed/backend.h"

#include <pybind11/chrono.h>
#include <torch/csrc/utils/pybind.h>

namespace opdock_torch {

void bind_distributed(py::module_ &module) {
    using Store = c10::intrusive_ptr<c10d::Store>;
    module.def(
        "make_backend",
        [](Store store, int rank, int size, std::chrono::milliseconds timeout) {
            return make_backend({std::move(store), rank, size, timeout});
        },
        Unlocked());
    py::class_<Communicator, std::shared_ptr<Communicator>>(module, "Communicator");
    module.def(
        "connect",
        [](Store store, int rank, int size, std::chrono::milliseconds timeout) {
            return Communicator::connect({std::move(store), rank, size, timeout});
        },
        Unlocked());
    module.def("host_communicator_of", [](c10d::ProcessGroup &ranks) { return communicator_of(ranks, c10::kCPU); });
    module.def("close_communicators", Communicator::close_all, Unlocked());
}

} // namespace opdock_torch
