// Sync batch norm's two passes, plain or fused, without autograd.
//
// Each is one call of the library's whole-layer operator, whatever the backend of the process group. Without a process
// group, this rank's batch is the whole batch.
#pragma once

#include "distributed/batch_norm_tensors.h"

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

namespace opdock_torch {

// Those that are not wanted are undefined.
struct Gradients {
    at::Tensor input, weight, bias, residual;
};

// Whether the device runs the fused operators itself. If not, torch's addition and ReLU serve better than the host.
bool runs_fused(c10::Device device);

void sync_batch_norm_forward(c10d::ProcessGroup *ranks, const at::Tensor &input, const at::Tensor &weight,
                             const at::Tensor &bias, const RunningUpdate &running, const at::Tensor &output,
                             const BorrowedStatistics &statistics);

void sync_batch_norm_backward(c10d::ProcessGroup *ranks, const at::Tensor &grad_output, const at::Tensor &input,
                              const at::Tensor &weight, const BorrowedStatistics &statistics,
                              const Gradients &gradients);

// `residual` and `mask` may be undefined.
void fused_batch_norm_forward(c10d::ProcessGroup *ranks, const at::Tensor &input, const at::Tensor &residual,
                              const at::Tensor &weight, const at::Tensor &bias, const RunningUpdate &running,
                              const at::Tensor &output, const at::Tensor &mask, const BorrowedStatistics &statistics);

void fused_batch_norm_backward(c10d::ProcessGroup *ranks, const at::Tensor &grad_output, const at::Tensor &mask,
                               const at::Tensor &input, const at::Tensor &weight, const BorrowedStatistics &statistics,
                               const Gradients &gradients);

// With the running statistics, which stay as they are.
at::Tensor fused_batch_norm_inference(const at::Tensor &input, const at::Tensor &residual, const at::Tensor &weight,
                                      const at::Tensor &bias, const RunningUpdate &running);

} // namespace opdock_torch
