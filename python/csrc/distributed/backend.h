#pragma once

#include "distributed/communicator.h"

#include <torch/csrc/distributed/c10d/Backend.hpp>

namespace opdock_torch {

// Returns once all ranks have joined.
c10::intrusive_ptr<c10d::Backend> make_backend(Rendezvous rendezvous);

// NULL for another kind of backend.
std::shared_ptr<Communicator> communicator_of(c10d::Backend &backend);

} // namespace opdock_torch
