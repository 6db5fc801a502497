// The handle that every call of the backend returns.
#pragma once

#include "core/torch_release.h"
#include "distributed/group_control.h"
#include "distributed/trace.h"

#include <c10/core/Event.h>
#include <torch/csrc/distributed/c10d/Work.hpp>

namespace opdock_torch {

class Work final : public c10d::Work {
  public:
    // A timeout of the call itself. It applies to a wait that gives none, and any wait that expires ends the group.
    struct Limit {
        std::chrono::milliseconds timeout;
        // Names the call in the error.
        std::string subject;
    };

    // With a device that is not the CPU, waiting makes the current stream wait for the one that the call ran on.
    Work(c10d::OpType type, std::vector<at::Tensor> outputs, TracePtr trace, c10::Device device = c10::kCPU);
    // A batch, which is complete once all of `parts` are.
    explicit Work(std::vector<c10::intrusive_ptr<Work>> parts);

    // For a call that another thread will complete. A signal that interrupts a wait for it ends `group`.
    void runs_in_background(std::weak_ptr<GroupControl> group, std::optional<Limit> limit);

    // These three complete the work, and run the future's callbacks on this thread.
    void succeed(int source = -1);
    // The call is on the current stream of a device, and `done` is recorded behind it.
    void queued(std::weak_ptr<GroupControl> group, std::shared_ptr<c10::Event> done,
                const std::vector<at::Tensor> &inputs);
    void fail(std::exception_ptr error);

    // Waits until the host's part of a call that is no batch has succeeded or failed. Gives false at the timeout.
    bool completes_within(std::chrono::milliseconds timeout);

    bool isCompleted() override;
    bool isSuccess() const override { return !future_->hasError(); }
    std::exception_ptr exception() const override { return future_->exception_ptr(); }
    int sourceRank() const override { return source_; }
    std::vector<at::Tensor> result() override { return outputs_; }
    FuturePtr getFuture() override;
#if TORCH_IS_AT_LEAST(2, 16)
    // Without these, torch's flight recorder shows a call as finished once it is issued.
    bool hasFutureResult() const override { return true; }
    FuturePtr getFutureResult() override;
#endif
    bool wait(std::chrono::milliseconds timeout) override;
    void synchronize() override;
    void blockCurrentStream() override;

  private:
    void wait_for_call(std::chrono::milliseconds timeout);
    bool device_completes_within(std::chrono::milliseconds timeout);
    void abort_group(const std::string &reason);

    std::vector<at::Tensor> outputs_;
    std::vector<c10::intrusive_ptr<Work>> parts_;
    FuturePtr future_;
    // It ends before the future completes, since whoever waits for that may stop the profiler.
    TracePtr trace_;
    std::shared_ptr<c10::Event> done_on_device_;
    std::weak_ptr<GroupControl> group_;
    std::optional<Limit> limit_;
    int source_ = -1;
};

using WorkPtr = c10::intrusive_ptr<Work>;

} // namespace opdock_torch
