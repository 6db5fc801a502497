#include "core/batch_norm.h"

#include "core/tensor.h"

#include <ATen/ops/empty.h>

namespace opdock_torch {

Statistics Statistics::for_input(const at::Tensor &input) {
    return {new_statistic(input), new_statistic(input), at::empty({1}, input.options().dtype(c10::kLong))};
}

at::TensorOptions statistic_options(const at::Tensor &input) {
    return input.options().dtype(input.scalar_type() == c10::kDouble ? c10::kDouble : c10::kFloat);
}

at::Tensor new_statistic(const at::Tensor &input) { return at::empty({input.size(1)}, statistic_options(input)); }

void merge_moments(const Context &context, const at::Tensor &moments, const at::Tensor &counts,
                   const RunningUpdate &running, const Statistics &merged) {
    static const opdock::Op merge("batch_norm_merge_moments");
    context.call(merge, Borrowed(moments), Borrowed(counts), running.momentum, running.eps, Borrowed(running.mean),
                 Borrowed(running.variance), Borrowed(merged.mean), Borrowed(merged.invstd), Borrowed(merged.count));
}

} // namespace opdock_torch
