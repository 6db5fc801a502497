#include "distributed/batch_norm_tensors.h"

#include "core/tensor.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/empty_strided.h>
#include <c10/util/accumulate.h>

namespace opdock_torch {
namespace {

at::Tensor new_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides, c10::ScalarType type, c10::Device device) {
    if (device.is_cpu()) {
        return at::detail::empty_strided_cpu(sizes, strides, type);
    }
    return at::empty_strided(sizes, strides, at::dtype(type).device(device));
}

} // namespace

at::Tensor new_like(const at::Tensor &tensor) {
    if (tensor.is_cpu() && tensor.layout() == c10::kStrided && tensor.is_non_overlapping_and_dense()) {
        return at::detail::empty_strided_cpu(tensor.sizes(), tensor.strides(), tensor.scalar_type());
    }
    return at::empty_like(tensor);
}

// `_new_mask` in `_batch_norm_operators.py` tells tracers the same.
at::Tensor new_mask(const at::Tensor &input) {
    const int64_t rows = input.size(0);
    const int64_t channels = input.size(1);
    const int64_t positions = c10::multiply_integers(input.sizes().slice(2));
    if (positions == 1 || (channels > 1 && input.stride(1) == 1)) {
        const int64_t bytes = (channels + 7) / 8;
        return new_strided({rows, bytes, positions}, {positions * bytes, 1, bytes}, c10::kByte, input.device());
    }
    const int64_t bytes = (positions + 7) / 8;
    return new_strided({rows, channels, bytes}, {channels * bytes, bytes, 1}, c10::kByte, input.device());
}

at::Tensor new_packed_statistics(const at::Tensor &input) {
    const int64_t words_per_channel = input.scalar_type() == c10::kDouble ? 2 : 1;
    return new_strided({1 + words_per_channel * input.size(1)}, {1}, c10::kLong, input.device());
}

BorrowedStatistics::BorrowedStatistics(const Statistics &statistics)
    : mean(describe(statistics.mean)), invstd(describe(statistics.invstd)), count(describe(statistics.count)) {}

BorrowedStatistics::BorrowedStatistics(const at::Tensor &packed, const at::Tensor &input)
    : count(describe(packed)), channels_(input.size(1)) {
    static constexpr int64_t ONE = 1;
    const c10::ScalarType type = statistic_options(input).dtype().toScalarType();
    const uint64_t row_bytes = channels_ * c10::elementSize(type);
    TORCH_CHECK(packed.dim() == 1 && packed.is_contiguous() && packed.nbytes() == sizeof(int64_t) + 2 * row_bytes,
                "opdock: a hook on saved tensors has changed batch norm's statistics");
    count.shape = &ONE;
    mean = count;
    mean.dtype = dtype_of(type);
    mean.shape = &channels_;
    mean.byte_offset += sizeof(int64_t);
    invstd = mean;
    invstd.byte_offset += row_bytes;
}

} // namespace opdock_torch
