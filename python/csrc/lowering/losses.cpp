// Rows for the losses that compare each element with its target.
#include "lowering/formulas.h"
#include "lowering/pointwise.h"
#include "lowering/reduction.h"
#include "lowering/rows.h"

#include <ATen/ExpandUtils.h>
#include <ATen/core/Reduction.h>
#include <ATen/ops/result_type.h>

namespace opdock_torch {
namespace losses {
namespace {

using namespace formulas;
using at::Tensor;
using OfElements = c10::function_ref<Expr(Pass &, Expr input, Expr target)>;

Tensor loss(const Tensor &self, const Tensor &target, int64_t reduction, OfElements formula) {
    const c10::ScalarType type = at::result_type(self, target);
    require(c10::isFloatingType(type) && reduction >= 0 && reduction < at::Reduction::END);
    Pass pass;
    const Expr input = pass.load(self, type);
    const Expr value = formula(pass, input, pass.load(target, type));
    if (reduction == at::Reduction::None) {
        const Tensor result = pointwise_result({self, target}, type);
        pass.store(result, value);
        pass.map();
        return result;
    }
    const Reduction over(at::infer_size_dimvector(self.sizes(), target.sizes()), std::nullopt, false);
    return over.result(reduction == at::Reduction::Mean ? over.mean(pass, value, type)
                                                        : over.reduce_kept(pass, OPDOCK_REDUCE_SUM, value, type));
}

Tensor gradient_of(const Tensor &gradient, const Tensor &self, const Tensor &target, int64_t reduction,
                   OfElements slope) {
    require_floats(self);
    const Tensor result = pointwise_result({self, target, gradient}, self.scalar_type());
    const double share = reduction == at::Reduction::Mean ? 1.0 / self.numel() : 1.0;
    Pass pass;
    const Expr input = pass.load(self);
    const Expr value = slope(pass, input, pass.load(target, self.scalar_type())) * pass.scalar(share, input);
    pass.store(result, value * pass.load(gradient, self.scalar_type()));
    pass.map();
    return result;
}

Tensor mse(const Tensor &self, const Tensor &target, int64_t reduction) {
    return loss(self, target, reduction, [](Pass &, Expr x, Expr y) { return square(x - y); });
}

Tensor mse_backward(const Tensor &gradient, const Tensor &self, const Tensor &target, int64_t reduction) {
    return gradient_of(gradient, self, target, reduction, [](Pass &, Expr x, Expr y) { return 2 * (x - y); });
}

Tensor smooth_l1(const Tensor &self, const Tensor &target, int64_t reduction, double beta) {
    require(beta >= 0);
    return loss(self, target, reduction, [&](Pass &pass, Expr x, Expr y) {
        const Expr width = pass.scalar(beta, x);
        return where(abs(x - y) < width, square(x - y) / (2 * width), abs(x - y) - width / 2);
    });
}

Tensor smooth_l1_backward(const Tensor &gradient, const Tensor &self, const Tensor &target, int64_t reduction,
                          double beta) {
    return gradient_of(gradient, self, target, reduction, [&](Pass &pass, Expr x, Expr y) {
        const Expr width = pass.scalar(beta, x);
        return where(x - y <= -width, -1, where(x - y >= width, 1, (x - y) / width));
    });
}

Tensor huber(const Tensor &self, const Tensor &target, int64_t reduction, double delta) {
    require(delta > 0);
    return loss(self, target, reduction, [&](Pass &pass, Expr x, Expr y) {
        const Expr width = pass.scalar(delta, x);
        return where(abs(x - y) < width, square(x - y) / 2, width * (abs(x - y) - width / 2));
    });
}

Tensor huber_backward(const Tensor &gradient, const Tensor &self, const Tensor &target, int64_t reduction,
                      double delta) {
    return gradient_of(gradient, self, target, reduction, [&](Pass &pass, Expr x, Expr y) {
        const Expr width = pass.scalar(delta, x);
        return clamp(x - y, -width, width);
    });
}

// `value` times its weight, if there is one. It checks the arguments of `binary_cross_entropy` too.
Expr weighted(Pass &pass, Expr value, const Tensor &self, const Tensor &target, const std::optional<Tensor> &weight) {
    require(self.sizes() == target.sizes() && self.dtype() == target.dtype());
    if (!weight || !weight->defined()) {
        return value;
    }
    require(at::is_expandable_to(weight->sizes(), self.sizes()));
    return value * pass.load(*weight, self.scalar_type());
}

Tensor cross_entropy(const Tensor &self, const Tensor &target, const std::optional<Tensor> &weight, int64_t reduction) {
    constexpr double LEAST_LOGARITHM = -100;
    return loss(self, target, reduction, [&](Pass &pass, Expr p, Expr y) {
        const Expr value = (y - 1) * maximum(log1p(-p), LEAST_LOGARITHM) - y * maximum(log(p), LEAST_LOGARITHM);
        return weighted(pass, value, self, target, weight);
    });
}

Tensor cross_entropy_backward(const Tensor &gradient, const Tensor &self, const Tensor &target,
                              const std::optional<Tensor> &weight, int64_t reduction) {
    constexpr double LEAST_DIVISOR = 1e-12;
    return gradient_of(gradient, self, target, reduction, [&](Pass &pass, Expr p, Expr y) {
        return weighted(pass, (p - y) / maximum((1 - p) * p, LEAST_DIVISOR), self, target, weight);
    });
}

} // namespace
} // namespace losses

void add_pointwise_loss_rows(Table &table) {
    table.add("aten::mse_loss", losses::mse);
    table.add("aten::mse_loss_backward", losses::mse_backward);
    table.add("aten::smooth_l1_loss", losses::smooth_l1);
    table.add("aten::smooth_l1_loss_backward", losses::smooth_l1_backward);
    table.add("aten::huber_loss", losses::huber);
    table.add("aten::huber_loss_backward", losses::huber_backward);
    table.add("aten::binary_cross_entropy", losses::cross_entropy);
    table.add("aten::binary_cross_entropy_backward", losses::cross_entropy_backward);
}

} // namespace opdock_torch
