// What an operator's results look like, according to torch's meta kernel.
#pragma once

#include "device/call.h"

#include <map>
#include <mutex>

namespace opdock_torch {

// Remembers its answers, because many meta kernels are written in Python. One for each operator.
class ResultShapes {
  public:
    // A meta tensor for each result; undefined where there is none. Throws if the meta kernel refuses the call.
    std::vector<at::Tensor> operator()(const Operator &op, std::span<const c10::IValue> arguments);

  private:
    std::mutex mutex_;
    std::map<std::vector<int64_t>, std::vector<at::Tensor>> known_;
};

} // namespace opdock_torch
