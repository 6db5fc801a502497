// An adapter's C kernel for a torch operator.
#pragma once

#include "core/library.h"
#include "device/shapes.h"

namespace opdock_torch {

// A kernel gets a `Scalar[]` as doubles, which hold every integer up to this one.
constexpr int64_t MAX_EXACT_INTEGER = int64_t{1} << 53;

// How a torch operator's call becomes a kernel's. opdock/device/_takeover.py works it out from the two schemas.
struct KernelMapping {
    // For each of the kernel's arguments, an index into torch's arguments followed by its results. One past
    // those stands for a seed, which a random operator gets even if torch gives it no generator.
    std::vector<size_t> sources;
    // Indices of torch's arguments: a written one, and an input that the kernel's schema lets it alias.
    std::vector<std::pair<size_t, size_t>> allowed_aliases;
    // Whether the inputs are expanded to the shape of the result.
    bool broadcasts;
};

std::vector<opdock_argument_info> arguments_declared_by(const opdock::Op &op);

class AdapterKernel {
  public:
    AdapterKernel(const opdock::Op &op, KernelMapping mapping);

    // Runs the call, or gives the reason why the kernel cannot; the arguments are then still on the stack.
    // Throws the CPU's error if the call is invalid.
    std::optional<std::string> run(const Operator &op, Stack &stack, c10::Device device);

  private:
    // One call, as it is being prepared.
    struct Call {
        const Operator &op;
        std::span<const c10::IValue> arguments;
        c10::Device device;
        std::vector<Alias> aliases;
        Shapes shapes;
        std::vector<c10::IValue> results;
    };

    c10::IValue kernel_argument(const Call &call, size_t position) const;
    at::Tensor kernel_input(const Call &call, const at::Tensor &tensor, TensorIndex index) const;
    bool must_copy(const Call &call, TensorIndex input) const;
    std::optional<std::string> dispatch(Call &call) const;

    const opdock::Op op_;
    const KernelMapping mapping_;
    const std::vector<opdock_argument_info> declared_;
    const bool makes_own_results_;
    ShapeCache shapes_;
};

} // namespace opdock_torch
