#include "distributed/subgroups.h"

#include "distributed/interrupts.h"

#include <ATen/ATen.h>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

namespace opdock_torch {
namespace {

// Each look reads a key of every rank.
constexpr std::chrono::milliseconds DISAGREEMENT_INTERVAL{500};

std::string listed(const std::vector<int> &ranks) { return "[" + c10::Join(", ", ranks) + "]"; }

// It holds the number of the rank's last try, and after a space its survivors.
std::string shrink_key_of(int rank) { return c10::str("shrink/", rank); }

void expect_same_survivors(const Rendezvous &parent, int64_t own_try, const std::string &own_survivors) {
    std::vector<std::string> keys;
    for (int rank = 0; rank < parent.size; rank++) {
        keys.push_back(shrink_key_of(rank));
    }
    const std::vector<std::vector<uint8_t>> values = parent.store->multiGet(keys);
    for (int rank = 0; rank < parent.size; rank++) {
        const std::string value(values[rank].begin(), values[rank].end());
        const std::string its_survivors = value.substr(value.find(' ') + 1);
        // A rank whose earlier try has failed may yet come back with this rank's list.
        if (std::stoll(value) >= own_try && its_survivors != own_survivors) {
            throw opdock::Error(OPDOCK_MISMATCH, c10::str("rank ", parent.rank, " keeps the ranks ", own_survivors,
                                                          ", but rank ", rank, " keeps ", its_survivors));
        }
    }
}

} // namespace

void agree_on_split(Communicator &parent, const std::vector<int> &members) {
    const int own_rank = parent.rendezvous().rank;
    const int size = parent.rendezvous().size;
    const auto digest = static_cast<int64_t>(std::hash<std::string>()(listed(members)));
    const at::TensorOptions on_host = at::dtype(at::kLong).device(c10::kCPU);
    const at::Tensor own = at::full({1}, digest, on_host);
    const at::Tensor all = at::empty({size}, on_host);
    parent.submit({.type = c10d::OpType::ALLGATHER,
                   .inputs = {own},
                   .outputs = {all},
                   .asynchronous = false,
                   .timeout = c10d::kUnsetTimeout,
                   .run = [&](const Collectives &on) { on.all_gather(own, all); },
                   .is_control = true});
    // Refusing only now leaves no rank waiting.
    for (const int member : members) {
        TORCH_CHECK_VALUE(0 <= member && member < size, "opdock: cannot split off the ranks ", listed(members),
                          " from a group of ", size);
    }
    if (std::ranges::count(members, own_rank) == 0) {
        return;
    }
    for (const int member : members) {
        TORCH_CHECK_WITH(DistBackendError, all.const_data_ptr<int64_t>()[member] == digest, "opdock: rank ", own_rank,
                         " splits off the ranks ", listed(members), ", but rank ", member, " was given another list");
    }
}

Shrinker::Shrinker(const Rendezvous &parent) : parent_(parent) {
    parent.store->set(shrink_key_of(parent.rank), "0 []");
}

std::vector<int> Shrinker::survivors(const std::vector<int64_t> &excluded) const {
    std::vector<bool> is_excluded(parent_.size);
    for (const int64_t rank : excluded) {
        TORCH_CHECK_VALUE(0 <= rank && rank < parent_.size && rank != parent_.rank, "opdock: rank ", parent_.rank,
                          " of ", parent_.size, " cannot exclude rank ", rank);
        is_excluded[rank] = true;
    }
    std::vector<int> remaining;
    for (int rank = 0; rank < parent_.size; rank++) {
        if (!is_excluded[rank]) {
            remaining.push_back(rank);
        }
    }
    return remaining;
}

Rendezvous Shrinker::begin(const std::vector<int> &survivors, std::chrono::milliseconds timeout) {
    const std::string list = listed(survivors);
    parent_.store->set(shrink_key_of(parent_.rank), c10::str(++tries_, " ", list));
    auto poll = [parent = parent_, own_try = tries_, list, since_last_look = Stopwatch()]() mutable {
        if (since_last_look.elapsed() >= DISAGREEMENT_INTERVAL) {
            since_last_look = {};
            expect_same_survivors(parent, own_try, list);
        }
    };
    const std::string prefix = c10::str("shrunk/", std::hash<std::string>()(list));
    return {.store = c10::make_intrusive<c10d::PrefixStore>(prefix, parent_.store),
            .rank = static_cast<int>(std::ranges::find(survivors, parent_.rank) - survivors.begin()),
            .size = static_cast<int>(survivors.size()),
            .timeout = timeout,
            .serves_devices = parent_.serves_devices,
            .poll = std::move(poll)};
}

} // namespace opdock_torch
