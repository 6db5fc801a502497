#include "distributed/sync_batch_norm.h"

#include "core/tensor.h"
#include "distributed/backend.h"

namespace opdock_torch {
namespace {

// False, with nothing done, if the ranks have another backend.
bool with_own_group(c10d::ProcessGroup *ranks, c10::Device device, c10::function_ref<void(opdock_group *)> body) {
    if (!ranks || ranks->getSize() == 1) {
        body(nullptr);
        return true;
    }
    const std::shared_ptr<Communicator> own = communicator_of(*ranks, device.type());
    if (own) {
        own->with_group(device, body);
    }
    return own != nullptr;
}

// A backend may then use the current stream, and give no work.
template <class Options> Options synchronous() {
    Options options;
    options.asyncOp = false;
    return options;
}

void wait_for(const c10::intrusive_ptr<c10d::Work> &work) {
    if (work) {
        work->wait();
    }
}

// Torch has renamed the method, and deprecates its older name.
void all_gather(auto &ranks, at::Tensor &all, at::Tensor &own) {
    if constexpr (requires { ranks.all_gather_single(all, own); }) {
        wait_for(ranks.all_gather_single(all, own, synchronous<c10d::AllgatherOptions>()));
    } else {
        wait_for(ranks._allgather_base(all, own, synchronous<c10d::AllgatherOptions>()));
    }
}

// Every rank's moments and count, sent as one record of 64-bit words so that the count stays exact.
std::pair<at::Tensor, at::Tensor> gather_moments(const Context &context, c10d::ProcessGroup &ranks,
                                                 const at::Tensor &input, c10::ScalarType type) {
    const int64_t channels = input.size(1), per_word = sizeof(int64_t) / c10::elementSize(type);
    const int64_t words = 1 + (3 * channels + per_word - 1) / per_word;
    const auto moments_in = [&](const at::Tensor &records) {
        return records.view(type).narrow(-1, per_word, 3 * channels).unflatten(-1, {3, channels});
    };
    at::Tensor own = input.new_empty({words}, c10::kLong), all = own.new_empty({ranks.getSize() * words});
    static const opdock::Op moments("batch_norm_moments");
    context.call(moments, Borrowed(input), Borrowed(moments_in(own)), Borrowed(own.narrow(0, 0, 1)));
    all_gather(ranks, all, own);
    const at::Tensor records = all.view({-1, words});
    return {moments_in(records), records.select(1, 0)};
}

} // namespace

void sync_batch_norm_forward(c10d::ProcessGroup *ranks, const at::Tensor &input, const at::Tensor &weight,
                             const at::Tensor &bias, const RunningUpdate &running, const at::Tensor &output,
                             const Statistics &statistics) {
    const Context context(input.device());
    const auto whole_layer = [&](opdock_group *group) {
        check(api().opdock_sync_batch_norm_forward(context, group, Borrowed(input), Borrowed(weight), Borrowed(bias),
                                                   Borrowed(running.mean), Borrowed(running.variance), running.momentum,
                                                   running.eps, Borrowed(output), Borrowed(statistics.mean),
                                                   Borrowed(statistics.invstd), Borrowed(statistics.count)));
    };
    if (with_own_group(ranks, input.device(), whole_layer)) {
        return;
    }
    const auto [moments, counts] = gather_moments(context, *ranks, input, statistics.mean.scalar_type());
    merge_moments(context, moments, counts, running, statistics);
    check(api().opdock_batch_norm_elemt(context, Borrowed(input), Borrowed(weight), Borrowed(bias),
                                        Borrowed(statistics.mean), Borrowed(statistics.invstd), Borrowed(output)));
}

void sync_batch_norm_backward(c10d::ProcessGroup *ranks, const at::Tensor &grad_output, const at::Tensor &input,
                              const at::Tensor &weight, const Statistics &statistics, const Gradients &gradients) {
    const Context context(input.device());
    const Borrowed mean(statistics.mean), invstd(statistics.invstd), count(statistics.count);
    const auto whole_layer = [&](opdock_group *group) {
        check(api().opdock_sync_batch_norm_backward(context, group, Borrowed(grad_output), Borrowed(input),
                                                    Borrowed(weight), mean, invstd, count, Borrowed(gradients.input),
                                                    Borrowed(gradients.weight), Borrowed(gradients.bias)));
    };
    if (with_own_group(ranks, input.device(), whole_layer)) {
        return;
    }
    Tensors sums{statistics.mean.new_empty({2, input.size(1)})};
    const at::Tensor sum_dy = sums[0][0], sum_dy_xmu = sums[0][1];
    check(api().opdock_batch_norm_backward_reduce(context, Borrowed(grad_output), Borrowed(input), mean, invstd,
                                                  Borrowed(sum_dy), Borrowed(sum_dy_xmu), Borrowed(gradients.weight),
                                                  Borrowed(gradients.bias)));
    wait_for(ranks->allreduce(sums, synchronous<c10d::AllreduceOptions>()));
    if (gradients.input.defined()) {
        check(api().opdock_batch_norm_backward_elemt(context, Borrowed(grad_output), Borrowed(input), mean, invstd,
                                                     Borrowed(weight), Borrowed(sum_dy), Borrowed(sum_dy_xmu), count,
                                                     Borrowed(gradients.input)));
    }
}

} // namespace opdock_torch
