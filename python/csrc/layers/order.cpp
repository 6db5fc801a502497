// Scans and sorting.
#include "layers/named.h"
#include "layers/rows.h"

namespace opdock_torch {
namespace {

void launch_scan(const Tensor &input, int64_t dim, int64_t reduction, const Tensor &output, const Tensor &positions) {
    static const opdock::Op op("scan");
    launch(op, {at_least_1d(input), dim_of(input, dim), reduction, at_least_1d(output), positions});
}

template <int64_t REDUCTION> Tensor lower_scan(const Tensor &self, int64_t dim, std::optional<c10::ScalarType> dtype) {
    const bool is_whole = c10::isIntegralType(self.scalar_type(), /*includeBool=*/true);
    const c10::ScalarType type = dtype.value_or(is_whole ? c10::kLong : self.scalar_type());
    require(type != c10::kBool);
    const Tensor output = new_tensor(self.sizes(), type);
    launch_scan(is_whole && type == c10::kLong ? self : self.to(type), dim, REDUCTION, output, {});
    return output;
}

Tensor lower_logcumsumexp(const Tensor &self, int64_t dim) {
    return lower_scan<OPDOCK_SCAN_LOG_SUM_EXP>(self, dim, self.scalar_type());
}

template <int64_t REDUCTION>
void lower_running_extreme(const Tensor &self, const Tensor &values, const Tensor &positions, int64_t dim) {
    launch_scan(self, dim, REDUCTION, values, at_least_1d(positions));
}

// The first `count` in the order.
TwoTensors sorted(const Tensor &self, int64_t dim, int64_t count, bool descending) {
    static const opdock::Op op("sort");
    at::DimVector sizes(self.sizes());
    if (self.dim() > 0) {
        sizes[dim_of(self, dim)] = count;
    }
    const Tensor values = new_tensor(sizes, self.scalar_type());
    const Tensor positions = new_tensor(sizes, c10::kLong);
    launch(op, {at_least_1d(self), dim_of(self, dim), descending ? OPDOCK_SORT_DESCENDING : 0, at_least_1d(values),
                at_least_1d(positions)});
    return {values, positions};
}

TwoTensors lower_sort(const Tensor &self, std::optional<bool> /*stable*/, int64_t dim, bool descending) {
    return sorted(self, dim, at_least_1d(self).size(dim), descending);
}

TwoTensors lower_topk(const Tensor &self, int64_t count, int64_t dim, bool largest, bool /*sorted*/) {
    require(count >= 0 && count <= at_least_1d(self).size(dim) && self.scalar_type() != c10::kBool);
    return sorted(self, dim, count, largest);
}

} // namespace

void add_order_rows(Table &table) {
    table.add("aten::cumsum", lower_scan<OPDOCK_REDUCE_SUM>);
    table.add("aten::cumprod", lower_scan<OPDOCK_REDUCE_PRODUCT>);
    table.add("aten::_logcumsumexp", lower_logcumsumexp);
    table.add("aten::_cummax_helper", lower_running_extreme<OPDOCK_REDUCE_MAX>);
    table.add("aten::_cummin_helper", lower_running_extreme<OPDOCK_REDUCE_MIN>);
    table.add("aten::sort.stable", lower_sort);
    table.add("aten::topk", lower_topk);
}

} // namespace opdock_torch
