// Where the ranks of `split_group` and `shrink_group` meet. Both notice ranks that ask for different groups.
//
// Torch names the new group's ranks, so they join it like any other. The library's own shrink would have to wait for
// the ranks that are excluded but still alive.
#pragma once

#include "distributed/communicator.h"

namespace opdock_torch {

// All ranks of `parent` call it together. Throws unless each of `members` has given the same list, if this rank is one.
void agree_on_split(Communicator &parent, const std::vector<int> &members);

class Shrinker {
  public:
    // Clears what an earlier attempt has left in the store, so it must come before the ranks join.
    explicit Shrinker(const Rendezvous &parent);

    // The parent's ranks that remain, in order. They include this one.
    std::vector<int> survivors(const std::vector<int64_t> &excluded) const;
    // Starts a try at shrinking. Joining there fails once another rank tries with other survivors.
    Rendezvous begin(const std::vector<int> &survivors, std::chrono::milliseconds timeout);

  private:
    const Rendezvous parent_;
    int64_t tries_ = 0;
};

} // namespace opdock_torch
