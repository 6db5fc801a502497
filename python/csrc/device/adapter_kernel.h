// An adapter's C kernel for a torch operator.
#pragma once

#include "core/library.h"
#include "device/shapes.h"

namespace opdock_torch {

class AdapterKernel {
  public:
    // `sources` has, for each of the kernel's arguments, an index into torch's arguments followed by its results.
    // The two schemas are known to fit.
    AdapterKernel(const opdock::Op &op, const std::vector<size_t> &sources);

    // Gives the reason if the call was declined, in which case its arguments are still on the stack.
    std::optional<std::string> run(const Operator &op, Stack &stack, c10::Device device);

  private:
    struct Slot {
        size_t source;
        opdock_argument_info info;
    };

    const opdock_op *op_;
    std::vector<Slot> slots_;
    bool makes_own_results_ = false;
    ResultShapes shapes_;
};

} // namespace opdock_torch
