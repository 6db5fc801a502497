// Rows for sums, extremes, norms and variances.
#include "lowering/formulas.h"
#include "lowering/numbers.h"
#include "lowering/reduction.h"
#include "lowering/rows.h"

namespace opdock_torch {
namespace reductions {
namespace {

using namespace formulas;
using at::Tensor;
using Dims = at::OptionalIntArrayRef;
using Type = std::optional<c10::ScalarType>;
using Pair = std::tuple<Tensor, Tensor>;

constexpr int64_t SUM = OPDOCK_REDUCE_SUM;
constexpr int64_t PRODUCT = OPDOCK_REDUCE_PRODUCT;
constexpr int64_t MIN = OPDOCK_REDUCE_MIN;
constexpr int64_t MAX = OPDOCK_REDUCE_MAX;
// The sum and the product of bools.
constexpr int64_t ANY = SUM;
constexpr int64_t ALL = PRODUCT;

// A norm and a standard deviation end with a root. A sum of powers and a variance are the same without it.
constexpr bool WITH_ROOT = true;
constexpr bool WITHOUT_ROOT = false;

Dims one_or_all(const std::optional<int64_t> &dim) { return dim ? Dims(at::IntArrayRef(*dim)) : std::nullopt; }

c10::ScalarType type_of_total(const Tensor &self, Type dtype) {
    return dtype.value_or(c10::isIntegralType(self.scalar_type(), true) ? c10::kLong : self.scalar_type());
}

template <int64_t HOW> Tensor total(const Tensor &self, Dims dims, bool keepdim, Type dtype) {
    const Reduction over(self.sizes(), dims, keepdim);
    const c10::ScalarType type = type_of_total(self, dtype);
    Pass pass;
    return over.reduce(pass, HOW, pass.load(self, type), type);
}

Tensor product_of_all(const Tensor &self, Type dtype) { return total<PRODUCT>(self, std::nullopt, false, dtype); }

Tensor product_along(const Tensor &self, int64_t dim, bool keepdim, Type dtype) {
    return total<PRODUCT>(self, at::IntArrayRef(dim), keepdim, dtype);
}

Tensor sum_without_nans(const Tensor &self, Dims dims, bool keepdim, Type dtype) {
    const Reduction over(self.sizes(), dims, keepdim);
    const c10::ScalarType type = type_of_total(self, dtype);
    Pass pass;
    const Expr x = pass.load(self);
    return over.reduce(pass, SUM, where(is_nan(x), 0, x).cast(element_of(type)), type);
}

Tensor mean(const Tensor &self, Dims dims, bool keepdim, Type dtype) {
    const c10::ScalarType type = dtype.value_or(self.scalar_type());
    require(c10::isFloatingType(type));
    const Reduction over(self.sizes(), dims, keepdim);
    Pass pass;
    return over.result(over.mean(pass, pass.load(self, wide_type(type)), type));
}

Tensor count_nonzero(const Tensor &self, at::IntArrayRef dims) {
    const Reduction over(self.sizes(), dims, false);
    Pass pass;
    return over.reduce(pass, SUM, pass.load(self, c10::kBool), c10::kLong);
}

// `any` or `all`. Here an empty list of dimensions reduces none.
template <int64_t HOW> Tensor any_or_all(const Tensor &self, Dims dims, bool keepdim) {
    const c10::ScalarType type = self.scalar_type() == c10::kByte ? c10::kByte : c10::kBool;
    if (dims && dims->empty()) {
        return self.ne(0).to(type);
    }
    const Reduction over(self.sizes(), dims, keepdim);
    Pass pass;
    const Tensor result = over.reduce(pass, HOW, pass.load(self, c10::kBool), c10::kBool);
    return type == c10::kBool ? result : result.to(type);
}

template <int64_t HOW> Tensor any_or_all_along(const Tensor &self, int64_t dim, bool keepdim) {
    return any_or_all<HOW>(self, at::IntArrayRef(dim), keepdim);
}

template <int64_t HOW> Tensor any_or_all_of_whole(const Tensor &self) {
    return any_or_all<HOW>(self, std::nullopt, false);
}

bool are_equal(const Tensor &self, const Tensor &other) {
    return self.sizes() == other.sizes() && (self.numel() == 0 || self.eq(other).all().item<bool>());
}

template <int64_t HOW> Tensor extreme(const Tensor &self, at::IntArrayRef dims, bool keepdim) {
    const Reduction over(self.sizes(), dims, keepdim);
    Pass pass;
    return over.reduce(pass, HOW, pass.load(self), self.scalar_type());
}

template <int64_t HOW> Tensor extreme_of_all(const Tensor &self) { return extreme<HOW>(self, {}, false); }

Pair both_extremes(const Tensor &self, std::optional<int64_t> dim, bool keepdim) {
    const at::IntArrayRef dims = one_or_all(dim).value_or(at::IntArrayRef());
    return {extreme<MIN>(self, dims, keepdim), extreme<MAX>(self, dims, keepdim)};
}

Pair find_extreme(const Tensor &self, Dims dims, bool keepdim, int64_t how) {
    const Reduction over(self.sizes(), dims, keepdim);
    const Tensor values = over.new_kept(self.scalar_type());
    const Tensor positions = over.new_kept(c10::kLong);
    Pass pass;
    pass.store(values, pass.load(self));
    over.run(pass, how, positions);
    return {over.result(values), over.result(positions)};
}

template <int64_t HOW> Pair extreme_and_position(const Tensor &self, int64_t dim, bool keepdim) {
    return find_extreme(self, at::IntArrayRef(dim), keepdim, HOW);
}

template <int64_t HOW> Tensor position_of_extreme(const Tensor &self, std::optional<int64_t> dim, bool keepdim) {
    require(self.scalar_type() != c10::kBool);
    return std::get<1>(find_extreme(self, one_or_all(dim), keepdim, HOW));
}

// The norm, or without `takes_root` the sum of powers under its root.
Tensor norm_of(const Tensor &self, double order, Dims dims, bool keepdim, c10::ScalarType type, bool takes_root) {
    require_floats(self);
    require(c10::isFloatingType(type));
    const Reduction over(self.sizes(), dims, keepdim);
    require(over.count() != 0 || order >= 0);
    Pass pass;
    const Expr size = abs(pass.load(self, type));
    if (order == 0) {
        return over.reduce(pass, SUM, size != 0, type);
    }
    if (order == 1 || (takes_root && over.count() == 1)) {
        return over.reduce(pass, SUM, size, type);
    }
    if (std::isinf(order) && takes_root) {
        return over.reduce(pass, order > 0 ? MAX : MIN, size, type);
    }
    const Expr power = order == 2 ? square(size) : pow(size, pass.scalar(order, size));
    if (!takes_root) {
        return over.reduce(pass, SUM, power, type);
    }
    return over.result(over.sum_then(pass, power, type, [&](Pass &second, Expr sum) {
        return order == 2 ? sqrt(sum) : pow(sum, second.scalar(1 / order, sum));
    }));
}

template <bool TAKES_ROOT>
Tensor vector_norm(const Tensor &self, const c10::Scalar &order, Dims dims, bool keepdim, Type dtype) {
    require(!order.isComplex() && (!dtype || c10::promoteTypes(self.scalar_type(), *dtype) == *dtype));
    return norm_of(self, order.toDouble(), dims, keepdim, dtype.value_or(self.scalar_type()), TAKES_ROOT);
}

Tensor norm_in(const Tensor &self, const std::optional<c10::Scalar> &order, at::IntArrayRef dims, bool keepdim,
               c10::ScalarType dtype) {
    return norm_of(self, order.value_or(2).toDouble(), dims, keepdim, dtype, WITH_ROOT);
}

Tensor norm(const Tensor &self, const std::optional<c10::Scalar> &order, at::IntArrayRef dims, bool keepdim) {
    return norm_in(self, order, dims, keepdim, self.scalar_type());
}

// The variance or its root, and the mean. The second pass also sums the deviations, which corrects for the rounding of
// the mean that the first one found.
template <bool TAKES_ROOT>
Pair spread_and_mean(const Tensor &self, Dims dims, const std::optional<c10::Scalar> &correction, bool keepdim) {
    require_floats(self);
    const Reduction over(self.sizes(), dims, keepdim);
    const c10::ScalarType wide = wide_type_of(self);
    const double freedom = over.count() - correction.value_or(1).toDouble();
    if (freedom <= 0) {
        TORCH_WARN(TAKES_ROOT ? "std" : "var", "(): degrees of freedom is <= 0, since the correction is not less than ",
                   "the number of elements that are reduced");
    }
    Pass first;
    const Tensor estimates = over.reduce_kept(first, SUM, first.load(self) / first.scalar(over.count(), wide), wide);

    Pass second;
    const Tensor deviations = over.new_kept(wide);
    const Expr element = second.load(self);
    const Expr deviation = element - second.load(estimates);
    second.store(deviations, deviation);
    const Tensor squares = over.reduce_kept(second, SUM, square(deviation), wide);

    Pass last;
    const Tensor spreads = over.new_kept(self.scalar_type());
    const Tensor means = over.new_kept(self.scalar_type());
    const Expr estimate = last.load(estimates);
    const Expr excess = last.load(deviations);
    const Expr shift = excess / last.scalar(over.count(), wide);
    const Expr variance = maximum(last.load(squares) - excess * shift, 0) / last.scalar(std::max(freedom, 0.0), wide);
    last.store(spreads, TAKES_ROOT ? sqrt(variance) : variance);
    last.store(means, where(is_infinite(estimate), estimate, estimate + shift));
    last.map();
    return {over.result(spreads), over.result(means)};
}

template <bool TAKES_ROOT>
Tensor spread(const Tensor &self, Dims dims, const std::optional<c10::Scalar> &correction, bool keepdim) {
    return std::get<0>(spread_and_mean<TAKES_ROOT>(self, dims, correction, keepdim));
}

void add_rows(Table &table) {
    table.add("aten::sum.dim_IntList", total<SUM>);
    table.add("aten::nansum", sum_without_nans);
    table.add("aten::prod", product_of_all);
    table.add("aten::prod.dim_int", product_along);
    table.add("aten::mean.dim", mean);
    table.add("aten::count_nonzero.dim_IntList", count_nonzero);

    table.add("aten::any", any_or_all_of_whole<ANY>);
    table.add("aten::any.dim", any_or_all_along<ANY>);
    table.add("aten::any.dims", any_or_all<ANY>);
    table.add("aten::all", any_or_all_of_whole<ALL>);
    table.add("aten::all.dim", any_or_all_along<ALL>);
    table.add("aten::all.dims", any_or_all<ALL>);
    table.add("aten::equal", are_equal);

    table.add("aten::amin", extreme<MIN>);
    table.add("aten::amax", extreme<MAX>);
    table.add("aten::aminmax", both_extremes);
    table.add("aten::min", extreme_of_all<MIN>);
    table.add("aten::max", extreme_of_all<MAX>);
    table.add("aten::min.dim", extreme_and_position<MIN>);
    table.add("aten::max.dim", extreme_and_position<MAX>);
    table.add("aten::argmin", position_of_extreme<MIN>);
    table.add("aten::argmax", position_of_extreme<MAX>);

    table.add("aten::linalg_vector_norm", vector_norm<WITH_ROOT>);
    table.add("aten::linalg__powsum", vector_norm<WITHOUT_ROOT>);
    table.add("aten::norm.ScalarOpt_dim", norm);
    table.add("aten::norm.ScalarOpt_dim_dtype", norm_in);

    table.add("aten::var.correction", spread<WITHOUT_ROOT>);
    table.add("aten::std.correction", spread<WITH_ROOT>);
    table.add("aten::var_mean.correction", spread_and_mean<WITHOUT_ROOT>);
    table.add("aten::std_mean.correction", spread_and_mean<WITH_ROOT>);
}

} // namespace
} // namespace reductions

void add_reduction_rows(Table &table) { reductions::add_rows(table); }

} // namespace opdock_torch
