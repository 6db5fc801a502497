// Softmax, its logarithm, and their gradients.
#include "layers/named.h"
#include "layers/rows.h"

namespace opdock_torch {
namespace {

template <int64_t FLAGS> Tensor lower_softmax(const Tensor &self, int64_t dim, bool half_to_float) {
    static const opdock::Op op("softmax");
    const Tensor output = new_tensor(self.sizes(), half_to_float ? wide_type_of(self) : self.scalar_type());
    launch(op, {at_least_1d(self), dim_of(self, dim), FLAGS, at_least_1d(output)});
    return output;
}

template <int64_t FLAGS>
Tensor lower_softmax_backward(const Tensor &gradient, const Tensor &output, int64_t dim, c10::ScalarType input_type) {
    static const opdock::Op op("softmax_backward");
    const bool was_widened = input_type == c10::kHalf && gradient.scalar_type() == c10::kFloat;
    const Tensor result = new_tensor(output.sizes(), was_widened ? input_type : gradient.scalar_type());
    launch(op, {at_least_1d(gradient), at_least_1d(output), dim_of(output, dim), FLAGS, at_least_1d(result)});
    return result;
}

} // namespace

void add_softmax_rows(Table &table) {
    table.add("aten::_softmax", lower_softmax<0>);
    table.add("aten::_log_softmax", lower_softmax<OPDOCK_SOFTMAX_LOG>);
    table.add("aten::_softmax_backward_data", lower_softmax_backward<0>);
    table.add("aten::_log_softmax_backward_data", lower_softmax_backward<OPDOCK_SOFTMAX_LOG>);
}

} // namespace opdock_torch
