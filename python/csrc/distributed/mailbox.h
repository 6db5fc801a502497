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

class Communicator;

class Mailbox {
  public:
    static constexpr int ANY_RANK = -1;

    explicit Mailbox(Communicator &owner) : owner_(owner) {}

    WorkPtr send(Message message);
    WorkPtr receive(Message message);
    // Fails what is pending, and all that comes later.
    void abort(const std::string &reason);
    // Waits for pending sends, fails the rest, and ends the threads.
    void close(std::chrono::milliseconds patience);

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
    };
    // A sender and a receiver.
    using Route = std::pair<int, int>;
    using Lock = std::unique_lock<std::mutex>;

    // The old value is freed outside the lock.
    template <class Value> void assign(Value &field, std::type_identity_t<Value> value) {
        const Lock lock(mutex_);
        std::swap(field, value);
    }

    Pending prepare(c10d::OpType type, Message message, const std::string &subject);
    Channel &open(Route route);
    void serve(Route route, Channel &channel);
    void send_all(Channel &channel, const Collectives &link);
    void receive_all(Channel &channel, int source, const Collectives &link);
    void fail_channel(Route route, Channel &channel, const std::string &reason);
    std::optional<Pending> take_receive(int source, int tag);
    void deliver(Message arrived);
    void complete(const Pending &receive, const at::Tensor &data, int source);

    Communicator &owner_;
    std::mutex mutex_;
    std::condition_variable changed_;
    std::map<Route, Channel> channels_;
    std::list<Pending> receives_;
    // Messages that came before their receive was posted.
    std::list<Message> early_;
    std::exception_ptr failure_;
};

} // namespace opdock_torch
