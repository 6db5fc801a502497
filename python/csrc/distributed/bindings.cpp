#include "core/bindings.h"

#include "distributed/backend.h"

#include <pybind11/chrono.h>
#include <torch/csrc/utils/pybind.h>

namespace opdock_torch {

void bind_distributed(py::module_ &module) {
    using Unlocked = py::call_guard<py::gil_scoped_release>;
    module.def(
        "make_backend",
        [](c10::intrusive_ptr<c10d::Store> store, int rank, int size, std::chrono::milliseconds timeout) {
            return make_backend({std::move(store), rank, size, timeout});
        },
        Unlocked());
    module.def("communicator_of", [](c10d::Backend &backend) -> std::shared_ptr<GroupOwner> {
        return communicator_of(backend);
    });
    module.def("close_communicators", Communicator::close_all, Unlocked());
}

} // namespace opdock_torch
