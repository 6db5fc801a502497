// Sends and receives that progress on their own, as gloo's and MPI's do.
//
// An opdock group serves one blocking call at a time. So each direction between two ranks gets a group and a thread of
// its own, at first use. A message is a header and then its data, and the receiving thread matches tags.
#pragma once

#include "distributed/collectives.h"
#include "distributed/group.h"
#include "distributed/work.h"

#include <deque>
#include <list>
#include <map>
#include <thread>

namespace opdock_torch {

class Mailbox {
  public:
    static constexpr int ANY_RANK = -1;

    Mailbox(GroupControl &owner, const Rendezvous &rendezvous) : owner_(owner), rendezvous_(rendezvous) {}

    WorkPtr send(Message message, TracePtr trace);
    WorkPtr receive(Message message, TracePtr trace);
    // Fails what is pending, and all that comes later.
    void abort(const std::string &reason);
    // Waits, interruptibly, until nothing is left to send and no message is half received, or until the timeout.
    void flush(std::chrono::milliseconds timeout);
    // Fails what is pending, and ends the threads.
    void close();

  private:
    struct Pending {
        Message message;
        WorkPtr work;
        // The one that was current when a receive was posted.
        c10::Stream stream;
    };
    struct Channel {
        std::thread thread;
        Group group;
        std::deque<Pending> sends;
        WorkPtr in_progress;
        std::exception_ptr failure;

        bool is_idle() const { return sends.empty() && !in_progress; }
    };
    struct Direction {
        int sender;
        int receiver;

        auto operator<=>(const Direction &) const = default;
    };
    using Lock = std::unique_lock<std::mutex>;

    // Sets a guarded field. The old value is freed outside the lock, since that may wait for the GIL.
    template <class Value> void assign(Value &field, std::type_identity_t<Value> value) {
        const Lock lock(mutex_);
        std::swap(field, value);
    }

    Pending prepare(c10d::OpType type, Message message, TracePtr trace, const std::string &subject);
    Channel &open(Direction direction);
    void serve(Direction direction, Channel &channel);
    void send_all(Channel &channel, const Collectives &link);
    void receive_all(Channel &channel, int source, const Collectives &link);
    void fail_channel(Direction direction, Channel &channel, const std::string &reason);
    std::optional<Pending> take_receive(int source, int tag);
    void deliver(Message arrived);
    void complete(const Pending &receive, const at::Tensor &data, int source);

    GroupControl &owner_;
    const Rendezvous &rendezvous_;
    std::mutex mutex_;
    std::condition_variable changed_;
    std::map<Direction, Channel> channels_;
    std::list<Pending> receives_;
    // Messages that came before their receive was posted.
    std::list<Message> unexpected_;
    std::exception_ptr failure_;
};

} // namespace opdock_torch
