#include "distributed/sync_batch_norm.h"

#include "core/tensor.h"
#include "distributed/backend.h"
#include "distributed/foreign_group.h"

namespace opdock_torch {
namespace {

// Runs `body` with an opdock group of the ranks, or with NULL if there is no other rank.
void with_group_of(c10d::ProcessGroup *ranks, c10::Device device, c10::function_ref<void(opdock_group *)> body) {
    if (!ranks || ranks->getSize() == 1) {
        body(nullptr);
    } else if (const std::shared_ptr<Communicator> own = communicator_of(*ranks, device.type())) {
        own->with_group(device, body);
    } else {
        with_foreign_group(*ranks, device, body);
    }
}

} // namespace

void sync_batch_norm_forward(c10d::ProcessGroup *ranks, const at::Tensor &input, const at::Tensor &weight,
                             const at::Tensor &bias, const RunningUpdate &running, const at::Tensor &output,
                             const Statistics &statistics) {
    const Context context(input.device());
    with_group_of(ranks, input.device(), [&](opdock_group *group) {
        LazyOutputs buffers;
        const at::Tensor running_mean = buffers.writable(running.mean);
        const at::Tensor running_var = buffers.writable(running.variance);
        check(context.launch("sync_batch_norm_forward", api().opdock_sync_batch_norm_forward, group,
                             Borrowed(materialized(input)), Borrowed(materialized(weight)),
                             Borrowed(materialized(bias)), Borrowed(running_mean), Borrowed(running_var),
                             running.momentum, running.eps, Borrowed(output), Borrowed(statistics.mean),
                             Borrowed(statistics.invstd), Borrowed(statistics.count)));
        buffers.write_back();
    });
}

void sync_batch_norm_backward(c10d::ProcessGroup *ranks, const at::Tensor &grad_output, const at::Tensor &input,
                              const at::Tensor &weight, const Statistics &statistics, const Gradients &gradients) {
    const Context context(input.device());
    with_group_of(ranks, input.device(), [&](opdock_group *group) {
        check(context.launch("sync_batch_norm_backward", api().opdock_sync_batch_norm_backward, group,
                             Borrowed(materialized(grad_output)), Borrowed(materialized(input)),
                             Borrowed(materialized(weight)), Borrowed(statistics.mean), Borrowed(statistics.invstd),
                             Borrowed(statistics.count), Borrowed(gradients.input), Borrowed(gradients.weight),
                             Borrowed(gradients.bias)));
    });
}

} // namespace opdock_torch
