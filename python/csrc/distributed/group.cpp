#include "distributed/group.h"

#include "distributed/engine.h"

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

namespace opdock_torch {
namespace {

struct WatchedStore {
    c10::intrusive_ptr<c10d::Store> store;
    std::function<void()> watch;
};

opdock_store store_table(WatchedStore watched) {
    auto table = sized<opdock_store>();
    table.user = new WatchedStore(std::move(watched));
    table.release = [](void *user) { delete static_cast<WatchedStore *>(user); };
    table.set = [](void *user, const char *key, const void *value, uint64_t bytes) {
        const auto *first = static_cast<const uint8_t *>(value);
        return guarded([&] { static_cast<WatchedStore *>(user)->store->set(key, std::vector(first, first + bytes)); });
    };
    table.get = [](void *user, const char *key, void *value, uint64_t capacity, uint64_t *bytes) {
        return guarded([&] {
            const auto &[store, watch] = *static_cast<WatchedStore *>(user);
            if (!store->check({key})) {
                if (watch) {
                    watch();
                }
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

} // namespace

Rendezvous Rendezvous::of_pair(const std::string &purpose, int first, int second) const {
    const std::string prefix = c10::str(purpose, "/", first, "/", second);
    return {c10::make_intrusive<c10d::PrefixStore>(prefix, store), rank == first ? 0 : 1, 2, timeout};
}

Group join(const Rendezvous &rendezvous, std::function<void()> watch) {
    auto desc = sized<opdock_group_desc>();
    desc.rank = rendezvous.rank;
    desc.size = rendezvous.size;
    desc.timeout_seconds = watch ? HUGE_VAL : std::chrono::duration<double>(rendezvous.timeout).count();
    const opdock_store store = store_table({rendezvous.store, std::move(watch)});
    const opdock_transport_desc engine = gloo_engine(rendezvous.store, rendezvous.timeout);
    desc.store = &store;
    desc.engine = &engine;
    opdock_group *group = nullptr;
    check(api().opdock_group_create(&desc, &group));
    return {group, api().opdock_group_destroy};
}

} // namespace opdock_torch
