#include "lowering/numbers.h"

#include <ATen/Dispatch.h>

#include <bit>

namespace opdock_torch {

void require_floats(const at::Tensor &tensor) {
    require_element_type(tensor.scalar_type());
    require(tensor.is_floating_point());
}

void require_to_fit(const c10::Scalar &value, c10::ScalarType type) {
    require_element_type(type);
    try {
        AT_DISPATCH_ALL_TYPES_AND3(c10::kHalf, c10::kBFloat16, c10::kBool, type, "fit", [&] { value.to<scalar_t>(); });
    } catch (const std::exception &) {
        require(false);
    }
}

Expr load_to_copy(Pass &pass, const at::Tensor &tensor, c10::ScalarType type) {
    // The CPU goes through a wider integer, so that -1.0 is 255 as u8.
    const bool wraps = tensor.is_floating_point() && is_integer(type) && c10::elementSize(type) < 4;
    return wraps ? pass.load(tensor, c10::kLong) : pass.load(tensor);
}

double largest_float(c10::ScalarType type) {
    return AT_DISPATCH_FLOATING_TYPES_AND2(c10::kHalf, c10::kBFloat16, type, "largest",
                                           [] { return static_cast<double>(std::numeric_limits<scalar_t>::max()); });
}

at::Tensor as_integers(const at::Tensor &tensor) {
    constexpr c10::ScalarType BY_SIZE[] = {c10::kByte, c10::kShort, c10::kInt, c10::kLong};
    const int64_t parts = tensor.itemsize() > 8 ? 2 : 1;
    at::DimVector sizes(tensor.sizes());
    at::DimVector strides(tensor.strides());
    if (parts > 1) {
        std::ranges::for_each(strides, [&](int64_t &stride) { stride *= parts; });
        sizes.push_back(parts);
        strides.push_back(1);
    }
    const c10::ScalarType type = BY_SIZE[std::countr_zero(static_cast<size_t>(tensor.itemsize() / parts))];
    at::Tensor view = at::detail::make_tensor<c10::TensorImpl>(c10::TensorImpl::VIEW, c10::Storage(tensor.storage()),
                                                               tensor.key_set(), c10::scalarTypeToTypeMeta(type));
    view.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, tensor.storage_offset() * parts);
    return view;
}

} // namespace opdock_torch
