#include "distributed/group.h"

#include "distributed/engine.h"
#include "distributed/interrupts.h"

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

namespace opdock_torch {
namespace {

struct PolledStore {
    c10::intrusive_ptr<c10d::Store> store;
    // Called whenever a key is not there yet.
    std::function<void()> poll;
};

opdock_store store_table(PolledStore polled) {
    auto table = sized<opdock_store>();
    table.user = new PolledStore(std::move(polled));
    table.release = [](void *user) { delete static_cast<PolledStore *>(user); };
    table.set = [](void *user, const char *key, const void *value, uint64_t bytes) {
        const auto *first = static_cast<const uint8_t *>(value);
        return guarded([&] { static_cast<PolledStore *>(user)->store->set(key, std::vector(first, first + bytes)); });
    };
    table.get = [](void *user, const char *key, void *value, uint64_t capacity, uint64_t *bytes) {
        return guarded([&] {
            const auto &[store, poll] = *static_cast<PolledStore *>(user);
            if (!store->check({key})) {
                poll();
                throw opdock::Error(OPDOCK_NOT_FOUND, key);
            }
            const std::vector<uint8_t> found = store->get(key);
            *bytes = found.size();
            if (found.size() <= capacity) {
                std::copy(found.begin(), found.end(), static_cast<uint8_t *>(value));
            }
        });
    };
    return table;
}

Group create_group(const Rendezvous &rendezvous, double timeout_seconds, std::function<void()> poll) {
    const opdock_store store = store_table({rendezvous.store, std::move(poll)});
    const opdock_transport_desc engine = gloo_engine(rendezvous.store, rendezvous.timeout);
    auto desc = sized<opdock_group_desc>();
    desc.rank = rendezvous.rank;
    desc.size = rendezvous.size;
    desc.timeout_seconds = timeout_seconds;
    desc.store = &store;
    desc.engine = &engine;
    poll_signals_in(desc);
    opdock_group *created = nullptr;
    const opdock_status status = api().opdock_group_create(&desc, &created);
    const Group group(created, api().opdock_group_destroy);
    rethrow_interruption();
    check(status);
    return group;
}

// A rank whose joining is interrupted leaves a notice in the store, for the ranks that are waiting for it.
constexpr const char *NOTICE_KEY = "interrupted";

std::string read_notice(c10d::Store &store) { return store.check({NOTICE_KEY}) ? store.get_to_str(NOTICE_KEY) : ""; }

void leave_notice(const Rendezvous &rendezvous) {
    // The time tells it from this rank's notice of an earlier attempt.
    const auto now = std::chrono::system_clock::now().time_since_epoch().count();
    try {
        rendezvous.store->set(NOTICE_KEY, c10::str("rank ", rendezvous.rank, "@", now));
    } catch (const c10::DistError &) {
        // The same Ctrl-C has ended the store's server, which the other ranks notice by themselves.
    }
}

// Throws once there is a new notice.
class NoticePoll {
  public:
    explicit NoticePoll(c10::intrusive_ptr<c10d::Store> store)
        : store_(std::move(store)), old_notice_(read_notice(*store_)) {}

    void operator()() {
        if (since_last_look_.elapsed() < POLL_INTERVAL) {
            return;
        }
        since_last_look_ = {};
        if (const std::string notice = read_notice(*store_); notice != old_notice_) {
            const std::string rank = notice.substr(0, notice.find('@'));
            throw opdock::Error(OPDOCK_PEER_FAILED, c10::str(rank, " has left: ", INTERRUPTED));
        }
    }

  private:
    c10::intrusive_ptr<c10d::Store> store_;
    std::string old_notice_;
    Stopwatch since_last_look_;
};

// Each rank sets its key before it joins, except one of release 1.0, which has no lane for devices.
std::string lane_key_of(int rank) { return c10::str("device_lane_offer/", rank); }

constexpr const char *SERVES_DEVICES = "devices", *SERVES_HOST = "host", *OUTDATED = "outdated";

// Gives the same answer on all ranks, once they have joined.
bool has_device_lane(const Rendezvous &rendezvous) {
    std::vector<std::string> keys;
    for (int rank = 0; rank < rendezvous.size; rank++) {
        keys.push_back(lane_key_of(rank));
    }
    if (!rendezvous.store->check(keys) || rendezvous.store->get_to_str(keys[0]) != SERVES_DEVICES) {
        return false;
    }
    return std::ranges::none_of(rendezvous.store->multiGet(keys), [](const std::vector<uint8_t> &offer) {
        return std::string(offer.begin(), offer.end()) == OUTDATED;
    });
}

} // namespace

Rendezvous Rendezvous::of_pair(const std::string &purpose, int first, int second) const {
    const std::string prefix = c10::str(purpose, "/", first, "/", second);
    return {.store = c10::make_intrusive<c10d::PrefixStore>(prefix, store),
            .rank = rank == first ? 0 : 1,
            .size = 2,
            .timeout = timeout};
}

Group join(const Rendezvous &rendezvous) {
    const std::chrono::duration<double> timeout = rendezvous.timeout;
    try {
        auto poll = [notices = NoticePoll(rendezvous.store), callers_poll = rendezvous.poll]() mutable {
            notices();
            if (callers_poll) {
                callers_poll();
            }
        };
        return create_group(rendezvous, timeout.count(), std::move(poll));
    } catch (const Interruption &) {
        leave_notice(rendezvous);
        throw;
    }
}

GroupsByLane join_lanes(const Rendezvous &rendezvous) {
    const std::string own_key = lane_key_of(rendezvous.rank);
    rendezvous.store->set(own_key, rendezvous.serves_devices ? SERVES_DEVICES : SERVES_HOST);
    Group host = join(rendezvous);
    if (!has_device_lane(rendezvous)) {
        return {.host = std::move(host), .device = nullptr};
    }
    Rendezvous of_device = rendezvous;
    of_device.store = c10::make_intrusive<c10d::PrefixStore>("device_lane", rendezvous.store);
    Group device = join(of_device);
    // All ranks have read it. It must not speak for a rank of release 1.0 that takes this one's place after a restart.
    rendezvous.store->set(own_key, OUTDATED);
    return {.host = std::move(host), .device = std::move(device)};
}

Group join_without_timeout(const Rendezvous &rendezvous, std::function<void()> poll) {
    return create_group(rendezvous, HUGE_VAL, std::move(poll));
}

} // namespace opdock_torch
