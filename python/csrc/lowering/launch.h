// The primitives, on torch's tensors. Each runs on the current stream, and declines a tensor that it cannot take.
#pragma once

#include "core/library.h"
#include "device/lowered.h"

#include <c10/util/SmallVector.h>

namespace opdock_torch {

using opdock::Expr;

// Declines a tensor that the primitives cannot be given.
void require_on_device(const at::Tensor &tensor);

// Declines a type that programs lack, such as a complex one.
opdock_dtype element_of(c10::ScalarType type);

// On the current device, and without torch's dispatcher. With no strides, it is contiguous.
at::Tensor new_tensor(at::IntArrayRef sizes, c10::ScalarType type, at::IntArrayRef strides = {});

// `as_strided` without the dispatcher and its checks. `offset` counts from the tensor's first element.
at::Tensor view_of(const at::Tensor &tensor, at::IntArrayRef sizes, at::IntArrayRef strides, int64_t offset = 0);

// `args` is the operator's struct of arguments. Declines a call that the library finds invalid.
void dispatch(const opdock::Op &op, c10::Device device, const void *args);

// One launch of `map` or `map_reduce`. Write it anew in each call: equal programs are compiled once.
//
//     Pass pass;
//     const Expr x = pass.load(input);
//     pass.store(output, where(x > 0, x, x * pass.scalar(slope, x)));
//     pass.map();
class Pass {
  public:
    // The tensor's element, widened and broadcast. A CPU tensor without dimensions becomes a scalar.
    Expr load(const at::Tensor &tensor);
    // The same, converted to `type`. A scalar is converted only to the widened type, and on the host.
    Expr load(const at::Tensor &tensor, c10::ScalarType type);

    // For a pass that several operators write. From now on a tensor is loaded once, however often it is asked for.
    void share_loads() { shares_loads_ = true; }
    // Makes `load` give `value` for this tensor, which needs no data.
    void define(const at::Tensor &tensor, const Expr &value) { known_.emplace_back(tensor, value); }

    // A number that may differ between calls, in that type widened, or in the type of `like`.
    Expr scalar(const c10::Scalar &value, c10::ScalarType type) { return scalar(value, element_of(type)); }
    Expr scalar(const c10::Scalar &value, const Expr &like) { return scalar(value, like.dtype()); }
    Expr integer(int64_t value) { return scalar(value, OPDOCK_I64); }

    // A number that is part of the program.
    Expr constant(const Expr &number, c10::ScalarType type) { return builder_.constant(element_of(type), number); }

    // `start + position[0] * steps[0] + ...`, as i64, with a step for each dimension of the outputs.
    Expr counter(at::IntArrayRef steps, int64_t start = 0);
    // The position along one of `ndim` dimensions, and the row-major position in a shape.
    Expr position(int64_t dim, int64_t ndim);
    Expr flat_position(at::IntArrayRef sizes);

    // Casts the value to the tensor's type.
    void store(const at::Tensor &tensor, const Expr &value);

    const opdock::ProgramBuilder &builder() const { return builder_; }

    void map() const;
    // `reduction` is an `OPDOCK_REDUCE_*`, and `dims` has a bit for each dimension to reduce. The outputs and
    // `positions` have every dimension, with a size of 1 in those.
    void reduce(int64_t reduction, uint64_t dims, const at::Tensor &positions = {}) const;

  private:
    Expr element_of_tensor(const at::Tensor &tensor);
    Expr scalar(const c10::Scalar &value, opdock_dtype type);
    void launch(int64_t reduction, uint64_t dims, const at::Tensor &positions) const;

    opdock::ProgramBuilder builder_;
    c10::SmallVector<at::Tensor, 4> inputs_;
    c10::SmallVector<at::Tensor, 2> outputs_;
    c10::SmallVector<int64_t, 4> integers_;
    c10::SmallVector<double, 4> reals_;
    c10::SmallVector<int64_t, 8> counters_;
    int32_t counter_count_ = 0;
    std::vector<std::pair<at::Tensor, Expr>> known_;
    bool shares_loads_ = false;
};

// `output = alpha * a @ b + beta * c`. `c` may be undefined if `beta` is 0.
void launch_matmul(const at::Tensor &output, const at::Tensor &a, const at::Tensor &b, const at::Tensor &c = {},
                   double alpha = 1, double beta = 0);

} // namespace opdock_torch
