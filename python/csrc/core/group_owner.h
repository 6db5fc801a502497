#pragma once

#include "core/library.h"

#include <c10/core/Device.h>
#include <c10/util/FunctionRef.h>

namespace opdock_torch {

// What Python passes for a `group` argument.
class GroupOwner {
  public:
    virtual ~GroupOwner() = default;

    // Runs `body` on this thread with the group for `device`, after all collectives issued before it.
    virtual void with_group(c10::Device device, c10::function_ref<void(opdock_group *)> body) = 0;
};

} // namespace opdock_torch
