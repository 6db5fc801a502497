// Reading by indices and masks.
#include "layers/indexed.h"
#include "layers/rows.h"

#include <c10/util/strides.h>

namespace opdock_torch {
namespace {

Tensor lower_index(const Tensor &self, const OptionalIndices &indices) {
    return Indexed::by_indices(self, indices).read();
}

Tensor lower_index_select(const Tensor &self, int64_t dim, const Tensor &index) {
    const Tensor result = Indexed::by_slice(self, dim, index).read();
    return self.dim() == 0 ? without_dims(result) : result;
}

Tensor lower_gather(const Tensor &self, int64_t dim, const Tensor &index, bool /*sparse_grad*/) {
    dim = dim_of(self, dim);
    const Tensor result = new_tensor(index.sizes(), self.scalar_type());
    if (index.numel() != 0) {
        Indexed::by_element(self, dim, index).read_into(at_least_1d(result));
    }
    return result;
}

// The positions of the first `size` elements that are not zero, or of all, which means waiting for their count.
Tensor nonzero_positions(const Tensor &self, std::optional<int64_t> size, int64_t fill) {
    const Tensor is_set = (self.scalar_type() == c10::kBool ? self : self.ne(0)).reshape({-1});
    const Tensor ranks = is_set.cumsum(0);
    const auto wait_for_count = [&] { return self.numel() == 0 ? 0 : ranks[-1].item<int64_t>(); };
    const int64_t count = size ? *size : wait_for_count();
    const Tensor flat_positions = new_filled({count}, c10::kLong, -1);
    if (count != 0 && self.numel() != 0) {
        const Tensor everywhere = new_like(ranks);
        Pass pass;
        pass.store(ranks, where(pass.load(is_set), pass.load(ranks) - 1, -1));
        pass.store(everywhere, pass.position(0, 1));
        pass.map();
        Indexed::by_slice(flat_positions, 0, ranks).with(OPDOCK_INDEX_SKIP | OPDOCK_INDEX_ANY_ORDER).write(everywhere);
    }
    const Tensor result = new_tensor({count, self.dim()}, c10::kLong);
    const at::DimVector steps = c10::contiguous_strides(self.sizes());
    for (int64_t dim = 0; dim < self.dim(); ++dim) {
        Pass pass;
        const Expr flat = pass.load(flat_positions);
        const Expr position = flat / pass.integer(steps[dim]) % pass.integer(self.size(dim));
        pass.store(result.select(1, dim), where(flat < 0, pass.integer(fill), position));
        pass.map();
    }
    return result;
}

Tensor lower_nonzero(const Tensor &self) { return nonzero_positions(self, std::nullopt, 0); }

Tensor lower_nonzero_static(const Tensor &self, int64_t size, int64_t fill) {
    require(size >= 0);
    return nonzero_positions(self, size, fill);
}

} // namespace

void add_gather_rows(Table &table) {
    table.add("aten::gather", lower_gather);
    table.add("aten::index.Tensor", lower_index);
    table.add("aten::index_select", lower_index_select);
    table.add("aten::nonzero", lower_nonzero);
    table.add("aten::nonzero_static", lower_nonzero_static);
}

} // namespace opdock_torch
