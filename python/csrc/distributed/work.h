// The handle that every call of the backend returns.
#pragma once

#include <c10/core/Event.h>
#include <torch/csrc/distributed/c10d/Work.hpp>

namespace opdock_torch {

class Work final : public c10d::Work {
  public:
    // How long a wait may take, and what to do when it takes longer.
    struct Limit {
        std::chrono::milliseconds timeout;
        std::string subject;
        std::function<void(const std::string &reason)> expire;
    };

    // With a device that is not the CPU, waiting makes the current stream wait for the one that completed the work.
    Work(c10d::OpType type, std::vector<at::Tensor> outputs, c10::Device device = c10::kCPU);
    // Stands for all of `parts`.
    explicit Work(std::vector<c10::intrusive_ptr<Work>> parts);

    void limit(Limit limit) { limit_ = std::move(limit); }
    // These run the future's callbacks on this thread.
    void succeed(int source = -1);
    // The call is on the current stream of the device.
    void queued(c10::Device device, const std::vector<at::Tensor> &inputs);
    void fail(std::exception_ptr error);

    bool isCompleted() override;
    bool isSuccess() const override { return !future_->hasError(); }
    std::exception_ptr exception() const override { return future_->exception_ptr(); }
    int sourceRank() const override { return source_; }
    std::vector<at::Tensor> result() override { return outputs_; }
    c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return future_; }
    bool wait(std::chrono::milliseconds timeout) override;

  private:
    bool completes_within(std::chrono::milliseconds timeout);

    std::vector<at::Tensor> outputs_;
    std::vector<c10::intrusive_ptr<Work>> parts_;
    c10::intrusive_ptr<c10::ivalue::Future> future_;
    std::optional<c10::Event> done_on_device_;
    std::optional<Limit> limit_;
    int source_ = -1;
};

using WorkPtr = c10::intrusive_ptr<Work>;

} // namespace opdock_torch
