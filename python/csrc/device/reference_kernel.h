// Torch's CPU kernel as the `cpu` kernel of an operator that an adapter has taken over. With one, the library can
// compare and capture the adapter's kernel, as it does for its own operators.
#pragma once

#include "device/adapter_kernel.h"

namespace opdock_torch {

// `sources` is that of the `KernelMapping` from `op` to `kernel`.
void register_reference_kernel(const Operator &op, const opdock::Op &kernel, std::vector<size_t> sources);

} // namespace opdock_torch
