// The tensors that a step of batch norm makes. A small layer spends more on making them than on its kernels.
#pragma once

#include "core/batch_norm.h"

namespace opdock_torch {

// `at::empty_like`, without three passes through torch's dispatcher for a dense tensor on the CPU.
at::Tensor new_like(const at::Tensor &tensor);

// Room for the mask that suits the input's layout.
at::Tensor new_mask(const at::Tensor &input);

// Room for the count, the mean and `invstd` in one tensor. It is of integers, which no hook on saved tensors rounds.
at::Tensor new_packed_statistics(const at::Tensor &input);

// The statistics as a call takes them. It borrows their memory.
class BorrowedStatistics {
  public:
    BorrowedStatistics(const Statistics &statistics);
    BorrowedStatistics(const at::Tensor &packed, const at::Tensor &input);
    BorrowedStatistics(const BorrowedStatistics &) = delete;

    opdock_tensor mean, invstd, count;

  private:
    int64_t channels_ = 0;
};

} // namespace opdock_torch
