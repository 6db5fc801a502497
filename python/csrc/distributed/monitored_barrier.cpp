#include "distributed/monitored_barrier.h"

#include "distributed/interrupts.h"

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

namespace opdock_torch {
namespace {

// Counts the arrivals of all ranks, at all of the group's monitored barriers.
constexpr const char *ARRIVALS_KEY = "monitored_barrier/arrivals";

// Counts those of one rank.
std::string arrivals_key_of(int rank) { return c10::str(ARRIVALS_KEY, "/", rank); }

std::vector<std::string> arrivals_keys(int ranks) {
    std::vector<std::string> keys;
    for (int rank = 0; rank < ranks; rank++) {
        keys.push_back(arrivals_key_of(rank));
    }
    return keys;
}

// In gloo's words, since programs parse them.
std::string absence_report(int own_rank, const std::vector<int> &missing, std::chrono::milliseconds timeout,
                           bool name_all) {
    const std::string names = name_all ? "Ranks " + c10::Join(", ", missing) : c10::str("Rank ", missing[0]);
    return c10::str("[Rank ", own_rank, "]: ", names, " failed to pass monitoredBarrier in ", timeout.count(), " ms");
}

WorkPtr start_barrier(Communicator &communicator) {
    // The group's thread waits for the device too, so that the timeout covers that.
    auto barrier = [&communicator, streams = communicator.device_streams()](const Collectives &on) {
        communicator.synchronize(streams);
        on.barrier();
    };
    return communicator.submit({.type = c10d::OpType::BARRIER,
                                .inputs = {},
                                .outputs = {},
                                .asynchronous = true,
                                .timeout = c10d::kUnsetTimeout,
                                .run = std::move(barrier)});
}

} // namespace

MonitoredBarrier::MonitoredBarrier(const Rendezvous &rendezvous) : rendezvous_(rendezvous) {
    rendezvous.store->set(arrivals_key_of(rendezvous.rank), "0");
    if (rendezvous.rank == 0) {
        rendezvous.store->set(ARRIVALS_KEY, "0");
    }
}

void MonitoredBarrier::run(Communicator &communicator, std::chrono::milliseconds timeout, bool name_all) {
    communicator.expect_same_process();
    // Torch passes its default for `timeout=None`, which its manual says stands for the group's.
    if (timeout == c10d::kUnsetTimeout) {
        timeout = communicator.timeout();
    } else if (timeout == kProcessGroupDefaultTimeout) {
        timeout = std::min(timeout, communicator.timeout());
    }
    // A rank of release 1.0 notes nothing in the store, and only enters an ordinary barrier.
    if (barriers_reached_ == 0 && !rendezvous_.store->check(arrivals_keys(rendezvous_.size))) {
        start_barrier(communicator)->wait(timeout);
        return;
    }
    const Stopwatch waited;
    barriers_reached_++;
    rendezvous_.store->add(arrivals_key_of(rendezvous_.rank), 1);
    rendezvous_.store->add(ARRIVALS_KEY, 1);

    WorkPtr barrier;
    // An ordinary barrier cannot wait longer than the group's timeout.
    if (timeout <= communicator.timeout() || all_arrive_within(communicator, timeout)) {
        barrier = start_barrier(communicator);
        if (barrier->completes_within(timeout - waited.elapsed()) && barrier->isSuccess()) {
            return;
        }
    }
    if (const std::vector<int> missing = missing_ranks(); !missing.empty()) {
        std::string report = absence_report(rendezvous_.rank, missing, timeout, name_all);
        if (communicator.status() != OPDOCK_OK) {
            report += c10::str(". The group has failed: ", api().opdock_last_error());
        }
        communicator.abort(report);
        C10_THROW_ERROR(DistBackendError, "opdock: " + report);
    }
    // Every rank has come, so the barrier is about to complete, or has failed for another cause.
    if (!barrier) {
        barrier = start_barrier(communicator);
    }
    barrier->wait(kNoTimeout);
}

// Gives up early if the group fails.
bool MonitoredBarrier::all_arrive_within(Communicator &communicator, std::chrono::milliseconds timeout) const {
    const auto all_arrived = [this] {
        return rendezvous_.store->add(ARRIVALS_KEY, 0) >= barriers_reached_ * rendezvous_.size;
    };
    communicator.abort_if_interrupted([&] {
        poll_interruptibly(timeout, [&] { return all_arrived() || communicator.status() != OPDOCK_OK; });
    });
    return all_arrived();
}

std::vector<int> MonitoredBarrier::missing_ranks() const {
    const std::vector<std::vector<uint8_t>> counts = rendezvous_.store->multiGet(arrivals_keys(rendezvous_.size));
    std::vector<int> missing;
    for (int rank = 0; rank < rendezvous_.size; rank++) {
        const std::string count(counts[rank].begin(), counts[rank].end());
        if (std::stoll(count) < barriers_reached_) {
            missing.push_back(rank);
        }
    }
    return missing;
}

} // namespace opdock_torch
