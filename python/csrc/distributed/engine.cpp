#include "distributed/engine.h"

#include "core/tensor.h"
#include "distributed/collectives.h"
#include "distributed/gloo.h"
#include "distributed/interrupts.h"

#include <c10/util/ScopeExit.h>
#include <pybind11/chrono.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/utils/pybind.h>

#include <numeric>
#include <random>

namespace opdock_torch {
namespace {

struct EngineSettings {
    c10::intrusive_ptr<c10d::Store> store;
    std::chrono::milliseconds timeout;
};

at::Tensor typed_view(const void *base, uint64_t offset, int64_t count, opdock_dtype dtype) {
    void *data = const_cast<char *>(static_cast<const char *>(base)) + offset;
    return at::from_blob(data, {count}, scalar_type_of(dtype));
}

// For a call that only moves data, since gloo does not know every dtype.
at::Tensor byte_view(const void *base, uint64_t offset, int64_t count, opdock_dtype dtype) {
    return typed_view(base, offset, count * dtype.bits / 8, OPDOCK_U8);
}

std::chrono::milliseconds in_milliseconds(double seconds) {
    return std::chrono::round<std::chrono::milliseconds>(std::chrono::duration<double>(seconds));
}

class GlooConnection {
  public:
    GlooConnection(const EngineSettings &settings, const opdock_transport_setup &setup)
        : rank_in_group_(setup.group_ranks[setup.rank]),
          message_timeout_(in_milliseconds(setup.timeout_seconds)) {
        // The store may hold the addresses of an earlier attempt.
        std::random_device random;
        const uint64_t nonce = uint64_t{random()} << 32 | random();
        std::vector<uint64_t> nonces(setup.size);
        check(setup.all_gather(setup.meeting, &nonce, nonces.data(), sizeof nonce));
        // A client of its own, because gloo's waits would block every other user of a shared one.
        const c10::intrusive_ptr<c10d::Store> store =
            c10::make_intrusive<c10d::PrefixStore>(c10::str("gloo/", nonces[0]), settings.store->clone());
        // Through Python, since its header needs gloo's, which torch does not ship.
        const py::gil_scoped_acquire locked;
        const py::object make = py::module_::import("torch.distributed").attr("ProcessGroupGloo");
        gloo_ = make(store, setup.rank, setup.size, settings.timeout).cast<c10::intrusive_ptr<c10d::Backend>>();
    }

    void collective(const opdock_collective &call) {
        with_gloo([&](c10d::Backend &gloo) {
            switch (call.kind) {
            case OPDOCK_COLLECTIVE_ALL_REDUCE:
            case OPDOCK_COLLECTIVE_REDUCE:
                return reduce(gloo, call);
            case OPDOCK_COLLECTIVE_BROADCAST:
                return broadcast(gloo, byte_view(call.receive, call.receive_offset, call.count, call.dtype), call.root);
            case OPDOCK_COLLECTIVE_ALL_GATHER:
                return all_gather(gloo, call);
            case OPDOCK_COLLECTIVE_ALL_TO_ALL:
                return all_to_all(gloo, call);
            case OPDOCK_COLLECTIVE_BARRIER:
                return wait_for_gloo(gloo, *gloo.barrier());
            default:
                throw opdock::Error(OPDOCK_UNSUPPORTED, c10::str("no collective of kind ", call.kind));
            }
        });
    }

    void send_receive(c10::ArrayRef<const opdock_message *> messages) {
        with_gloo([&](c10d::Backend &gloo) {
            std::vector<c10::intrusive_ptr<c10d::Work>> works;
            for (const opdock_message *message : messages) {
                if (message->count == 0) {
                    continue;
                }
                std::vector data{byte_view(message->data, message->offset, message->count, message->dtype)};
                const int peer = static_cast<int>(message->peer);
                const int tag = static_cast<int>(message->tag);
                const bool sends = message->direction == OPDOCK_MESSAGE_SEND;
                works.push_back(sends ? gloo.send(data, peer, tag) : gloo.recv(data, peer, tag));
            }
            for (const auto &work : works) {
                work->wait(message_timeout_.load());
            }
        });
    }

    // Closes gloo's sockets, which is what tells the other hosts.
    void abort(opdock_status status, const std::string &reason) {
        std::unique_lock lock(mutex_);
        if (failure_) {
            return;
        }
        failure_.emplace(status, reason);
        const c10::intrusive_ptr<c10d::Backend> gloo = std::move(gloo_);
        const bool in_call = in_call_;
        lock.unlock();
        // Otherwise this is the last reference, and dropping it closes them.
        if (in_call) {
            close_gloo_connections(*gloo);
        }
    }

    void set_timeout(std::chrono::milliseconds timeout) {
        message_timeout_ = timeout;
        const std::lock_guard lock(mutex_);
        if (gloo_) {
            gloo_->setTimeout(timeout);
        }
    }

    void throw_if_failed() {
        const std::lock_guard lock(mutex_);
        if (failure_) {
            throw *failure_;
        }
    }

  private:
    void with_gloo(c10::function_ref<void(c10d::Backend &)> body) {
        std::unique_lock lock(mutex_);
        if (failure_) {
            throw *failure_;
        }
        const c10::intrusive_ptr<c10d::Backend> gloo = gloo_;
        in_call_ = true;
        lock.unlock();
        const auto leave = c10::make_scope_exit([this] { in_call_ = false; });
        try {
            const at::AutoDispatchBelowADInplaceOrView no_autograd;
            body(*gloo);
        } catch (const Interruption &) {
            keep_interruption(std::current_exception());
            abort(OPDOCK_ABORTED, interruption_of(rank_in_group_));
            throw_if_failed();
        } catch (const std::exception &error) {
            const std::string reason = "gloo, between hosts: " + message_of(error);
            const bool timed_out = reason.find("Timed out") != std::string::npos;
            abort(timed_out ? OPDOCK_TIMEOUT : OPDOCK_PEER_FAILED, reason);
            throw_if_failed();
        }
    }

    static void reduce(c10d::Backend &gloo, const opdock_collective &call) {
        const bool everywhere = call.kind == OPDOCK_COLLECTIVE_ALL_REDUCE;
        const at::Tensor input = typed_view(call.send, call.send_offset, call.count, call.dtype);
        // Gloo works in place, also on the ranks that get no result.
        const bool has_output = everywhere || call.root == gloo.getRank();
        std::vector data{has_output ? typed_view(call.receive, call.receive_offset, call.count, call.dtype)
                                    : at::empty_like(input)};
        if (data[0].const_data_ptr() != input.const_data_ptr()) {
            data[0].copy_(input);
        }
        if (everywhere) {
            c10d::AllreduceOptions options;
            options.reduceOp = reduce_op_of(call.reduction);
            wait_for_gloo(gloo, *gloo.allreduce(data, options));
        } else {
            c10d::ReduceOptions options;
            options.reduceOp = reduce_op_of(call.reduction);
            options.rootRank = call.root;
            wait_for_gloo(gloo, *gloo.reduce(data, options));
        }
    }

    static void broadcast(c10d::Backend &gloo, const at::Tensor &bytes, int64_t root) {
        std::vector data{bytes};
        c10d::BroadcastOptions options;
        options.rootRank = root;
        wait_for_gloo(gloo, *gloo.broadcast(data, options));
    }

    static std::vector<int64_t> bytes_per_rank(c10d::Backend &gloo, const opdock_collective &call,
                                               const int64_t *counts) {
        std::vector<int64_t> bytes(gloo.getSize());
        for (size_t rank = 0; rank < bytes.size(); rank++) {
            bytes[rank] = (counts ? counts[rank] : call.count) * call.dtype.bits / 8;
        }
        return bytes;
    }

    static at::Tensor all_parts(const void *base, uint64_t offset, const std::vector<int64_t> &bytes) {
        return byte_view(base, offset, std::reduce(bytes.begin(), bytes.end()), OPDOCK_U8);
    }

    static void all_gather(c10d::Backend &gloo, const opdock_collective &call) {
        const std::vector<int64_t> bytes = bytes_per_rank(gloo, call, call.receive_counts);
        const at::Tensor output = all_parts(call.receive, call.receive_offset, bytes);
        std::vector<std::vector<at::Tensor>> parts{output.split_with_sizes(bytes)};
        std::vector own{byte_view(call.send, call.send_offset, bytes[gloo.getRank()], OPDOCK_U8)};
        if (!call.receive_counts) {
            wait_for_gloo(gloo, *gloo.allgather(parts, own));
            return;
        }
        parts[0][gloo.getRank()].copy_(own[0]);
        for (int root = 0; root < gloo.getSize(); root++) {
            broadcast(gloo, parts[0][root], root);
        }
    }

    static void all_to_all(c10d::Backend &gloo, const opdock_collective &call) {
        std::vector<int64_t> sent = bytes_per_rank(gloo, call, call.send_counts);
        std::vector<int64_t> received = bytes_per_rank(gloo, call, call.receive_counts);
        at::Tensor input = all_parts(call.send, call.send_offset, sent);
        at::Tensor output = all_parts(call.receive, call.receive_offset, received);
        wait_for_gloo(gloo, *gloo.alltoall_base(output, input, received, sent));
    }

    const int64_t rank_in_group_;
    std::atomic<std::chrono::milliseconds> message_timeout_;
    std::mutex mutex_;
    c10::intrusive_ptr<c10d::Backend> gloo_;
    std::atomic<bool> in_call_ = false;
    std::optional<opdock::Error> failure_;
};

GlooConnection &gloo_connection(void *connection) { return *static_cast<GlooConnection *>(connection); }

} // namespace

opdock_transport_desc gloo_engine(c10::intrusive_ptr<c10d::Store> store, std::chrono::milliseconds timeout) {
    auto desc = sized<opdock_transport_desc>();
    desc.user = new EngineSettings{std::move(store), timeout};
    desc.release = [](void *user) { delete static_cast<EngineSettings *>(user); };
    desc.name = "gloo";
    desc.device_kind = "cpu";
    desc.flags = OPDOCK_TRANSPORT_MULTI_HOST | OPDOCK_TRANSPORT_TIMES_OUT | OPDOCK_TRANSPORT_MATCHES_TAGS;
    desc.connect = [](void *user, const opdock_transport_setup *setup, void **out) {
        return guarded([&] { *out = new GlooConnection(*static_cast<EngineSettings *>(user), *setup); });
    };
    desc.collective = [](void *connection, const opdock_collective *call, void *) {
        return guarded([&] { gloo_connection(connection).collective(*call); });
    };
    desc.send_receive = [](void *connection, const opdock_message *const *messages, int64_t count, void *) {
        return guarded([&] { gloo_connection(connection).send_receive({messages, messages + count}); });
    };
    desc.abort = [](void *connection, opdock_status status, const char *reason) {
        return guarded([&] { gloo_connection(connection).abort(status, reason); });
    };
    desc.check = [](void *connection) { return guarded([&] { gloo_connection(connection).throw_if_failed(); }); };
    desc.set_timeout = [](void *connection, double seconds) {
        return guarded([&] { gloo_connection(connection).set_timeout(in_milliseconds(seconds)); });
    };
    desc.disconnect = [](void *connection) { return guarded([&] { delete &gloo_connection(connection); }); };
    return desc;
}

} // namespace opdock_torch
