// Sync and fused batch norm for Python: under autograd for eager calls, and as bare passes for traced operators.
#include "core/bindings.h"
#include "core/tensor.h"
#include "distributed/sync_batch_norm.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/TracerMode.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/utils/pybind.h>

namespace opdock_torch {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using MaybeTensor = std::optional<at::Tensor>;

at::Tensor or_undefined(const MaybeTensor &tensor) { return tensor.value_or(at::Tensor()); }

at::Tensor new_like_if(bool wanted, const at::Tensor &like) { return wanted ? new_like(like) : at::Tensor(); }

// Ties a gradient to all that it depends on. Otherwise a second derivative would take it for a constant.
struct NoSecondDerivative : torch::autograd::Function<NoSecondDerivative> {
    static at::Tensor forward(AutogradContext *, const at::Tensor &gradient, const at::Tensor & /*grad_output*/,
                              const at::Tensor & /*input*/, const MaybeTensor & /*weight*/) {
        return gradient.detach();
    }

    static variable_list backward(AutogradContext *, const variable_list &) {
        TORCH_CHECK_NOT_IMPLEMENTED(false, "opdock: SyncBatchNorm and fused batch norm have no second derivative");
    }
};

// What follows the normalisation. ReLU keeps a mask only if there may be a backward pass.
enum class Ending { NONE, RELU, RELU_WITHOUT_BACKWARD };

struct SyncBatchNorm : torch::autograd::Function<SyncBatchNorm> {
    static at::Tensor forward(AutogradContext *saved, const at::Tensor &input, const MaybeTensor &weight,
                              const MaybeTensor &bias, const MaybeTensor &residual, const RunningUpdate &running,
                              c10d::ProcessGroup *ranks, Ending ending) {
        const at::Tensor output = new_like(input);
        const at::Tensor mask = ending == Ending::RELU ? new_mask(input) : at::Tensor();
        const at::Tensor scale = or_undefined(weight);
        const at::Tensor shift = or_undefined(bias);
        const at::Tensor packed = new_packed_statistics(input);
        const BorrowedStatistics statistics(packed, input);
        if (ending == Ending::NONE) {
            sync_batch_norm_forward(ranks, input, scale, shift, running, output, statistics);
        } else {
            fused_batch_norm_forward(ranks, input, or_undefined(residual), scale, shift, running, output, mask,
                                     statistics);
        }
        saved->save_for_backward({input, scale, shift, packed, mask});
        if (ranks) {
            saved->saved_data["ranks"] = c10::intrusive_ptr<c10d::ProcessGroup>::reclaim_copy(ranks);
        }
        if (residual) {
            saved->saved_data["has_residual"] = true;
        }
        return output;
    }

    static variable_list backward(AutogradContext *saved, const variable_list &grad_outputs) {
        const variable_list tensors = saved->get_saved_variables();
        const at::Tensor &grad_output = grad_outputs[0];
        const at::Tensor &input = tensors[0];
        const at::Tensor &weight = tensors[1];
        const at::Tensor &bias = tensors[2];
        const BorrowedStatistics statistics(tensors[3], input);
        const at::Tensor &mask = tensors[4];
        const auto owner = saved->saved_data["ranks"].toOptional<c10::intrusive_ptr<c10d::ProcessGroup>>();
        c10d::ProcessGroup *ranks = owner ? owner->get() : nullptr;
        const at::Tensor like_residual = saved->saved_data.count("has_residual") ? input : at::Tensor();
        // Autograd numbers only the inputs that are present.
        size_t edge = 0;
        const auto new_gradient = [&](const at::Tensor &of) {
            return new_like_if(of.defined() && saved->needs_input_grad(edge++), of);
        };
        Gradients gradients{new_gradient(input), new_gradient(weight), new_gradient(bias), new_gradient(like_residual)};
        if (mask.defined()) {
            fused_batch_norm_backward(ranks, grad_output, mask, input, weight, statistics, gradients);
        } else {
            sync_batch_norm_backward(ranks, grad_output, input, weight, statistics, gradients);
        }
        for (at::Tensor *gradient : {&gradients.input, &gradients.weight, &gradients.bias, &gradients.residual}) {
            if (at::GradMode::is_enabled() && gradient->defined()) {
                *gradient = NoSecondDerivative::apply(*gradient, grad_output, input, MaybeTensor(weight));
            }
        }
        return {gradients.input, gradients.weight, gradients.bias, gradients.residual, {}, {}, {}};
    }
};

// On small batches, torch's `add_` would take a tenth of the layer's time.
void count_batch(const MaybeTensor &counter) {
    if (!counter) {
        return;
    }
    const at::Tensor &batches = *counter;
    if (batches.is_cpu() && batches.scalar_type() == c10::kLong && batches.numel() == 1 && !is_lazy(batches)) {
        batches.unsafeGetTensorImpl()->bump_version();
        ++*batches.mutable_data_ptr<int64_t>();
    } else {
        batches.add_(1);
    }
}

// False if a tracer or a tensor subclass has to see the call, or the kernels cannot take its dimensions.
template <class... Others> bool can_run_directly(const at::Tensor &input, const Others &...others) {
    const bool has_subclass = at::isTensorSubclassLike(input) || ((others && at::isTensorSubclassLike(*others)) || ...);
    return !has_subclass && 2 <= input.dim() && input.dim() <= 5 && !at::tracer::impl::is_dispatch_enabled();
}

// False if the addition would broadcast or promote, too.
bool can_fuse(const at::Tensor &input, const MaybeTensor &residual) {
    const auto is_dense = [](const at::Tensor &data) { return data.layout() == c10::kStrided && !data.is_nested(); };
    if (!is_dense(input) || !runs_fused(input.device())) {
        return false;
    }
    return !residual || (is_dense(*residual) && residual->sizes() == input.sizes() &&
                         residual->scalar_type() == input.scalar_type() && residual->device() == input.device());
}

template <class... Others> bool needs_backward(const at::Tensor &input, const Others &...others) {
    return at::GradMode::is_enabled() && (input.requires_grad() || ((others && others->requires_grad()) || ...));
}

// This and the next two give None, with nothing done, for a call that they cannot run.
MaybeTensor eager_layer(const at::Tensor &input, const MaybeTensor &weight, const MaybeTensor &bias,
                        const MaybeTensor &running_mean, const MaybeTensor &running_var, const MaybeTensor &batches,
                        double momentum, double eps, c10d::ProcessGroup *ranks) {
    if (!can_run_directly(input, weight, bias, running_mean, running_var, batches)) {
        return std::nullopt;
    }
    const RunningUpdate running{or_undefined(running_mean), or_undefined(running_var), momentum, eps};
    at::Tensor output = SyncBatchNorm::apply(input, weight, bias, MaybeTensor(), running, ranks, Ending::NONE);
    count_batch(batches);
    return output;
}

MaybeTensor eager_fused_layer(const at::Tensor &input, const MaybeTensor &residual, const MaybeTensor &weight,
                              const MaybeTensor &bias, const MaybeTensor &running_mean, const MaybeTensor &running_var,
                              const MaybeTensor &batches, double momentum, double eps, c10d::ProcessGroup *ranks) {
    if (!can_run_directly(input, residual, weight, bias, running_mean, running_var, batches) ||
        !can_fuse(input, residual)) {
        return std::nullopt;
    }
    const RunningUpdate running{or_undefined(running_mean), or_undefined(running_var), momentum, eps};
    const Ending ending = needs_backward(input, residual, weight, bias) ? Ending::RELU : Ending::RELU_WITHOUT_BACKWARD;
    at::Tensor output = SyncBatchNorm::apply(input, weight, bias, residual, running, ranks, ending);
    count_batch(batches);
    return output;
}

MaybeTensor eager_fused_inference(const at::Tensor &input, const MaybeTensor &residual, const MaybeTensor &weight,
                                  const MaybeTensor &bias, const MaybeTensor &running_mean,
                                  const MaybeTensor &running_var, double eps) {
    const bool has_tangents = torch::autograd::ForwardADLevel::try_get_by_idx(0) != nullptr;
    if (!running_mean || !running_var || has_tangents || needs_backward(input, residual, weight, bias) ||
        !can_run_directly(input, residual, weight, bias, running_mean, running_var) || !can_fuse(input, residual)) {
        return std::nullopt;
    }
    return fused_batch_norm_inference(input, or_undefined(residual), or_undefined(weight), or_undefined(bias),
                                      {*running_mean, *running_var, 0, eps});
}

auto forward_pass(const at::Tensor &input, const MaybeTensor &weight, const MaybeTensor &bias,
                  const MaybeTensor &running_mean, const MaybeTensor &running_var, double momentum, double eps,
                  c10d::ProcessGroup *ranks) {
    const at::Tensor output = new_like(input);
    const Statistics statistics = Statistics::for_input(input);
    const RunningUpdate running{or_undefined(running_mean), or_undefined(running_var), momentum, eps};
    sync_batch_norm_forward(ranks, input, or_undefined(weight), or_undefined(bias), running, output, statistics);
    return std::tuple(output, statistics.mean, statistics.invstd, statistics.count);
}

auto backward_pass(const at::Tensor &grad_output, const at::Tensor &input, const MaybeTensor &weight,
                   const MaybeTensor &bias, const at::Tensor &mean, const at::Tensor &invstd, const at::Tensor &count,
                   c10d::ProcessGroup *ranks) {
    const Gradients gradients{new_like(input), new_like_if(weight.has_value(), or_undefined(weight)),
                              new_like_if(bias.has_value(), or_undefined(bias)), at::Tensor()};
    const Statistics statistics{mean, invstd, count};
    sync_batch_norm_backward(ranks, grad_output, input, or_undefined(weight), statistics, gradients);
    return std::tuple(gradients.input, gradients.weight, gradients.bias);
}

auto fused_forward_pass(const at::Tensor &input, const MaybeTensor &residual, const MaybeTensor &weight,
                        const MaybeTensor &bias, const MaybeTensor &running_mean, const MaybeTensor &running_var,
                        double momentum, double eps, c10d::ProcessGroup *ranks) {
    const at::Tensor output = new_like(input);
    const at::Tensor mask = new_mask(input);
    const Statistics statistics = Statistics::for_input(input);
    const RunningUpdate running{or_undefined(running_mean), or_undefined(running_var), momentum, eps};
    fused_batch_norm_forward(ranks, input, or_undefined(residual), or_undefined(weight), or_undefined(bias), running,
                             output, mask, statistics);
    return std::tuple(output, statistics.mean, statistics.invstd, statistics.count, mask);
}

auto fused_backward_pass(const at::Tensor &grad_output, const at::Tensor &input, const MaybeTensor &weight,
                         const MaybeTensor &bias, const at::Tensor &mean, const at::Tensor &invstd,
                         const at::Tensor &count, const at::Tensor &mask, bool has_residual,
                         c10d::ProcessGroup *ranks) {
    const Gradients gradients{new_like(input), new_like_if(weight.has_value(), or_undefined(weight)),
                              new_like_if(bias.has_value(), or_undefined(bias)), new_like_if(has_residual, input)};
    const Statistics statistics{mean, invstd, count};
    fused_batch_norm_backward(ranks, grad_output, mask, input, or_undefined(weight), statistics, gradients);
    return std::tuple(gradients.input, gradients.residual, gradients.weight, gradients.bias);
}

} // namespace

void bind_sync_batch_norm(py::module_ &module) {
    module.def("sync_batch_norm", eager_layer, Unlocked());
    module.def("sync_batch_norm_forward", forward_pass, Unlocked());
    module.def("sync_batch_norm_backward", backward_pass, Unlocked());
    module.def("fused_batch_norm", eager_fused_layer, Unlocked());
    module.def("fused_batch_norm_inference", eager_fused_inference, Unlocked());
    module.def("fused_batch_norm_forward", fused_forward_pass, Unlocked());
    module.def("fused_batch_norm_backward", fused_backward_pass, Unlocked());
}

} // namespace opdock_torch
