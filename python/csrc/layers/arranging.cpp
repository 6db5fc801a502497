// Operators that only move elements.
#include "layers/indexed.h"
#include "layers/rows.h"

#include <ATen/WrapDimUtilsMulti.h>

namespace opdock_torch {
namespace {

Tensor lower_cat(at::TensorList all, int64_t dim) {
    require(!all.empty());
    c10::ScalarType type = all[0].scalar_type();
    c10::MemoryFormat format = all[0].suggest_memory_format();
    c10::SmallVector<Tensor, 8> parts;
    for (const Tensor &tensor : all) {
        require(tensor.dim() > 0);
        type = c10::promoteTypes(type, tensor.scalar_type());
        format = tensor.suggest_memory_format() == format ? format : c10::MemoryFormat::Contiguous;
        // An empty vector may stand beside any shape.
        if (tensor.dim() > 1 || tensor.numel() > 0) {
            parts.push_back(tensor);
        }
    }
    if (parts.empty()) {
        return new_tensor({0}, type);
    }
    dim = dim_of(parts[0], dim);
    at::DimVector sizes(parts[0].sizes());
    int64_t total = 0;
    for (const Tensor &part : parts) {
        require(part.dim() == parts[0].dim());
        sizes[dim] = part.size(dim);
        require(part.sizes() == IntArrayRef(sizes));
        total += part.size(dim);
    }
    sizes[dim] = total;
    const Tensor result = new_in_format(sizes, type, format);
    int64_t start = 0;
    for (const Tensor &part : parts) {
        Pass pass;
        pass.store(view_of(result, part.sizes(), result.strides(), start * result.stride(dim)), pass.load(part));
        pass.map();
        start += part.size(dim);
    }
    return result;
}

Tensor lower_flip(const Tensor &self, IntArrayRef named) {
    const auto is_flipped = at::dim_list_to_bitset(named, self.dim());
    at::DimVector dims;
    std::vector<Tensor> countdowns;
    for (int64_t dim = 0; dim < self.dim(); ++dim) {
        if (is_flipped[dim] && self.size(dim) > 1) {
            dims.push_back(dim);
            countdowns.push_back(new_tensor({self.size(dim)}, c10::kLong));
            Pass pass;
            pass.store(countdowns.back(), pass.counter({-1}, self.size(dim) - 1));
            pass.map();
        }
    }
    return dims.empty() ? self.clone() : Indexed::by_grid(self, dims, countdowns).read_into(new_like(self));
}

// `SIDE` is 1 for the upper triangle, and -1 for the lower.
template <int64_t SIDE> Tensor lower_triangle(const Tensor &self, int64_t diagonal) {
    require(self.dim() >= 2);
    at::DimVector steps(self.dim() - 2, 0);
    steps.append({-SIDE, SIDE});
    const Tensor result = new_tensor(self.sizes(), self.scalar_type());
    Pass pass;
    const Expr distance = pass.counter(steps, -SIDE * std::clamp(diagonal, -self.size(-2), self.size(-1)));
    pass.store(result, where(distance >= 0, pass.load(self), 0));
    pass.map();
    return result;
}

} // namespace

void add_arranging_rows(Table &table) {
    table.add("aten::cat", lower_cat);
    table.add("aten::flip", lower_flip);
    table.add("aten::tril", lower_triangle<-1>);
    table.add("aten::triu", lower_triangle<1>);
}

} // namespace opdock_torch
