#include "distributed/mailbox.h"

#include "core/tensor.h"
#include "distributed/interrupts.h"
#include "distributed/queue.h"

#include <ATen/ATen.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/thread_name.h>

namespace opdock_torch {
namespace {

constexpr int SENDER = 0, RECEIVER = 1;

struct Header {
    int64_t tag;
    int64_t count;
    int64_t type;

    at::ScalarType scalar_type() const { return static_cast<at::ScalarType>(type); }

    // Whether the data can be received straight into `tensor`.
    bool fits(const at::Tensor &tensor) const {
        return tensor.is_cpu() && !is_lazy(tensor) && tensor.numel() == count && tensor.scalar_type() == scalar_type();
    }

    at::Tensor bytes() { return at::from_blob(this, {sizeof *this}, at::kByte); }
};

std::exception_ptr group_failure(const std::string &reason) {
    return std::make_exception_ptr(C10_BUILD_ERROR(DistBackendError, "opdock: " + reason));
}

bool accepts(const Message &receive, int source) { return receive.peer == source || receive.peer == Mailbox::ANY_RANK; }

} // namespace

WorkPtr Mailbox::send(Message message, TracePtr trace) {
    const int rank = rendezvous_.rank;
    const int peer = message.peer;
    const std::string subject = c10::str("a send to rank ", peer);
    Pending pending = prepare(c10d::OpType::SEND, std::move(message), std::move(trace), subject);
    const WorkPtr work = pending.work;
    pending.message.tensor = pending.message.tensor.cpu();
    Lock lock(mutex_);
    if (failure_) {
        std::rethrow_exception(failure_);
    }
    if (peer == rank) {
        lock.unlock();
        deliver({pending.message.tensor.clone(at::MemoryFormat::Contiguous), rank, pending.message.tag});
        work->succeed();
        return work;
    }
    Channel &channel = open({rank, peer});
    if (channel.failure) {
        std::rethrow_exception(channel.failure);
    }
    channel.sends.push_back(std::move(pending));
    changed_.notify_all();
    return work;
}

WorkPtr Mailbox::receive(Message message, TracePtr trace) {
    const int rank = rendezvous_.rank;
    const int peer = message.peer;
    const std::string sender = peer == ANY_RANK ? "any rank" : c10::str("rank ", peer);
    const Pending pending =
        prepare(c10d::OpType::RECV, std::move(message), std::move(trace), "a receive from " + sender);
    Lock lock(mutex_);
    if (failure_) {
        std::rethrow_exception(failure_);
    }
    const auto match = std::ranges::find_if(unexpected_, [&](const Message &arrived) {
        return accepts(pending.message, arrived.peer) && arrived.tag == pending.message.tag;
    });
    if (match != unexpected_.end()) {
        const Message arrived = std::move(*match);
        unexpected_.erase(match);
        lock.unlock();
        complete(pending, arrived.tensor, arrived.peer);
        return pending.work;
    }
    for (int source = 0; source < rendezvous_.size; source++) {
        if (source != rank && accepts(pending.message, source)) {
            const Channel &channel = open({source, rank});
            if (channel.failure && source == peer) {
                std::rethrow_exception(channel.failure);
            }
        }
    }
    receives_.push_back(pending);
    changed_.notify_all();
    return pending.work;
}

void Mailbox::abort(const std::string &reason) {
    Lock lock(mutex_);
    if (failure_) {
        return;
    }
    const std::exception_ptr failure = group_failure(reason);
    failure_ = failure;
    std::list<Pending> failed = std::exchange(receives_, {});
    std::vector<Group> groups;
    for (auto &[direction, channel] : channels_) {
        std::ranges::move(std::exchange(channel.sends, {}), std::back_inserter(failed));
        groups.push_back(channel.group);
    }
    changed_.notify_all();
    lock.unlock();
    for (const Group &group : groups) {
        if (group) {
            api().opdock_group_abort(group.get(), reason.c_str());
        }
    }
    for (const Pending &pending : failed) {
        pending.work->fail(failure);
    }
}

void Mailbox::flush(std::chrono::milliseconds timeout) {
    Lock lock(mutex_);
    wait_interruptibly(lock, changed_, timeout, [this] {
        return std::ranges::all_of(channels_, [](const auto &entry) { return entry.second.is_idle(); });
    });
}

void Mailbox::close() {
    Lock lock(mutex_);
    // An idle sender leaves without an abort, which would fail a receiver that is yet to read its last message.
    std::vector<Group> finished;
    for (auto &[direction, channel] : channels_) {
        if (direction.sender == rendezvous_.rank && channel.is_idle()) {
            finished.push_back(std::move(channel.group));
        }
    }
    lock.unlock();
    abort("the process group was destroyed");
    for (auto &[direction, channel] : channels_) {
        join_or_detach(channel.thread);
    }
}

Mailbox::Pending Mailbox::prepare(c10d::OpType type, Message message, TracePtr trace, const std::string &subject) {
    const bool is_member = 0 <= message.peer && message.peer < rendezvous_.size;
    const bool is_wildcard = type == c10d::OpType::RECV && message.peer == ANY_RANK;
    TORCH_CHECK_VALUE(is_member || is_wildcard, "opdock: ", subject, ", in a group of ", rendezvous_.size);
    TORCH_CHECK_VALUE(message.tensor.layout() == at::kStrided, "opdock: only dense tensors can be sent and received");
    const WorkPtr work = c10::make_intrusive<Work>(type, Tensors{message.tensor}, std::move(trace));
    work->runs_in_background(owner_.weak_from_this(), Work::Limit{owner_.timeout(), subject});
    const c10::Device device = message.tensor.device();
    return {std::move(message), work, c10::impl::VirtualGuardImpl(device.type()).getStream(device)};
}

Mailbox::Channel &Mailbox::open(Direction direction) {
    const auto [entry, is_new] = channels_.try_emplace(direction);
    Channel &channel = entry->second;
    if (is_new) {
        const auto alive = owner_.shared_from_this();
        channel.thread = std::thread([this, direction, &channel, alive] { serve(direction, channel); });
    }
    return channel;
}

void Mailbox::serve(Direction direction, Channel &channel) {
    c10::setThreadName("opdock_mailbox");
    const at::AutoDispatchBelowADInplaceOrView no_autograd;
    const auto throw_if_failed = [this] {
        if (const Lock lock(mutex_); failure_) {
            std::rethrow_exception(failure_);
        }
    };
    Group group;
    try {
        const Rendezvous pair = rendezvous_.of_pair("messages", direction.sender, direction.receiver);
        group = join_without_timeout(pair, [&] {
            throw_if_failed();
            check(owner_.status());
        });
        assign(channel.group, group);
        throw_if_failed();
        const Collectives link(group.get(), c10::kCPU);
        if (pair.rank == SENDER) {
            send_all(channel, link);
        } else {
            receive_all(channel, direction.sender, link);
        }
    } catch (const std::exception &error) {
        fail_channel(direction, channel, message_of(error));
    }
    assign(channel.group, {});
}

void Mailbox::send_all(Channel &channel, const Collectives &link) {
    for (;;) {
        Lock lock(mutex_);
        changed_.wait(lock, [&] { return failure_ || !channel.sends.empty(); });
        if (failure_) {
            return;
        }
        const Pending send = std::move(channel.sends.front());
        channel.sends.pop_front();
        channel.in_progress = send.work;
        lock.unlock();

        const at::Tensor &data = send.message.tensor;
        Header header{send.message.tag, data.numel(), static_cast<int64_t>(data.scalar_type())};
        link.send_receive({{header.bytes(), RECEIVER, 0}, {data, RECEIVER, 0}}, {});

        assign(channel.in_progress, {});
        changed_.notify_all();
        send.work->succeed();
    }
}

void Mailbox::receive_all(Channel &channel, int source, const Collectives &link) {
    const auto is_for_source = [&](const Pending &receive) { return accepts(receive.message, source); };
    for (;;) {
        Lock lock(mutex_);
        changed_.wait(lock, [&] { return failure_ || std::ranges::any_of(receives_, is_for_source); });
        if (failure_) {
            return;
        }
        lock.unlock();
        Header header{};
        link.send_receive({}, {{header.bytes(), SENDER, 0}});

        lock.lock();
        const std::optional<Pending> receive = take_receive(source, static_cast<int>(header.tag));
        channel.in_progress = receive ? receive->work : nullptr;
        lock.unlock();
        const bool in_place = receive && header.fits(receive->message.tensor);
        const at::Tensor data = in_place ? receive->message.tensor : at::empty({header.count}, header.scalar_type());
        link.send_receive({}, {{data, SENDER, 0}});

        assign(channel.in_progress, {});
        changed_.notify_all();
        if (receive) {
            complete(*receive, data, source);
        } else {
            deliver({data, source, static_cast<int>(header.tag)});
        }
    }
}

// Other channels go on, since a rank that has finished may leave.
void Mailbox::fail_channel(Direction direction, Channel &channel, const std::string &reason) {
    const bool inbound = direction.receiver == rendezvous_.rank;
    const bool group_failed = owner_.status() != OPDOCK_OK;
    const std::exception_ptr own_failure =
        group_failure(c10::str("the channel from rank ", direction.sender, " to rank ", direction.receiver,
                               ", who are its ranks 0 and 1, failed: ", reason));
    std::vector<Pending> failed;
    Lock lock(mutex_);
    const std::exception_ptr failure = failure_ ? failure_ : own_failure;
    channel.failure = failure;
    std::ranges::move(std::exchange(channel.sends, {}), std::back_inserter(failed));
    const WorkPtr interrupted = std::move(channel.in_progress);
    std::erase_if(receives_, [&](const Pending &receive) {
        const int source = receive.message.peer;
        const bool lost = source == ANY_RANK ? group_failed : inbound && source == direction.sender;
        if (lost) {
            failed.push_back(receive);
        }
        return lost;
    });
    changed_.notify_all();
    lock.unlock();
    if (interrupted) {
        interrupted->fail(failure);
    }
    for (const Pending &pending : failed) {
        pending.work->fail(failure);
    }
}

std::optional<Mailbox::Pending> Mailbox::take_receive(int source, int tag) {
    const auto found = std::ranges::find_if(receives_, [&](const Pending &receive) {
        return accepts(receive.message, source) && receive.message.tag == tag;
    });
    if (found == receives_.end()) {
        return std::nullopt;
    }
    Pending receive = std::move(*found);
    receives_.erase(found);
    return receive;
}

void Mailbox::deliver(Message arrived) {
    Lock lock(mutex_);
    const std::optional<Pending> receive = take_receive(arrived.peer, arrived.tag);
    if (!receive) {
        return unexpected_.push_back(std::move(arrived));
    }
    lock.unlock();
    complete(*receive, arrived.tensor, arrived.peer);
}

void Mailbox::complete(const Pending &receive, const at::Tensor &data, int source) {
    const at::Tensor &tensor = receive.message.tensor;
    try {
        TORCH_CHECK_WITH(DistBackendError, data.numel() == tensor.numel() && data.dtype() == tensor.dtype(),
                         "opdock: rank ", source, " sent ", data.numel(), " ", data.scalar_type(),
                         " elements with tag ", receive.message.tag, ", but rank ", rendezvous_.rank,
                         " expected ", tensor.numel(), " ", tensor.scalar_type());
        if (!data.is_same(tensor)) {
            const at::AutoDispatchBelowADInplaceOrView no_autograd;
            const c10::StreamGuard on_its_stream(receive.stream);
            tensor.copy_(data.view(tensor.sizes()));
        }
    } catch (const std::exception &error) {
        owner_.abort(message_of(error));
        return receive.work->fail(std::current_exception());
    }
    receive.work->succeed(source);
}

} // namespace opdock_torch
