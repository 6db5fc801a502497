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
    // The group starts with it.
    std::chrono::milliseconds timeout;
    // Whether tensors on a device may come beside those on the host.
    bool serves_devices = false;
    // Optional. It is called while `join` waits, and throws to give up.
    std::function<void()> poll = {};

    // The rendezvous of two of these ranks, in which `first` is rank 0.
    Rendezvous of_pair(const std::string &purpose, int first, int second) const;
};

// Returns once all ranks have joined. If a signal interrupts it, the ranks that are waiting too get an error.
Group join(const Rendezvous &rendezvous);

// Two groups of the same ranks, so that calls on a device need not queue behind those on the host.
struct GroupsByLane {
    Group host;
    // NULL on all ranks unless rank 0 serves devices and no rank is of release 1.0.
    Group device;
};

GroupsByLane join_lanes(const Rendezvous &rendezvous);

// Neither joining nor any call times out. Instead `poll` is called while joining, and throws to give up.
Group join_without_timeout(const Rendezvous &rendezvous, std::function<void()> poll);

} // namespace opdock_torch
