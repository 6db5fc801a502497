// Torch's batch norm, through the adapter's batch-norm kernels.
#include "core/batch_norm.h"
#include "core/tensor.h"
#include "device/kernels.h"
#include "device/transfer.h"

#include <ATen/ops/empty.h>

namespace opdock_torch {
namespace {

bool suits_opdock(const at::Tensor &input) {
    const c10::ScalarType type = input.scalar_type();
    return input.dim() >= 2 && input.dim() <= 5 && input.numel() != 0 &&
           (type == c10::kFloat || type == c10::kDouble || type == c10::kHalf || type == c10::kBFloat16);
}

at::Tensor new_data(const at::Tensor &input) {
    return at::empty(input.sizes(), input.options(), input.suggest_memory_format());
}

// Uploaded, since filling is an operator that the adapter may lack.
at::Tensor constant(c10::IntArrayRef sizes, int64_t value, at::TensorOptions options) {
    return upload_without_waiting(at::empty(sizes, options.device(c10::kCPU)).fill_(value), options.device());
}

at::Tensor count_of(int64_t count, const at::Tensor &input) {
    return constant({1}, count, input.options().dtype(c10::kLong));
}

// No operator only turns a variance into an inverse deviation. So this gives `batch_norm_merge_moments` the running
// buffers as the moments of a batch of one element.
Statistics from_running(const at::Tensor &input, const at::Tensor &mean, const at::Tensor &variance, double eps) {
    TORCH_CHECK(mean.defined() && variance.defined(), "evaluation needs running_mean and running_var");
    const at::Tensor moments = constant({1, 3, input.size(1)}, 0, statistic_options(input));
    moments[0][0].copy_(mean);
    moments[0][2].copy_(variance);
    const Statistics merged = Statistics::for_input(input);
    merge_moments(Context(input.device()), moments, count_of(1, input), {{}, {}, 0, eps}, merged);
    return merged;
}

} // namespace

void run_batch_norm(const Operator &op, Stack *stack) {
    const std::span<c10::IValue> arguments = arguments_of(op, *stack);
    const at::Tensor input = arguments[0].toTensor();
    if (!suits_opdock(input)) {
        return run_operator(op, stack);
    }
    const BelowAutograd below_autograd;
    const Context context(device_of_call(op, arguments));
    const at::Tensor weight = tensor_or_none(arguments[1]);
    const at::Tensor bias = tensor_or_none(arguments[2]);
    const at::Tensor running_mean = tensor_or_none(arguments[3]);
    const at::Tensor running_var = tensor_or_none(arguments[4]);
    const bool training = arguments[5].toBool();
    const double momentum = arguments[6].toDouble();
    const double eps = arguments[7].toDouble();
    const at::Tensor output = new_data(input);
    if (training) {
        const auto [mean, invstd, count] = Statistics::for_input(input);
        check(context.launch("sync_batch_norm_forward", api().opdock_sync_batch_norm_forward, nullptr, Borrowed(input),
                             Borrowed(weight), Borrowed(bias), Borrowed(running_mean), Borrowed(running_var), momentum,
                             eps, Borrowed(output), Borrowed(mean), Borrowed(invstd), Borrowed(count)));
        return finish(op, *stack, {output, mean, invstd});
    }
    const auto [mean, invstd, _] = from_running(input, running_mean, running_var, eps);
    check(context.launch("batch_norm_elemt", api().opdock_batch_norm_elemt, Borrowed(input), Borrowed(weight),
                         Borrowed(bias), Borrowed(mean), Borrowed(invstd), Borrowed(output)));
    finish(op, *stack, {output, mean.new_empty({0}), mean.new_empty({0})});
}

void run_batch_norm_backward(const Operator &op, Stack *stack) {
    const std::span<c10::IValue> arguments = arguments_of(op, *stack);
    const at::Tensor grad_output = arguments[0].toTensor();
    const at::Tensor input = arguments[1].toTensor();
    if (!suits_opdock(input)) {
        return run_operator(op, stack);
    }
    const BelowAutograd below_autograd;
    const Context context(device_of_call(op, arguments));
    const at::Tensor weight = tensor_or_none(arguments[2]);
    const bool training = arguments[7].toBool();
    const c10::List<bool> wanted = arguments[9].toBoolList();
    const auto new_parameter = [&] {
        return weight.defined() ? weight.new_empty(weight.sizes()) : new_statistic(input);
    };
    const at::Tensor grad_input = wanted[0] ? new_data(input) : at::Tensor();
    const at::Tensor grad_weight = wanted[1] ? new_parameter() : at::Tensor();
    const at::Tensor grad_bias = wanted[2] ? new_parameter() : at::Tensor();
    if (training) {
        const at::Tensor mean = arguments[5].toTensor().to(statistic_options(input));
        const at::Tensor invstd = arguments[6].toTensor().to(statistic_options(input));
        const at::Tensor count = count_of(input.numel() / input.size(1), input);
        check(context.launch("sync_batch_norm_backward", api().opdock_sync_batch_norm_backward, nullptr,
                             Borrowed(grad_output), Borrowed(input), Borrowed(weight), Borrowed(mean), Borrowed(invstd),
                             Borrowed(count), Borrowed(grad_input), Borrowed(grad_weight), Borrowed(grad_bias)));
        return finish(op, *stack, {grad_input, grad_weight, grad_bias});
    }
    const at::Tensor running_mean = tensor_or_none(arguments[3]);
    const at::Tensor running_var = tensor_or_none(arguments[4]);
    const double eps = arguments[8].toDouble();
    const auto [mean, invstd, _] = from_running(input, running_mean, running_var, eps);
    if (grad_weight.defined() || grad_bias.defined()) {
        check(context.launch("batch_norm_backward_reduce", api().opdock_batch_norm_backward_reduce,
                             Borrowed(grad_output), Borrowed(input), Borrowed(mean), Borrowed(invstd), nullptr, nullptr,
                             Borrowed(grad_weight), Borrowed(grad_bias)));
    }
    if (grad_input.defined()) {
        // With fixed statistics the gradient is only scaled.
        const at::Tensor zeros = constant(mean.sizes(), 0, mean.options());
        check(context.launch("batch_norm_elemt", api().opdock_batch_norm_elemt, Borrowed(grad_output), Borrowed(weight),
                             nullptr, Borrowed(zeros), Borrowed(invstd), Borrowed(grad_input)));
    }
    finish(op, *stack, {grad_input, grad_weight, grad_bias});
}

} // namespace opdock_torch
