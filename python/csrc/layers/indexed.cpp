#include "layers/indexed.h"

#include "device/transfer.h"

#include <ATen/ExpandUtils.h>

#include <numeric>

namespace opdock_torch {
namespace {

Tensor on_device_of(const Tensor &tensor, const Tensor &index) {
    if (!index.is_cpu()) {
        return index;
    }
    // A copy, since the caller may change its own before the upload runs.
    return upload_without_waiting(index.clone(c10::MemoryFormat::Contiguous), tensor.device());
}

at::DimVector all_dims(int64_t ndim) {
    at::DimVector dims(ndim);
    std::iota(dims.begin(), dims.end(), 0);
    return dims;
}

at::DimVector broadcast_sizes(const std::vector<Tensor> &indices) {
    at::DimVector sizes;
    for (const Tensor &index : indices) {
        require(at::are_expandable(sizes, index.sizes()));
        sizes = at::infer_size_dimvector(sizes, index.sizes());
    }
    return sizes;
}

Tensor with_trailing_dims(const Tensor &tensor, int64_t count) {
    at::DimVector sizes(tensor.sizes());
    at::DimVector strides(tensor.strides());
    sizes.append(count, 1);
    strides.append(count, 0);
    return view_of(tensor, sizes, strides);
}

} // namespace

Indexed::Indexed(const Tensor &tensor, IntArrayRef dims, std::vector<Tensor> indices, IntArrayRef sizes,
                 IntArrayRef kept)
    : indices_(std::move(indices)), sizes_(sizes) {
    at::DimVector table_sizes;
    at::DimVector table_strides;
    for (size_t which = 0; which < dims.size(); ++which) {
        const c10::ScalarType type = indices_[which].scalar_type();
        require(type == c10::kLong || type == c10::kInt);
        require(tensor.size(dims[which]) != 0 || c10::multiply_integers(sizes) == 0);
        table_sizes.push_back(tensor.size(dims[which]));
        table_strides.push_back(tensor.stride(dims[which]));
    }
    for (size_t dim = 0; dim < sizes.size(); ++dim) {
        require(kept[dim] == CHOSEN || sizes[dim] <= tensor.size(kept[dim]));
        table_sizes.push_back(kept[dim] == CHOSEN ? 1 : sizes[dim]);
        table_strides.push_back(kept[dim] == CHOSEN ? 0 : tensor.stride(kept[dim]));
    }
    require_element_type(tensor.scalar_type());
    table_ = view_of(tensor, table_sizes, table_strides);
}

Indexed Indexed::by_indices(const Tensor &tensor, const OptionalIndices &given) {
    at::DimVector dims;
    std::vector<Tensor> indices;
    int64_t next_dim = 0;
    bool are_distinct = true;
    for (const OptionalTensor item : given) {
        const Tensor index = or_undefined(item);
        if (!index.defined()) {
            ++next_dim;
        } else if (is_mask(index)) {
            require(index.dim() > 0 && next_dim + index.dim() <= tensor.dim());
            require(index.sizes() == tensor.sizes().slice(next_dim, index.dim()));
            for (const Tensor &column : on_device_of(tensor, index.nonzero()).unbind(1)) {
                dims.push_back(next_dim++);
                indices.push_back(column);
            }
        } else {
            are_distinct = false;
            dims.push_back(next_dim++);
            indices.push_back(on_device_of(tensor, index));
        }
    }
    require(!dims.empty() && next_dim <= tensor.dim());

    at::DimVector kept = all_dims(tensor.dim());
    kept.erase(std::ranges::remove_if(kept, [&](int64_t dim) { return std::ranges::count(dims, dim); }).begin(),
               kept.end());
    // The indices' shape takes their place if they are adjacent, and otherwise comes first.
    const int64_t before = dims.back() - dims.front() + 1 == std::ssize(dims) ? dims.front() : 0;
    const at::DimVector chosen = broadcast_sizes(indices);
    for (size_t which = 0; which < dims.size(); ++which) {
        require(tensor.size(dims[which]) != 0 || c10::multiply_integers(chosen) == 0);
        indices[which] = with_trailing_dims(indices[which], std::ssize(kept) - before);
    }
    at::DimVector sizes;
    for (const int64_t dim : kept) {
        sizes.push_back(tensor.size(dim));
    }
    sizes.insert(sizes.begin() + before, chosen.begin(), chosen.end());
    kept.insert(kept.begin() + before, chosen.size(), CHOSEN);
    return Indexed(tensor, dims, std::move(indices), sizes, kept)
        .with(OPDOCK_INDEX_FROM_END | (are_distinct ? OPDOCK_INDEX_ANY_ORDER : 0));
}

Indexed Indexed::by_slice(const Tensor &tensor, int64_t dim, const Tensor &index) {
    require(index.dim() <= 1 && (tensor.dim() > 0 || index.numel() == 1));
    return by_grid(at_least_1d(tensor), dim_of(tensor, dim), {index});
}

Indexed Indexed::by_grid(const Tensor &tensor, IntArrayRef dims, std::vector<Tensor> vectors) {
    at::DimVector sizes(tensor.sizes());
    at::DimVector kept = all_dims(tensor.dim());
    for (size_t which = 0; which < dims.size(); ++which) {
        require(tensor.size(dims[which]) != 0 || vectors[which].numel() == 0);
        sizes[dims[which]] = vectors[which].numel();
        kept[dims[which]] = CHOSEN;
        vectors[which] = along(vectors[which], dims[which], tensor.dim());
    }
    return Indexed(tensor, dims, std::move(vectors), sizes, kept);
}

Indexed Indexed::by_element(const Tensor &tensor, int64_t dim, const Tensor &index) {
    const Tensor table = at_least_1d(tensor);
    const Tensor places = at_least_1d(index);
    require(places.dim() == table.dim());
    at::DimVector kept = all_dims(table.dim());
    kept[dim_of(tensor, dim)] = CHOSEN;
    return Indexed(table, dim_of(tensor, dim), {places}, places.sizes(), kept);
}

Tensor Indexed::read_into(const Tensor &output) const {
    static const opdock::Op op("gather");
    launch(op, {table_, indices_, flags_ & ~OPDOCK_INDEX_ANY_ORDER, output});
    return output;
}

void Indexed::write(const Tensor &values, int64_t reduction) const {
    static const opdock::Op op("scatter");
    require(values.scalar_type() == table_.scalar_type() && at::is_expandable_to(values.sizes(), sizes_));
    // Otherwise the order is kept, so that repeated indices give the CPU's result on every run.
    const bool is_exact = reduction != 0 && !values.is_floating_point();
    launch(op, {values.expand(sizes_), indices_, reduction, flags_ | (is_exact ? OPDOCK_INDEX_ANY_ORDER : 0), table_});
}

} // namespace opdock_torch
