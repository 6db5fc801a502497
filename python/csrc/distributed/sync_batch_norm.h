// Sync batch norm's two passes, without autograd. Without a process group they are plain batch norm.
//
// Over the `opdock` backend each is one call of the whole-layer operator. Over any other, opdock's pieces stand around
// that backend's own collective, since a second communicator beside it could deadlock.
#pragma once

#include "core/batch_norm.h"

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

namespace opdock_torch {

// Those that are not wanted are undefined.
struct Gradients {
    at::Tensor input, weight, bias;
};

void sync_batch_norm_forward(c10d::ProcessGroup *ranks, const at::Tensor &input, const at::Tensor &weight,
                             const at::Tensor &bias, const RunningUpdate &running, const at::Tensor &output,
                             const Statistics &statistics);

void sync_batch_norm_backward(c10d::ProcessGroup *ranks, const at::Tensor &grad_output, const at::Tensor &input,
                              const at::Tensor &weight, const Statistics &statistics, const Gradients &gradients);

} // namespace opdock_torch
