// Torch's tensors as opdock's, without a copy.
#pragma once

#include "core/library.h"

#include <ATen/core/TensorBase.h>

#include <optional>

namespace opdock_torch {

// Empty for a type that DLPack's codes do not cover, such as a quantised one.
std::optional<opdock_dtype> try_dtype_of(c10::ScalarType type);
opdock_dtype dtype_of(c10::ScalarType type);
c10::ScalarType scalar_type_of(opdock_dtype dtype);

// Borrows the tensor's memory, sizes and strides: keep it alive, and do not resize it.
opdock_tensor describe(const at::TensorBase &tensor);

// A tensor argument, which is NULL if the tensor is undefined: `opdock_f(context, Borrowed(x), ...)`.
class Borrowed {
  public:
    explicit Borrowed(const at::TensorBase &tensor)
        : present_(tensor.defined()), view_(present_ ? describe(tensor) : opdock_tensor{}) {}

    const opdock_tensor *get() const { return present_ ? &view_ : nullptr; }
    operator const opdock_tensor *() const { return get(); }

  private:
    bool present_;
    opdock_tensor view_;
};

} // namespace opdock_torch
