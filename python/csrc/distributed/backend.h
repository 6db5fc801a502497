#pragma once

#include "distributed/communicator.h"

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

namespace opdock_torch {

// Returns once all ranks have joined.
c10::intrusive_ptr<c10d::Backend> make_backend(Rendezvous rendezvous);

// NULL if another kind of backend, or none, serves that type of device there.
std::shared_ptr<Communicator> communicator_of(c10d::ProcessGroup &ranks, c10::DeviceType type);

} // namespace opdock_torch
