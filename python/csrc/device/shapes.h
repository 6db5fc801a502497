// Whether a call is valid, and what its results look like.
#pragma once

#include "device/aliasing.h"

#include <map>
#include <mutex>

namespace opdock_torch {

// Why a call is kept from an adapter's kernel.
constexpr const char *NOT_PLAIN =
    "a tensor is sparse, lazily conjugated or negated, or of a dtype that adapters cannot be given";
constexpr const char *ORDER_MATTERS = "a written tensor overlaps itself or another, so the order of the writes matters";

struct Shapes {
    // A meta tensor for each result; undefined where there is none, or where its size depends on the data.
    std::vector<at::Tensor> results;
    // Why the call must be left to the host. Empty if a kernel may have it.
    std::string left_to_host;
    // Meta tensors, if the one result is a list.
    c10::IValue list = {};
};

// Remembers its answers, because finding one is slow: many meta kernels are written in Python. One for each operator.
class ShapeCache {
  public:
    explicit ShapeCache(bool depends_on_data) : depends_on_data_(depends_on_data) {}

    // Throws the CPU's error if the call is invalid.
    Shapes check_and_shape(const Operator &op, std::span<const c10::IValue> arguments, std::span<const Alias> aliases);

  private:
    const bool depends_on_data_;
    std::mutex mutex_;
    std::map<std::vector<int64_t>, Shapes> known_;
};

} // namespace opdock_torch
