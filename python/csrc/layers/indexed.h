// Torch's ways of indexing, as calls of `gather` and `scatter`.
#pragma once

#include "layers/named.h"

namespace opdock_torch {

using OptionalIndices = c10::List<OptionalTensor>;

// The elements of a tensor that some indices choose.
class Indexed {
  public:
    // As in `tensor[a, :, b]`. Negative indices count from the end, and a mask makes this wait for its count.
    static Indexed by_indices(const Tensor &tensor, const OptionalIndices &indices);
    // Whole slices along one dimension, as in `index_select`.
    static Indexed by_slice(const Tensor &tensor, int64_t dim, const Tensor &index);
    // One element for each of the index's, as in `gather`.
    static Indexed by_element(const Tensor &tensor, int64_t dim, const Tensor &index);
    // A vector of indices for each of `dims`, in every combination.
    static Indexed by_grid(const Tensor &tensor, IntArrayRef dims, std::vector<Tensor> vectors);

    // Adds `OPDOCK_INDEX_*` flags.
    Indexed &with(int64_t flags) {
        flags_ |= flags;
        return *this;
    }

    IntArrayRef sizes() const { return sizes_; }

    Tensor read() const { return read_into(new_tensor(sizes_, table_.scalar_type())); }
    Tensor read_into(const Tensor &output) const;

    // Writes `values`, which are broadcast. `reduction` is an `OPDOCK_REDUCE_*`, or 0 to overwrite.
    void write(const Tensor &values, int64_t reduction = 0) const;

  private:
    // `kept` has the tensor's dimension for each of `sizes`, or `CHOSEN` where the indices alone decide.
    Indexed(const Tensor &tensor, IntArrayRef dims, std::vector<Tensor> indices, IntArrayRef sizes, IntArrayRef kept);

    static constexpr int64_t CHOSEN = -1;

    // The indexed dimensions, and then one for each of `sizes_`.
    Tensor table_;
    std::vector<Tensor> indices_;
    at::DimVector sizes_;
    int64_t flags_ = 0;
};

inline bool is_mask(const Tensor &index) {
    return index.scalar_type() == c10::kBool || index.scalar_type() == c10::kByte;
}

} // namespace opdock_torch
