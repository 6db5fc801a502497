#include "lowering/reduction.h"

#include "lowering/numbers.h"

#include <ATen/WrapDimUtilsMulti.h>

namespace opdock_torch {

Reduction::Reduction(at::IntArrayRef sizes, at::OptionalIntArrayRef dims, bool keepdim) {
    require(sizes.size() < OPDOCK_MAX_DIMS);
    const bool reduces_all = !dims || dims->empty();
    const auto named = at::dim_list_to_bitset(reduces_all ? std::nullopt : dims, sizes.size());
    for (size_t dim = 0; dim < sizes.size(); ++dim) {
        if (named[dim]) {
            dims_ |= uint64_t{1} << dim;
            count_ *= sizes[dim];
        }
        kept_sizes_.push_back(named[dim] ? 1 : sizes[dim]);
        if (keepdim || !named[dim]) {
            result_sizes_.push_back(kept_sizes_.back());
        }
    }
}

void Reduction::run(const Pass &pass, int64_t reduction, const at::Tensor &positions) const {
    require(count_ != 0 || reduction == OPDOCK_REDUCE_SUM || reduction == OPDOCK_REDUCE_PRODUCT);
    pass.reduce(reduction, dims_, positions);
}

at::Tensor Reduction::reduce_kept(Pass &pass, int64_t reduction, const Expr &value, c10::ScalarType type) const {
    at::Tensor kept = new_kept(type);
    pass.store(kept, value);
    run(pass, reduction);
    return kept;
}

at::Tensor Reduction::reduce(Pass &pass, int64_t reduction, const Expr &value, c10::ScalarType type) const {
    return result(reduce_kept(pass, reduction, value, type));
}

at::Tensor Reduction::sum_then(Pass &pass, const Expr &value, c10::ScalarType type,
                               c10::function_ref<Expr(Pass &, Expr sum)> finish) const {
    const at::Tensor sums = reduce_kept(pass, OPDOCK_REDUCE_SUM, value, wide_type(type));
    at::Tensor kept = type == sums.scalar_type() ? sums : new_kept(type);
    Pass second;
    second.store(kept, finish(second, second.load(sums)));
    second.map();
    return kept;
}

at::Tensor Reduction::mean(Pass &pass, const Expr &value, c10::ScalarType type) const {
    // Dividing each element instead would save a launch, but then the mean of ones would not be 1.
    return sum_then(pass, value, type, [&](Pass &second, Expr sum) { return sum / second.scalar(count_, sum); });
}

at::Tensor Reduction::result(at::Tensor kept) const {
    kept.unsafeGetTensorImpl()->set_sizes_contiguous(result_sizes_);
    return kept;
}

} // namespace opdock_torch
