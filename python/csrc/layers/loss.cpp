// The negative log-likelihood, which follows a softmax in a cross-entropy.
#include "layers/indexed.h"
#include "layers/rows.h"

#include <ATen/core/Reduction.h>

namespace opdock_torch {
namespace {

int64_t class_dim_of(const Tensor &scores) { return scores.dim() == 1 ? 0 : 1; }

// The labels with the shape of the scores, but for a size of 1 in place of the classes.
Tensor labels_for(const Tensor &scores, const Tensor &target, const Tensor &weight) {
    require(scores.is_floating_point() && (scores.dim() == 1 || scores.dim() == 2 || scores.dim() == 4));
    require(target.scalar_type() == c10::kLong || target.scalar_type() == c10::kByte);
    require(scores.dim() == 1 ? target.dim() <= 1 : target.dim() == scores.dim() - 1);
    const int64_t class_dim = class_dim_of(scores);
    if (weight.defined()) {
        require(weight.dim() == 1 && weight.numel() == scores.size(class_dim) && weight.dtype() == scores.dtype());
    }
    const Tensor labels = scores.dim() == 1 ? at_least_1d(target) : target.unsqueeze(1);
    at::DimVector sizes(scores.sizes());
    sizes[class_dim] = 1;
    require(labels.sizes() == IntArrayRef(sizes));
    return labels;
}

template <bool IS_2D>
TwoTensors lower_nll_loss(const Tensor &scores, const Tensor &target, const OptionalTensor &class_weights,
                          int64_t reduction, int64_t ignored) {
    require(IS_2D == (scores.dim() == 4));
    const Tensor labels = labels_for(scores, target, or_undefined(class_weights));
    const Tensor classes = new_tensor(labels.sizes(), c10::kLong);
    Pass choose;
    const Expr label = choose.load(labels, c10::kLong);
    choose.store(classes, where(label == choose.integer(ignored), 0, label));
    choose.map();
    const Tensor chosen = Indexed::by_element(scores, class_dim_of(scores), classes).read();

    const c10::ScalarType wide = wide_type_of(scores);
    Pass pass;
    const Expr counts = pass.load(labels, c10::kLong) != pass.integer(ignored);
    const Expr weight = or_undefined(class_weights).defined()
                            ? pass.load(class_weights->index_select(0, classes.view({-1})).view(classes.sizes()))
                            : pass.constant(1, wide);
    const Expr loss = where(counts, -pass.load(chosen) * weight, 0);
    if (reduction == at::Reduction::None && scores.dim() > 1) {
        pass.store(chosen, loss);
        pass.map();
        return {chosen.squeeze(1), new_filled({}, scores.scalar_type(), 0)};
    }
    const Tensor sum = new_tensor(at::DimVector(scores.dim(), 1), wide);
    const Tensor total_weight = new_like(sum);
    pass.store(sum, loss);
    pass.store(total_weight, where(counts, weight, 0));
    pass.reduce(OPDOCK_REDUCE_SUM, (uint64_t{1} << scores.dim()) - 1);
    if (reduction == at::Reduction::Mean) {
        sum.div_(total_weight);
    }
    return {without_dims(sum).to(scores.scalar_type()), without_dims(total_weight).to(scores.scalar_type())};
}

Tensor lower_nll_loss_backward(const Tensor &gradient, const Tensor &scores, const Tensor &target,
                               const OptionalTensor &class_weights, int64_t reduction, int64_t ignored,
                               const Tensor &total_weight) {
    const Tensor labels = labels_for(scores, target, or_undefined(class_weights));
    const bool is_unreduced = reduction == at::Reduction::None && scores.dim() > 1;
    require(is_unreduced ? gradient.sizes() == target.sizes() : gradient.numel() == 1);
    require(gradient.dtype() == scores.dtype() && total_weight.dtype() == scores.dtype() && total_weight.numel() == 1);
    const Tensor result = new_tensor(scores.sizes(), scores.scalar_type());
    Pass pass;
    Expr slope = -pass.load(is_unreduced ? gradient.unsqueeze(1) : without_dims(gradient));
    if (reduction == at::Reduction::Mean) {
        slope = slope / pass.load(without_dims(total_weight));
    }
    if (or_undefined(class_weights).defined()) {
        slope = slope * pass.load(along(*class_weights, class_dim_of(scores), scores.dim()));
    }
    const Expr label = pass.load(labels, c10::kLong);
    const Expr is_label = label == pass.position(class_dim_of(scores), scores.dim());
    pass.store(result, where(is_label & (label != pass.integer(ignored)), slope, 0));
    pass.map();
    return result;
}

} // namespace

void add_loss_rows(Table &table) {
    table.add("aten::nll_loss_forward", lower_nll_loss<false>);
    table.add("aten::nll_loss2d_forward", lower_nll_loss<true>);
    table.add("aten::nll_loss_backward", lower_nll_loss_backward);
    table.add("aten::nll_loss2d_backward", lower_nll_loss_backward);
}

} // namespace opdock_torch
