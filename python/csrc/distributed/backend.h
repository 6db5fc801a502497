// The `opdock` backend of torch.distributed.
#pragma once

#include "distributed/communicator.h"

#include <pybind11/pybind11.h>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

namespace opdock_torch {

inline constexpr const char *BACKEND_NAME = "opdock";

// Returns once all ranks have joined. `global_ranks` has each one's number in the default group.
c10::intrusive_ptr<c10d::Backend> make_backend(const Rendezvous &rendezvous, std::vector<uint64_t> global_ranks);

// Adds the methods that torch calls from Python, and that its base class lacks there.
void bind_backend_class(pybind11::module_ &module);

// The backend, of any kind, that serves that type of device. NULL if none does.
c10::intrusive_ptr<c10d::Backend> backend_of(c10d::ProcessGroup &ranks, c10::DeviceType type);

// NULL if another kind of backend, or none, serves that type of device there.
std::shared_ptr<Communicator> communicator_of(c10d::ProcessGroup &ranks, c10::DeviceType type);

} // namespace opdock_torch
