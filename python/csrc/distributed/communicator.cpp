#include "distributed/communicator.h"

#include "core/devices.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <unistd.h>

namespace opdock_torch {
namespace {

std::mutex everyone_mutex;
std::vector<std::weak_ptr<Communicator>> every_communicator;

c10::Device device_of(const Communicator::Call &call) {
    const Tensors &tensors = call.inputs.empty() ? call.outputs : call.inputs;
    return tensors.empty() ? c10::Device(c10::kCPU) : tensors[0].device();
}

void make_wait(c10::Stream waiting, c10::Stream other) {
    if (waiting != other) {
        c10::Event reached(other.device_type());
        reached.record(other);
        reached.block(waiting);
    }
}

} // namespace

Communicator::Communicator(Rendezvous rendezvous)
    : rendezvous_(std::move(rendezvous)), process_(getpid()), mailbox_(*this), group_(join(rendezvous_)) {}

std::shared_ptr<Communicator> Communicator::connect(Rendezvous rendezvous) {
    const std::shared_ptr<Communicator> made(new Communicator(std::move(rendezvous)));
    const std::lock_guard lock(everyone_mutex);
    std::erase_if(every_communicator, [](const auto &other) { return other.expired(); });
    every_communicator.push_back(made);
    return made;
}

void Communicator::close_all() {
    std::unique_lock lock(everyone_mutex);
    const auto all = std::exchange(every_communicator, {});
    lock.unlock();
    for (const auto &weak : all) {
        if (const auto communicator = weak.lock()) {
            communicator->close(BRIEFLY);
        }
    }
}

Mailbox &Communicator::mailbox() {
    expect_same_process();
    return mailbox_;
}

Communicator &Communicator::pair_with(int peer) {
    const int rank = rendezvous_.rank;
    TORCH_CHECK_VALUE(0 <= peer && peer < rendezvous_.size && peer != rank, "opdock: rank ", rank, " of ",
                      rendezvous_.size, " cannot exchange a lone CUDA message with rank ", peer);
    std::unique_lock lock(mutex_);
    if (!pairs_.contains(peer)) {
        lock.unlock();
        throw_if_failed();
        const auto pair = connect(rendezvous_.of_pair("pair", std::min(rank, peer), std::max(rank, peer)));
        lock.lock();
        pairs_.emplace(peer, pair);
    }
    return *pairs_.at(peer);
}

WorkPtr Communicator::submit(Call call) {
    expect_same_process();
    calls_issued_++;
    const c10::Device device = device_of(call);
    const WorkPtr work = c10::make_intrusive<Work>(call.type, call.outputs, device);
    const bool limited = call.timeout != c10d::kUnsetTimeout;
    if (device.is_cpu() && (call.asynchronous || limited)) {
        if (limited) {
            work->limit(limit(c10d::opTypeToString(call.type), call.timeout));
        }
        auto job = [this, work, call = std::move(call)] {
            try {
                execute(call, c10::kCPU);
            } catch (...) {
                return work->fail(std::current_exception());
            }
            work->succeed();
        };
        queue_.post(std::move(job), shared_from_this());
        return work;
    }
    queue_.run([&] {
        c10::OptionalStreamGuard beside_compute;
        if (call.asynchronous) {
            beside_compute.reset_stream(side_stream_after_current(call, device));
        }
        execute(call, device);
        device.is_cpu() ? work->succeed() : work->queued(device, call.inputs);
    });
    return work;
}

void Communicator::with_group(c10::Device device, c10::function_ref<void(opdock_group *)> body) {
    expect_same_process();
    queue_.run([&] { use_group(device, body); });
}

void Communicator::use_group(c10::Device device, c10::function_ref<void(opdock_group *)> body) {
    const Group joined = group();
    try {
        if (!device.is_cpu() && attached_ != device) {
            check(api().opdock_group_attach(joined.get(), device_behind(device).get()));
            const std::lock_guard lock(mutex_);
            attached_ = device;
        }
        // A transport must keep calls in order across streams. NCCL does, but `opdock check` cannot hold others to it.
        if (side_stream_ && side_stream_->device() == device && !device.is_cuda()) {
            make_wait(c10::impl::VirtualGuardImpl(device.type()).getStream(device), *side_stream_);
        }
        body(joined.get());
    } catch (const std::exception &error) {
        // The other ranks may be waiting for a call that was refused before it reached the library.
        abort(message_of(error));
        throw;
    }
}

void Communicator::execute(const Call &call, c10::Device device) {
    use_group(device, [&](opdock_group *joined) {
        for (const Tensors *tensors : {&call.inputs, &call.outputs}) {
            for (const at::Tensor &tensor : *tensors) {
                TORCH_CHECK_VALUE(tensor.device() == device, "opdock: expected all tensors on ", device,
                                  ", but one is on ", tensor.device());
            }
        }
        const at::AutoDispatchBelowADInplaceOrView plain_tensors;
        call.run(Collectives(joined, device));
    });
}

c10::Stream Communicator::side_stream_after_current(const Call &call, c10::Device device) {
    const c10::impl::VirtualGuardImpl runtime(device.type());
    const c10::Stream current = runtime.getStream(device);
    // A sparse sum waits for its sizes in any case, and replaces the tensor's memory.
    if (!call.outputs.empty() && call.outputs[0].is_sparse()) {
        return current;
    }
    if (const std::lock_guard lock(mutex_); !side_stream_ || side_stream_->device() != device) {
        side_stream_ = runtime.getStreamFromGlobalPool(device, true);
    }
    make_wait(*side_stream_, current);
    for (const Tensors *tensors : {&call.inputs, &call.outputs}) {
        for (const at::Tensor &tensor : *tensors) {
            if (tensor.device() == device && tensor.has_storage()) {
                runtime.recordDataPtrOnStream(tensor.storage().data_ptr(), *side_stream_);
            }
        }
    }
    return *side_stream_;
}

void Communicator::synchronize_device() {
    std::unique_lock lock(mutex_);
    const std::optional<c10::Device> device = attached_;
    const std::optional<c10::Stream> side = side_stream_;
    lock.unlock();
    if (device) {
        c10::impl::VirtualGuardImpl(device->type()).getStream(*device).synchronize();
    }
    if (side) {
        side->synchronize();
    }
}

Work::Limit Communicator::limit(std::string subject, std::chrono::milliseconds timeout) {
    return {timeout, std::move(subject), [weak = weak_from_this()](const std::string &reason) {
                if (const auto self = weak.lock()) {
                    self->abort(reason);
                }
            }};
}

opdock_status Communicator::status() {
    std::unique_lock lock(mutex_);
    const Group joined = group_;
    lock.unlock();
    return joined ? api().opdock_group_check(joined.get())
                  : api().opdock_fail(OPDOCK_ABORTED, "the process group was destroyed");
}

void Communicator::throw_if_failed() { check(status()); }

void Communicator::abort(const std::string &reason) {
    if (getpid() != process_) {
        return;
    }
    std::unique_lock lock(mutex_);
    const Group joined = group_;
    const auto pairs = pairs_;
    lock.unlock();
    if (joined) {
        api().opdock_group_abort(joined.get(), reason.c_str());
    }
    for (const auto &[peer, pair] : pairs) {
        pair->abort(reason);
    }
    mailbox_.abort(reason);
}

void Communicator::close(std::chrono::milliseconds patience) {
    // A forked child has none of the threads, and the group is still its parent's.
    if (getpid() != process_) {
        return;
    }
    mailbox_.close(patience);
    if (!queue_.drains_within(patience)) {
        abort("the process group was destroyed with work still pending");
    }
    queue_.stop();
    std::unique_lock lock(mutex_);
    const Group leaving = std::move(group_);
    const auto pairs = pairs_;
    lock.unlock();
    for (const auto &[peer, pair] : pairs) {
        pair->close(patience);
    }
}

Group Communicator::group() {
    const std::lock_guard lock(mutex_);
    TORCH_CHECK_WITH(DistBackendError, group_, "opdock: the process group was destroyed");
    return group_;
}

void Communicator::expect_same_process() const {
    TORCH_CHECK_WITH(DistBackendError, getpid() == process_, "opdock: a forked child cannot use its parent's group");
}

} // namespace opdock_torch
