// An opdock group whose ranks meet in a torch store.
#pragma once

#include "core/library.h"

#include <torch/csrc/distributed/c10d/Store.hpp>

namespace opdock_torch {

using Group = std::shared_ptr<opdock_group>;

struct Rendezvous {
    c10::intrusive_ptr<c10d::Store> store;
    int rank;
    int size;
    std::chrono::milliseconds timeout;

    // That of two of these ranks. `first` gets the number 0.
    Rendezvous of_pair(const std::string &purpose, int first, int second) const;
};

// With `watch`, neither joining nor any call times out. Instead `watch` is polled while joining, and throws to give up.
Group join(const Rendezvous &rendezvous, std::function<void()> watch = nullptr);

} // namespace opdock_torch
