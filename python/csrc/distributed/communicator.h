// One process group's connection: when, on which thread and on which stream each call runs, and how it ends.
#pragma once

#include "distributed/mailbox.h"
#include "distributed/queue.h"

namespace opdock_torch {

class Communicator final : public std::enable_shared_from_this<Communicator> {
  public:
    struct Call {
        c10d::OpType type;
        Tensors inputs;
        Tensors outputs;
        bool asynchronous;
        std::chrono::milliseconds timeout;
        std::function<void(const Collectives &)> run;
    };

    // How long `close` waits for pending work when nobody is left to want its result.
    static constexpr std::chrono::seconds BRIEFLY{1};

    // Returns once all ranks have joined. Its threads keep it alive until `close`.
    static std::shared_ptr<Communicator> connect(Rendezvous rendezvous);
    // For the interpreter's exit, after which no thread may touch a tensor.
    static void close_all();

    const Rendezvous &rendezvous() const { return rendezvous_; }
    uint64_t calls_issued() const { return calls_issued_; }
    Mailbox &mailbox();
    // That of this rank and one other, made at first use.
    Communicator &pair_with(int peer);

    WorkPtr submit(Call call);
    // Runs `body` on this thread with the group for `device`, after all collectives issued before it.
    void with_group(c10::Device device, c10::function_ref<void(opdock_group *)> body);
    // Waits for the calls queued on the device.
    void synchronize_device();
    // A limit whose expiry aborts the group.
    Work::Limit limit(std::string subject, std::chrono::milliseconds timeout);

    opdock_status status();
    bool has_failed() { return status() != OPDOCK_OK; }
    void throw_if_failed();
    void abort(const std::string &reason);
    // Waits for pending work, aborts what outlasts the patience, and leaves the group.
    void close(std::chrono::milliseconds patience);

  private:
    explicit Communicator(Rendezvous rendezvous);

    Group group();
    void use_group(c10::Device device, c10::function_ref<void(opdock_group *)> body);
    void execute(const Call &call, c10::Device device);
    c10::Stream side_stream_after_current(const Call &call, c10::Device device);
    void expect_same_process() const;

    const Rendezvous rendezvous_;
    const pid_t process_;
    std::atomic<uint64_t> calls_issued_ = 0;
    Queue queue_;
    Mailbox mailbox_;
    // Guards the fields below.
    std::mutex mutex_;
    Group group_;
    std::map<int, std::shared_ptr<Communicator>> pairs_;
    std::optional<c10::Device> attached_;
    std::optional<c10::Stream> side_stream_;
};

} // namespace opdock_torch
