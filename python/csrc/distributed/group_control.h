// What a group's works and mailbox need from the communicator that owns them.
#pragma once

#include "core/library.h"

#include <ATen/core/ivalue.h>

namespace opdock_torch {

using FuturePtr = c10::intrusive_ptr<c10::ivalue::Future>;

class GroupControl : public std::enable_shared_from_this<GroupControl> {
  public:
    // The failure that has ended the group, with its message in `opdock_last_error`; otherwise `OPDOCK_OK`.
    virtual opdock_status status() = 0;
    // Fails every pending and later call, and tells the other ranks.
    virtual void abort(const std::string &reason) = 0;
    // The longest wait for another rank.
    virtual std::chrono::milliseconds timeout() const = 0;
    // Notes that torch may wait for this future, in a way that only a failure interrupts.
    virtual void future_taken(const FuturePtr &future) = 0;

  protected:
    ~GroupControl() = default;
};

} // namespace opdock_torch
