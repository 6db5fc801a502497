// Calls of opdock's operators from a lowering, and what their callers share.
#pragma once

#include "lowering/numbers.h"

#include <tuple>

namespace opdock_torch {

using at::IntArrayRef;
using at::Tensor;
using OptionalTensor = std::optional<Tensor>;
using TwoTensors = std::tuple<Tensor, Tensor>;
using ThreeTensors = std::tuple<Tensor, Tensor, Tensor>;

// Runs an operator on the current device. The arguments are in its schema's order, with None or an undefined tensor
// for one that is absent. Declines if opdock finds them invalid, so a lowering checks only what it relies on itself.
void launch(const opdock::Op &op, std::initializer_list<c10::IValue> arguments);

inline Tensor or_undefined(const OptionalTensor &tensor) { return tensor.value_or(Tensor()); }

// Counted from 0. A tensor without dimensions counts as having one.
inline int64_t dim_of(const Tensor &tensor, int64_t dim) { return c10::maybe_wrap_dim(dim, tensor.dim()); }

inline Tensor at_least_1d(const Tensor &tensor) { return tensor.dim() == 0 ? view_of(tensor, {1}, {1}) : tensor; }

// For a tensor with one element.
inline Tensor without_dims(const Tensor &tensor) { return tensor.view(IntArrayRef()); }

// A view of a vector that runs along one of `ndim` dimensions, and is broadcast along the others.
Tensor along(const Tensor &vector, int64_t dim, int64_t ndim);

Tensor new_in_format(IntArrayRef sizes, c10::ScalarType type, c10::MemoryFormat format);

// With the shape and dtype of `model`, and channels-last if that is. Undefined unless it is wanted.
Tensor new_like(const Tensor &model, bool wanted = true);

Tensor new_filled(IntArrayRef sizes, c10::ScalarType type, const c10::Scalar &value);

// One integer for each spatial dimension. Torch lets a single one stand for all.
std::vector<int64_t> for_each_dim(IntArrayRef list, int64_t rank);

} // namespace opdock_torch
