// Torch's dtypes and scalars, as lowerings need them.
#pragma once

#include "lowering/launch.h"

namespace opdock_torch {

inline bool is_integer(c10::ScalarType type) { return c10::isIntegralType(type, /*includeBool=*/false); }

// The type of a sum or a statistic of such elements: f32 for the narrower floats, and otherwise their own.
inline c10::ScalarType wide_type(c10::ScalarType type) { return c10::isReducedFloatingType(type) ? c10::kFloat : type; }
inline c10::ScalarType wide_type_of(const at::Tensor &tensor) { return wide_type(tensor.scalar_type()); }

// Declines a type that programs lack, such as a complex one.
inline void require_element_type(c10::ScalarType type) { element_of(type); }

// Declines anything but f16, bf16, f32 and f64.
void require_floats(const at::Tensor &tensor);

// Declines a number that would overflow the type, which the CPU refuses.
void require_to_fit(const c10::Scalar &value, c10::ScalarType type);

// The tensor's element, ready to be stored as `type` in the way that `copy_` converts it.
Expr load_to_copy(Pass &pass, const at::Tensor &tensor, c10::ScalarType type);

double largest_float(c10::ScalarType type);

// The same bytes as integers, which every device can move unchanged, whatever types it computes with.
// An element of 16 bytes becomes two, in a new last dimension.
at::Tensor as_integers(const at::Tensor &tensor);

} // namespace opdock_torch
