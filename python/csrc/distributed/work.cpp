#include "distributed/work.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include <future>

namespace opdock_torch {

Work::Work(c10d::OpType type, std::vector<at::Tensor> outputs, c10::Device device)
    : c10d::Work(-1, type), outputs_(std::move(outputs)),
      future_(c10::make_intrusive<c10::ivalue::Future>(
          c10::ListType::ofTensors(), device.is_cpu() ? std::vector<c10::Device>{} : std::vector{device})) {}

Work::Work(std::vector<WorkPtr> parts) : c10d::Work(-1, c10d::OpType::COALESCED), parts_(std::move(parts)) {
    c10::List<c10::intrusive_ptr<c10::ivalue::Future>> futures(c10::FutureType::create(c10::ListType::ofTensors()));
    for (const WorkPtr &part : parts_) {
        futures.push_back(part->future_);
        outputs_.insert(outputs_.end(), part->outputs_.begin(), part->outputs_.end());
    }
    const auto give_outputs = [outputs = outputs_](c10::ivalue::Future &all) {
        all.value();
        return c10::IValue(outputs);
    };
    future_ = parts_.size() == 1 ? parts_[0]->future_
                                 : c10::collectAll(futures)->then(give_outputs, c10::ListType::ofTensors());
}

void Work::succeed(int source) {
    source_ = source;
    future_->markCompleted(c10::IValue(outputs_));
}

void Work::queued(c10::Device device, const std::vector<at::Tensor> &inputs) {
    done_on_device_.emplace(device.type()).record(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
    if (!outputs_.empty()) {
        return succeed();
    }
    // A future orders streams only for the storages that it knows, and a wait for a send must protect its input.
    std::vector<c10::ivalue::Future::WeakStorage> storages;
    for (const at::Tensor &input : inputs) {
        storages.push_back(input.storage().getWeakStorageImpl());
    }
    future_->markCompleted(c10::IValue(outputs_), std::move(storages));
}

void Work::fail(std::exception_ptr error) { future_->setError(std::move(error)); }

bool Work::isCompleted() {
    return future_->completed() && (!done_on_device_ || done_on_device_->query()) &&
           std::ranges::all_of(parts_, [](const WorkPtr &part) { return part->isCompleted(); });
}

bool Work::wait(std::chrono::milliseconds timeout) {
    for (const WorkPtr &part : parts_) {
        part->wait(timeout);
    }
    if (timeout == kNoTimeout && limit_) {
        timeout = limit_->timeout;
    }
    if (timeout != kNoTimeout && !completes_within(timeout)) {
        const std::string subject = limit_ ? limit_->subject : c10d::opTypeToString(opType_);
        const std::string reason = c10::str(subject, " did not complete in ", timeout.count(), " ms");
        if (limit_) {
            limit_->expire(reason);
        }
        C10_THROW_ERROR(DistBackendError, "opdock: " + reason);
    }
    future_->waitAndThrow();
    return true;
}

bool Work::completes_within(std::chrono::milliseconds timeout) {
    if (future_->completed()) {
        return true;
    }
    const auto signal = std::make_shared<std::promise<void>>();
    future_->addCallback([signal](c10::ivalue::Future &) { signal->set_value(); });
    return signal->get_future().wait_for(timeout) == std::future_status::ready || future_->completed();
}

} // namespace opdock_torch
