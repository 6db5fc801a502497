// Copies and casts within the device.
#include "lowering/launch.h"
#include "lowering/rows.h"

#include <ATen/MemoryOverlap.h>

namespace opdock_torch {
namespace {

// The same bytes as integers, which every device can move unchanged, whatever types it computes with.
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

at::Tensor lower_copy(const at::Tensor &to, const at::Tensor &from, bool) {
    at::assert_no_internal_overlap(to);
    at::assert_no_partial_overlap(to, from);
    Pass pass;
    if (to.dtype() == from.dtype() && !from.is_cpu()) {
        pass.store(as_integers(to), pass.load(as_integers(from)));
    } else {
        const bool truncates = from.is_floating_point() && c10::isIntegralType(to.scalar_type(), false);
        // The CPU goes through i64 to a narrow integer, so that -1.0 is 255 as u8.
        pass.store(to, truncates && to.itemsize() < 4 ? pass.load(from, c10::kLong) : pass.load(from));
    }
    pass.map();
    return to;
}

} // namespace

void add_copy_rows(Table &table) { table.add("aten::copy_", lower_copy); }

} // namespace opdock_torch
