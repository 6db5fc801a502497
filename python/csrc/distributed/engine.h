// Torch's gloo as opdock's transport between hosts.
#pragma once

#include "core/library.h"

#include <torch/csrc/distributed/c10d/Store.hpp>

namespace opdock_torch {

// Gloo meets in `store`, and waits `timeout` at most for that and for a collective.
opdock_transport_desc gloo_engine(c10::intrusive_ptr<c10d::Store> store, std::chrono::milliseconds timeout);

} // namespace opdock_torch
