// Rows for products of matrices and vectors.
#include "lowering/numbers.h"
#include "lowering/reduction.h"
#include "lowering/rows.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/gelu.h>

namespace opdock_torch {
namespace products {
namespace {

using at::Tensor;
using c10::Scalar;

double factor_for(const Scalar &factor, c10::ScalarType type) {
    require(!factor.isComplex());
    return is_integer(type) ? static_cast<double>(factor.toLong()) : factor.toDouble();
}

// `beta * self + alpha * a @ b`, for operands of `dims` dimensions. `self` may be undefined.
Tensor multiply(int64_t dims, const Tensor &self, const Tensor &a, const Tensor &b, const Scalar &beta,
                const Scalar &alpha) {
    const c10::ScalarType type = a.scalar_type();
    require_element_type(type);
    require(a.dim() == dims && b.dim() == dims && a.size(-1) == b.size(-2) && (dims == 2 || a.size(0) == b.size(0)));
    require(type == b.scalar_type() && type != c10::kBool);
    at::DimVector sizes(a.sizes());
    sizes.back() = b.size(-1);
    require(!self.defined() || (self.scalar_type() == type && at::is_expandable_to(self.sizes(), sizes)));
    const Tensor result = new_tensor(sizes, type);
    launch_matmul(result, a, b, self, factor_for(alpha, type), factor_for(beta, type));
    return result;
}

Tensor mm(const Tensor &a, const Tensor &b) { return multiply(2, {}, a, b, 0, 1); }
Tensor bmm(const Tensor &a, const Tensor &b) { return multiply(3, {}, a, b, 0, 1); }

Tensor addmm(const Tensor &self, const Tensor &a, const Tensor &b, const Scalar &beta, const Scalar &alpha) {
    return multiply(2, self, a, b, beta, alpha);
}

Tensor baddbmm(const Tensor &self, const Tensor &a, const Tensor &b, const Scalar &beta, const Scalar &alpha) {
    return multiply(3, self, a, b, beta, alpha);
}

Tensor addmm_activation(const Tensor &self, const Tensor &a, const Tensor &b, const Scalar &beta, const Scalar &alpha,
                        bool use_gelu) {
    Tensor result = multiply(2, self, a, b, beta, alpha);
    return use_gelu ? at::gelu_(result) : result.relu_();
}

// The batch joins the dimension that is summed.
Tensor addbmm(const Tensor &self, const Tensor &a, const Tensor &b, const Scalar &beta, const Scalar &alpha) {
    require(a.dim() == 3 && b.dim() == 3 && a.size(0) == b.size(0) && a.size(2) == b.size(1));
    return multiply(2, self, a.transpose(0, 1).flatten(1), b.flatten(0, 1), beta, alpha);
}

Tensor addmv(const Tensor &self, const Tensor &matrix, const Tensor &vector, const Scalar &beta, const Scalar &alpha) {
    require(self.dim() <= 1 && matrix.dim() == 2 && vector.dim() == 1);
    const Tensor result = multiply(2, self.unsqueeze(-1), matrix, vector.unsqueeze(1), beta, alpha);
    result.unsafeGetTensorImpl()->set_sizes_contiguous({matrix.size(0)});
    return result;
}

Tensor addr(const Tensor &self, const Tensor &a, const Tensor &b, const Scalar &beta, const Scalar &alpha) {
    const c10::ScalarType type_of_product = c10::promoteTypes(a.scalar_type(), b.scalar_type());
    const c10::ScalarType type = c10::promoteTypes(self.scalar_type(), type_of_product);
    for (const Scalar &factor : {beta, alpha}) {
        require(factor.isBoolean() ? type == c10::kBool : factor.isIntegral(false) || c10::isFloatingType(type));
    }
    require(a.dim() == 1 && b.dim() == 1 && at::is_expandable_to(self.sizes(), {a.size(0), b.size(0)}));
    const Tensor result = new_tensor({a.size(0), b.size(0)}, type);
    const c10::ScalarType computed = type == c10::kBool ? c10::kInt : type;
    Pass pass;
    const auto load = [&](const Tensor &tensor) { return pass.load(tensor, computed); };
    const Expr product = pass.scalar(alpha, computed) * load(a.unsqueeze(1)) * load(b);
    pass.store(result, !beta.toBool() ? product : pass.scalar(beta, computed) * load(self) + product);
    pass.map();
    return result;
}

Tensor dot(const Tensor &a, const Tensor &b) {
    require(a.dim() == 1 && a.sizes() == b.sizes() && a.dtype() == b.dtype() && a.scalar_type() != c10::kBool);
    const Reduction over(a.sizes(), std::nullopt, false);
    Pass pass;
    const Expr first = pass.load(a);
    return over.reduce(pass, OPDOCK_REDUCE_SUM, first * pass.load(b), a.scalar_type());
}

Tensor int_mm(const Tensor &a, const Tensor &b) {
    require(a.dim() == 2 && b.dim() == 2 && a.size(1) == b.size(0));
    require(a.scalar_type() == c10::kChar && b.scalar_type() == c10::kChar);
    const Tensor result = new_tensor({a.size(0), b.size(1)}, c10::kInt);
    launch_matmul(result, a, b);
    return result;
}

} // namespace
} // namespace products

void add_product_rows(Table &table) {
    table.add("aten::mm", products::mm);
    table.add("aten::bmm", products::bmm);
    table.add("aten::addmm", products::addmm);
    table.add("aten::baddbmm", products::baddbmm);
    table.add("aten::addbmm", products::addbmm);
    table.add("aten::addmv", products::addmv);
    table.add("aten::addr", products::addr);
    table.add("aten::dot", products::dot);
    table.add("aten::vdot", products::dot);
    table.add("aten::_addmm_activation", products::addmm_activation);
    table.add("aten::_int_mm", products::int_mm);
}

} // namespace opdock_torch
