// The shapes of a reduction, and its launches.
#pragma once

#include "lowering/launch.h"

namespace opdock_torch {

class Reduction {
  public:
    // Reduces all dimensions if none is named. Raises the CPU's error for one that is out of range or named twice.
    Reduction(at::IntArrayRef sizes, at::OptionalIntArrayRef dims, bool keepdim);

    // How many elements go into each result.
    int64_t count() const { return count_; }

    // A new tensor with a size of 1 in the reduced dimensions, which a pass can store to and later broadcast.
    at::Tensor new_kept(c10::ScalarType type) const { return new_tensor(kept_sizes_, type); }

    // Launches a pass that stores to tensors from `new_kept`. `reduction` is an `OPDOCK_REDUCE_*`.
    void run(const Pass &pass, int64_t reduction, const at::Tensor &positions = {}) const;

    // Stores `value` to a tensor from `new_kept`, runs the pass, and gives that tensor.
    at::Tensor reduce_kept(Pass &pass, int64_t reduction, const Expr &value, c10::ScalarType type) const;
    // The same, with the shape of torch's result.
    at::Tensor reduce(Pass &pass, int64_t reduction, const Expr &value, c10::ScalarType type) const;

    // As `reduce_kept`, for the sum of a float `value`. In a second pass, `finish` turns each sum into a result.
    at::Tensor sum_then(Pass &pass, const Expr &value, c10::ScalarType type,
                        c10::function_ref<Expr(Pass &, Expr sum)> finish) const;
    at::Tensor mean(Pass &pass, const Expr &value, c10::ScalarType type) const;

    // Gives a tensor from `new_kept` the shape of torch's result.
    at::Tensor result(at::Tensor kept) const;

  private:
    uint64_t dims_ = 0;
    int64_t count_ = 1;
    at::DimVector kept_sizes_;
    at::DimVector result_sizes_;
};

} // namespace opdock_torch
