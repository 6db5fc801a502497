#include "distributed/work.h"

#include "distributed/interrupts.h"

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

namespace opdock_torch {
namespace {

using Future = c10::ivalue::Future;

FuturePtr new_future(std::vector<c10::Device> devices) {
    return c10::make_intrusive<Future>(c10::ListType::ofTensors(), std::move(devices));
}

// Completes `batch` once all `parts` are complete, so that waiting for it orders streams as waiting for each would.
void complete_batch(Future &batch, const std::vector<FuturePtr> &parts, const std::vector<at::Tensor> &outputs) {
    // The parts are joined on streams from the pool, so that the caller's can go on computing.
    std::vector<c10::Stream> streams;
    for (const c10::Device device : batch.devices()) {
        streams.push_back(c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device));
    }
    const c10::MultiStreamGuard on_pool_streams(streams);
    std::vector<Future::WeakStorage> storages;
    for (const FuturePtr &part : parts) {
        part->waitAndThrow();
        storages.insert(storages.end(), part->storages().begin(), part->storages().end());
    }
    batch.markCompleted(c10::IValue(outputs), std::move(storages));
}

FuturePtr future_of_batch(const std::vector<FuturePtr> &parts, const std::vector<at::Tensor> &outputs) {
    c10::List<FuturePtr> list(c10::FutureType::create(c10::ListType::ofTensors()));
    std::vector<c10::Device> devices;
    for (const FuturePtr &part : parts) {
        list.push_back(part);
        devices.insert(devices.end(), part->devices().begin(), part->devices().end());
    }
    const FuturePtr batch = new_future(std::move(devices));
    c10::collectAll(list)->addCallback([batch, parts, outputs](Future &all) {
        try {
            all.waitAndThrow();
            complete_batch(*batch, parts, outputs);
        } catch (const std::exception &) {
            batch->setErrorIfNeeded(std::current_exception());
        }
    });
    return batch;
}

bool process_uses_cuda() {
    const at::CUDAHooksInterface &cuda = at::detail::getCUDAHooks();
    return cuda.hasCUDA() && cuda.hasPrimaryContext(cuda.getCurrentDevice());
}

} // namespace

Work::Work(c10d::OpType type, std::vector<at::Tensor> outputs, TracePtr trace, c10::Device device)
    : c10d::Work(-1, type), outputs_(std::move(outputs)),
      future_(device.is_cpu() ? new_future({}) : new_future({device})), trace_(std::move(trace)) {}

Work::Work(std::vector<WorkPtr> parts) : c10d::Work(-1, c10d::OpType::COALESCED), parts_(std::move(parts)) {
    std::vector<FuturePtr> futures;
    for (const WorkPtr &part : parts_) {
        futures.push_back(part->future_);
        outputs_.insert(outputs_.end(), part->outputs_.begin(), part->outputs_.end());
    }
    future_ = futures.size() == 1 ? futures[0] : future_of_batch(futures, outputs_);
}

void Work::runs_in_background(std::weak_ptr<GroupControl> group, std::optional<Limit> limit) {
    group_ = std::move(group);
    limit_ = std::move(limit);
    // A future has no timed wait, so `completes_within` waits on the base class's condition variable. Whoever
    // completes the future does so through this work, which is therefore still alive.
    future_->addCallback([this](Future &) { finish(); }, /*uses_future=*/false);
}

void Work::succeed(int source) {
    source_ = source;
    finish_trace(std::move(trace_), /*succeeded=*/true);
    future_->markCompleted(c10::IValue(outputs_));
}

void Work::queued(std::weak_ptr<GroupControl> group, std::shared_ptr<c10::Event> done,
                  const std::vector<at::Tensor> &inputs) {
    group_ = std::move(group);
    done_on_device_ = std::move(done);
    if (!outputs_.empty()) {
        return succeed();
    }
    // A future orders streams only for the storages that it knows, and a wait for a send must protect its input.
    std::vector<Future::WeakStorage> storages;
    for (const at::Tensor &input : inputs) {
        storages.push_back(input.storage().getWeakStorageImpl());
    }
    finish_trace(std::move(trace_), /*succeeded=*/true);
    future_->markCompleted(c10::IValue(outputs_), std::move(storages));
}

void Work::fail(std::exception_ptr error) {
    finish_trace(std::move(trace_), /*succeeded=*/false);
    future_->setError(std::move(error));
}

bool Work::completes_within(std::chrono::milliseconds timeout) {
    if (future_->completed()) {
        return true;
    }
    try {
        std::unique_lock lock(mutex_);
        return wait_interruptibly(lock, cv_, timeout, [this] { return future_->completed(); });
    } catch (const Interruption &) {
        abort_group(INTERRUPTED);
        throw;
    }
}

bool Work::isCompleted() {
    if (!future_->completed() || (done_on_device_ && !done_on_device_->query())) {
        return false;
    }
    return std::ranges::all_of(parts_, [](const WorkPtr &part) { return part->isCompleted(); });
}

FuturePtr Work::getFuture() {
    for (const WorkPtr &part : parts_) {
        part->getFuture();
    }
    if (const auto group = group_.lock(); group && !future_->completed()) {
        group->future_taken(future_);
    }
    return future_;
}

#if TORCH_IS_AT_LEAST(2, 16)
FuturePtr Work::getFutureResult() {
    const FuturePtr result = c10::make_intrusive<Future>(c10::IntType::get());
    const auto report = [result](Future &call) {
        using enum c10d::WorkResult;
        result->markCompleted(static_cast<int64_t>(call.hasError() ? COMM_ERROR : SUCCESS));
    };
    future_->addCallback(report, /*uses_future=*/false);
    return result;
}
#endif

bool Work::wait(std::chrono::milliseconds timeout) {
    if (parts_.empty()) {
        wait_for_call(timeout);
    } else {
        const Stopwatch waited;
        for (const WorkPtr &part : parts_) {
            const auto left = std::max(timeout - waited.elapsed(), std::chrono::milliseconds(1));
            part->wait(timeout == kNoTimeout ? kNoTimeout : left);
        }
    }
    future_->waitAndThrow();
    // Takes the work off torch's list of collectives in flight.
    c10d::Work::synchronize();
    return true;
}

void Work::synchronize() {
    // Unlike `wait`, torch calls this with the GIL held.
    without_gil([this] { wait(kNoTimeout); });
}

void Work::blockCurrentStream() {
    for (const WorkPtr &part : parts_) {
        part->blockCurrentStream();
    }
    if (!parts_.empty()) {
        return;
    }
    // Only a CUDA stream can wait for the host, by a kernel that spins. Elsewhere this thread waits in its place.
    const auto is_on_host = [](const at::Tensor &output) { return output.is_cpu(); };
    if (!future_->completed() && process_uses_cuda() && std::ranges::all_of(outputs_, is_on_host)) {
        return c10d::Work::blockCurrentStream();
    }
    synchronize();
}

void Work::wait_for_call(std::chrono::milliseconds timeout) {
    if (timeout == kNoTimeout && limit_) {
        timeout = limit_->timeout;
    }
    if (timeout == kNoTimeout) {
        completes_within(FOREVER);
        return;
    }
    // As with torch's NCCL backend, a timeout makes this thread wait for the device.
    if (done_on_device_ ? device_completes_within(timeout) : completes_within(timeout)) {
        return;
    }
    const std::string subject = limit_ ? limit_->subject : c10d::opTypeToString(opType_);
    const std::string reason = c10::str(subject, " did not complete in ", timeout.count(), " ms");
    if (limit_) {
        abort_group(reason);
    }
    C10_THROW_ERROR(DistBackendError, "opdock: " + reason);
}

bool Work::device_completes_within(std::chrono::milliseconds timeout) {
    try {
        return poll_interruptibly(timeout, [this] { return done_on_device_->query(); });
    } catch (const Interruption &) {
        abort_group(INTERRUPTED);
        throw;
    }
}

void Work::abort_group(const std::string &reason) {
    if (const auto group = group_.lock()) {
        group->abort(reason);
    }
}

} // namespace opdock_torch
