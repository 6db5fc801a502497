// What `SyncBatchNorm` shares with the device's batch norm.
#pragma once

#include "core/context.h"

namespace opdock_torch {

struct Statistics {
    at::Tensor mean, invstd, count;

    // Room for those of `input`.
    static Statistics for_input(const at::Tensor &input);
};

// The running buffers may be undefined.
struct RunningUpdate {
    at::Tensor mean, variance;
    double momentum, eps;
};

at::TensorOptions statistic_options(const at::Tensor &input);

// Room for one statistic of each channel.
at::Tensor new_statistic(const at::Tensor &input);

// `batch_norm_merge_moments`.
void merge_moments(const Context &context, const at::Tensor &moments, const at::Tensor &counts,
                   const RunningUpdate &running, const Statistics &merged);

} // namespace opdock_torch
