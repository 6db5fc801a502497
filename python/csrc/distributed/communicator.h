// One process group's connection: when, on which thread and on which stream each call runs, and how it ends.
//
// Calls on the host and calls on a device go in separate lanes, each with a queue and an opdock group of its own. So
// two threads may issue one kind each, in an order that differs from rank to rank.
#pragma once

#include "distributed/mailbox.h"
#include "distributed/queue.h"

namespace opdock_torch {

class Communicator final : public GroupControl {
  public:
    struct Call {
        c10d::OpType type;
        Tensors inputs;
        Tensors outputs;
        bool asynchronous;
        std::chrono::milliseconds timeout;
        std::function<void(const Collectives &)> run;
        // A barrier or the like. It has no device, but keeps its order among the main thread's calls on one.
        bool is_control = false;
        TracePtr trace = nullptr;
    };

    // The calls that, at one moment, the main thread may be waiting for where it cannot run signal handlers.
    struct Outstanding {
        // Set for each lane in which a synchronous call is in progress; see `Queue::progress_of_run`.
        std::array<std::optional<uint64_t>, 2> queue_progress;
        // Each expires once a future is complete and its callbacks have run.
        std::vector<std::weak_ptr<void>> futures;
        std::shared_ptr<c10::Event> last_device_call;
    };

    // Returns once all ranks have joined. Its threads keep it alive until `shut_down` or `abandon`.
    static std::shared_ptr<Communicator> connect(Rendezvous rendezvous);
    // Those of this process.
    static std::vector<std::shared_ptr<Communicator>> all();

    const Rendezvous &rendezvous() const { return rendezvous_; }
    uint64_t calls_issued() const { return calls_issued_; }
    Mailbox &mailbox();
    // The communicator of this rank and one other, made at first use.
    Communicator &pair_with(int peer);

    WorkPtr submit(Call call);
    // Runs `body` on this thread with the group for `device`, after all collectives issued before it.
    void with_group(c10::Device device, c10::function_ref<void(opdock_group *)> body);
    // The streams that a barrier issued by this thread waits for.
    std::vector<c10::Stream> device_streams();
    // Waits for the streams, and ends the group if a lone CUDA message has failed.
    void synchronize(const std::vector<c10::Stream> &streams);

    std::chrono::milliseconds timeout() const override { return timeout_; }
    // For this rank's later calls.
    void set_timeout(std::chrono::milliseconds timeout);

    opdock_status status() override;
    void abort(const std::string &reason) override;
    // Runs `wait`, and ends the group if a signal interrupts it.
    void abort_if_interrupted(c10::function_ref<void()> wait);
    // Throws in a forked child.
    void expect_same_process() const;

    void future_taken(const FuturePtr &future) override;
    Outstanding outstanding();
    bool has_completed(const Outstanding &calls);

    // Both wait for pending work, abort what is left, and leave the group. This one waits for the group's timeout.
    void shut_down();
    // This one is for when nobody is left to want the results. It waits a second, and throws nothing.
    void abandon();

  private:
    struct Lane {
        Queue queue;
        // Guarded by `mutex_`. NULL once the communicator has left.
        Group group;
    };

    explicit Communicator(Rendezvous rendezvous);

    Lane &lane_of(c10::Device device, bool is_control = false);
    Group group_of(Lane &lane);
    // The device's comes first. There are none once the communicator has left.
    std::vector<Group> groups();
    std::map<int, std::shared_ptr<Communicator>> pairs();
    void run_in_background(Lane &lane, Call call, const WorkPtr &work);
    void run_on_device(Lane &lane, const Call &call, c10::Device device, Work &work);
    void execute(Lane &lane, const Call &call, c10::Device device);
    void use_group(Lane &lane, c10::Device device, c10::function_ref<void(opdock_group *)> body);
    c10::Stream side_stream_after_current(const Call &call, c10::Device device);
    std::shared_ptr<c10::Event> record_device_call(c10::Stream stream);
    void drain(std::chrono::milliseconds timeout);
    void close(std::chrono::milliseconds timeout);
    void leave();

    const Rendezvous rendezvous_;
    const pid_t process_;
    std::atomic<uint64_t> calls_issued_ = 0;
    std::atomic<std::chrono::milliseconds> timeout_;
    Lane host_lane_;
    Lane device_lane_;
    bool has_device_lane_ = false;
    Mailbox mailbox_;
    // Guards the fields below.
    std::mutex mutex_;
    std::map<int, std::shared_ptr<Communicator>> pairs_;
    std::optional<c10::Device> attached_;
    std::optional<c10::Stream> side_stream_;
    std::shared_ptr<c10::Event> last_device_call_;
    std::vector<std::weak_ptr<void>> taken_futures_;
};

} // namespace opdock_torch
