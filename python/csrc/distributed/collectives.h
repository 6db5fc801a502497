// Torch's collectives in terms of opdock's, which take contiguous tensors. Each runs on the current stream.
#pragma once

#include "core/context.h"

#include <torch/csrc/distributed/c10d/Types.hpp>

namespace opdock_torch {

using Tensors = std::vector<at::Tensor>;

struct Message {
    at::Tensor tensor;
    int peer;
    int tag;
};

// Torch's name for an `OPDOCK_REDUCE_*` value.
c10d::ReduceOp reduce_op_of(int64_t reduction);

// The factor of `ReduceOp.PREMUL_SUM`, if it is given as a tensor. Otherwise undefined.
at::Tensor factor_tensor_of(const c10d::ReduceOp &op);

class Collectives {
  public:
    Collectives(opdock_group *group, c10::Device device);

    void all_reduce(const at::Tensor &data, const c10d::ReduceOp &op) const;
    void reduce(const at::Tensor &input, const at::Tensor &output, const c10d::ReduceOp &op, int64_t root) const;
    void broadcast(const at::Tensor &data, int64_t root) const;
    void all_gather(const at::Tensor &input, const at::Tensor &output) const;
    void all_gather(const at::Tensor &input, const Tensors &outputs) const;
    void gather(const at::Tensor &input, const Tensors &outputs, int64_t root) const;
    void scatter(const Tensors &inputs, const at::Tensor &output, int64_t root) const;
    void reduce_scatter(const at::Tensor &input, const at::Tensor &output, const c10d::ReduceOp &op) const;
    void reduce_scatter(const Tensors &inputs, const at::Tensor &output, const c10d::ReduceOp &op) const;
    // The sizes count rows; none means equal parts.
    void all_to_all(const at::Tensor &input, const at::Tensor &output, c10::IntArrayRef input_rows,
                    c10::IntArrayRef output_rows) const;
    void all_to_all(const Tensors &inputs, const Tensors &outputs) const;
    void send_receive(const std::vector<Message> &sends, const std::vector<Message> &receives) const;
    void barrier() const;

  private:
    using Counts = std::vector<int64_t>;

    void sparse_sum(const at::Tensor &data) const;
    void exchange(const at::Tensor &input, const at::Tensor &output, const Counts &sent, const Counts &received) const;
    // The elements of each rank's part. All parts must have the dtype of `like`.
    Counts counts_of(const Tensors &parts, const at::Tensor &like) const;
    Counts counts_of(const at::Tensor &whole, c10::IntArrayRef rows) const;
    // `count` for `rank`, and 0 for the others.
    Counts counts_for_one(int64_t rank, int64_t count) const;

    opdock_group *group_;
    Context context_;
    int64_t rank_, size_;
};

} // namespace opdock_torch
