#include "distributed/sync_batch_norm.h"

#include "core/devices.h"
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

bool runs_fused(c10::Device device) {
    if (!device.is_privateuseone() || !private_use_hooks.device) {
        return device.is_cpu();
    }
    static const std::array pieces{opdock::Op("fused_batch_norm_elemt"), opdock::Op("fused_batch_norm_backward_reduce"),
                                   opdock::Op("fused_batch_norm_backward_elemt")};
    static const std::array whole{opdock::Op("fused_batch_norm_forward"), opdock::Op("fused_batch_norm_backward")};
    const auto route = [&](const opdock::Op &op) { return op.route(device_behind(device)).route; };
    const auto is_native = [&](const opdock::Op &op) { return route(op) == OPDOCK_ROUTE_NATIVE; };
    const auto stays_there = [&](const opdock::Op &op) { return is_native(op) || route(op) == OPDOCK_ROUTE_COMPOSITE; };
    return std::ranges::all_of(pieces, stays_there) || std::ranges::all_of(whole, is_native);
}

void sync_batch_norm_forward(c10d::ProcessGroup *ranks, const at::Tensor &input, const at::Tensor &weight,
                             const at::Tensor &bias, const RunningUpdate &running, const at::Tensor &output,
                             const BorrowedStatistics &statistics) {
    const Context context(input.device());
    with_group_of(ranks, input.device(), [&](opdock_group *group) {
        LazyOutputs buffers;
        const at::Tensor running_mean = buffers.writable(running.mean);
        const at::Tensor running_var = buffers.writable(running.variance);
        check(context.launch("sync_batch_norm_forward", api().opdock_sync_batch_norm_forward, group,
                             Borrowed(materialized(input)), Borrowed(materialized(weight)),
                             Borrowed(materialized(bias)), Borrowed(running_mean), Borrowed(running_var),
                             running.momentum, running.eps, Borrowed(output), &statistics.mean,
                             &statistics.invstd, &statistics.count));
        buffers.write_back();
    });
}

void sync_batch_norm_backward(c10d::ProcessGroup *ranks, const at::Tensor &grad_output, const at::Tensor &input,
                              const at::Tensor &weight, const BorrowedStatistics &statistics,
                              const Gradients &gradients) {
    const Context context(input.device());
    with_group_of(ranks, input.device(), [&](opdock_group *group) {
        check(context.launch("sync_batch_norm_backward", api().opdock_sync_batch_norm_backward, group,
                             Borrowed(materialized(grad_output)), Borrowed(materialized(input)),
                             Borrowed(materialized(weight)), &statistics.mean, &statistics.invstd,
                             &statistics.count, Borrowed(gradients.input), Borrowed(gradients.weight),
                             Borrowed(gradients.bias)));
    });
}

void fused_batch_norm_forward(c10d::ProcessGroup *ranks, const at::Tensor &input, const at::Tensor &residual,
                              const at::Tensor &weight, const at::Tensor &bias, const RunningUpdate &running,
                              const at::Tensor &output, const at::Tensor &mask, const BorrowedStatistics &statistics) {
    static const opdock::Op forward("fused_batch_norm_forward");
    const Context context(input.device());
    with_group_of(ranks, input.device(), [&](opdock_group *group) {
        LazyOutputs buffers;
        const at::Tensor running_mean = buffers.writable(running.mean);
        const at::Tensor running_var = buffers.writable(running.variance);
        context.call(forward, group, Borrowed(materialized(input)), Borrowed(materialized(residual)),
                     Borrowed(materialized(weight)), Borrowed(materialized(bias)), Borrowed(running_mean),
                     Borrowed(running_var), running.momentum, running.eps, Borrowed(output), Borrowed(mask),
                     &statistics.mean, &statistics.invstd, &statistics.count);
        buffers.write_back();
    });
}

void fused_batch_norm_backward(c10d::ProcessGroup *ranks, const at::Tensor &grad_output, const at::Tensor &mask,
                               const at::Tensor &input, const at::Tensor &weight, const BorrowedStatistics &statistics,
                               const Gradients &gradients) {
    static const opdock::Op backward("fused_batch_norm_backward");
    const Context context(input.device());
    with_group_of(ranks, input.device(), [&](opdock_group *group) {
        context.call(backward, group, Borrowed(materialized(grad_output)), Borrowed(mask),
                     Borrowed(materialized(input)), Borrowed(materialized(weight)), &statistics.mean,
                     &statistics.invstd, &statistics.count, Borrowed(gradients.input),
                     Borrowed(gradients.residual), Borrowed(gradients.weight), Borrowed(gradients.bias));
    });
}

at::Tensor fused_batch_norm_inference(const at::Tensor &input, const at::Tensor &residual, const at::Tensor &weight,
                                      const at::Tensor &bias, const RunningUpdate &running) {
    static const opdock::Op elemt("fused_batch_norm_elemt");
    const c10::ScalarType type = statistic_options(input).dtype().toScalarType();
    const at::Tensor mean = materialized(running.mean.to(type));
    const at::Tensor invstd = running.variance.to(type).add(running.eps).rsqrt_();
    const at::Tensor output = new_like(input);
    Context(input.device())
        .call(elemt, Borrowed(materialized(input)), Borrowed(materialized(residual)), Borrowed(materialized(weight)),
              Borrowed(materialized(bias)), Borrowed(mean), Borrowed(invstd), Borrowed(output), nullptr);
    return output;
}

} // namespace opdock_torch
