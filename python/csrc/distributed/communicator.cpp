#include "distributed/communicator.h"

#include "core/devices.h"
#include "distributed/interrupts.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <unistd.h>

namespace opdock_torch {
namespace {

// How long a group waits for pending work whose results nobody is left to want.
constexpr std::chrono::seconds ABANDON_TIMEOUT{1};

std::mutex communicators_mutex;
std::vector<std::weak_ptr<Communicator>> communicators;

c10::Device device_of(const Communicator::Call &call) {
    const Tensors &tensors = call.inputs.empty() ? call.outputs : call.inputs;
    return tensors.empty() ? c10::Device(c10::kCPU) : tensors[0].device();
}

c10::Stream current_stream_of(c10::Device device) {
    return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

void make_wait(c10::Stream waiting, c10::Stream other) {
    if (waiting != other) {
        c10::Event reached(other.device_type());
        reached.record(other);
        reached.block(waiting);
    }
}

bool is_stalled(Queue &queue, std::optional<uint64_t> earlier_progress) {
    return earlier_progress && earlier_progress == queue.progress_of_run();
}

} // namespace

Communicator::Communicator(Rendezvous rendezvous)
    : rendezvous_(std::move(rendezvous)), process_(getpid()), timeout_(rendezvous_.timeout),
      mailbox_(*this, rendezvous_) {
    GroupsByLane joined = join_lanes(rendezvous_);
    has_device_lane_ = joined.device != nullptr;
    host_lane_.group = std::move(joined.host);
    device_lane_.group = std::move(joined.device);
}

std::shared_ptr<Communicator> Communicator::connect(Rendezvous rendezvous) {
    const std::shared_ptr<Communicator> connected(new Communicator(std::move(rendezvous)));
    const std::lock_guard lock(communicators_mutex);
    std::erase_if(communicators, [](const auto &other) { return other.expired(); });
    communicators.push_back(connected);
    return connected;
}

std::vector<std::shared_ptr<Communicator>> Communicator::all() {
    std::vector<std::shared_ptr<Communicator>> alive;
    const std::lock_guard lock(communicators_mutex);
    for (const auto &weak : communicators) {
        if (auto communicator = weak.lock(); communicator && communicator->process_ == getpid()) {
            alive.push_back(std::move(communicator));
        }
    }
    return alive;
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
        check(status());
        Rendezvous of_pair = rendezvous_.of_pair("pair", std::min(rank, peer), std::max(rank, peer));
        of_pair.timeout = timeout();
        std::shared_ptr<Communicator> pair;
        abort_if_interrupted([&] { pair = connect(of_pair); });
        lock.lock();
        pairs_.emplace(peer, pair);
    }
    return *pairs_.at(peer);
}

WorkPtr Communicator::submit(Call call) {
    expect_same_process();
    calls_issued_++;
    const c10::Device device = device_of(call);
    const WorkPtr work = c10::make_intrusive<Work>(call.type, call.outputs, std::move(call.trace), device);
    Lane &lane = lane_of(device, call.is_control);
    abort_if_interrupted([&] {
        if (!device.is_cpu()) {
            lane.queue.run([&] { run_on_device(lane, call, device, *work); });
        } else if (call.asynchronous || call.timeout != c10d::kUnsetTimeout) {
            run_in_background(lane, std::move(call), work);
        } else {
            lane.queue.run([&] { execute(lane, call, device); });
            work->succeed();
        }
    });
    return work;
}

void Communicator::with_group(c10::Device device, c10::function_ref<void(opdock_group *)> body) {
    expect_same_process();
    Lane &lane = lane_of(device);
    abort_if_interrupted([&] { lane.queue.run([&] { use_group(lane, device, body); }); });
}

Communicator::Lane &Communicator::lane_of(c10::Device device, bool is_control) {
    if (!has_device_lane_) {
        return host_lane_;
    }
    if (!is_control) {
        return device.is_cpu() ? host_lane_ : device_lane_;
    }
    // Every rank takes part in the first call on a device, so all choose alike. Another thread is likely to be one that
    // works on the host beside training, as `dcp.async_save` does.
    const std::lock_guard lock(mutex_);
    return attached_ && on_main_thread() ? device_lane_ : host_lane_;
}

void Communicator::run_in_background(Lane &lane, Call call, const WorkPtr &work) {
    std::optional<Work::Limit> limit;
    if (call.timeout != c10d::kUnsetTimeout) {
        limit = {call.timeout, c10d::opTypeToString(call.type)};
    }
    work->runs_in_background(weak_from_this(), std::move(limit));
    auto job = [this, &lane, work, call = std::move(call)] {
        try {
            execute(lane, call, c10::kCPU);
        } catch (const Interruption &) {
            // Only where the job runs at once on the main thread, as in a callback. The caller gets it.
            work->fail(std::make_exception_ptr(C10_BUILD_ERROR(DistBackendError, c10::str("opdock: ", INTERRUPTED))));
            throw;
        } catch (...) {
            return work->fail(std::current_exception());
        }
        work->succeed();
    };
    lane.queue.post(std::move(job), shared_from_this());
}

void Communicator::run_on_device(Lane &lane, const Call &call, c10::Device device, Work &work) {
    c10::OptionalStreamGuard on_side_stream;
    if (call.asynchronous) {
        on_side_stream.reset_stream(side_stream_after_current(call, device));
    }
    execute(lane, call, device);
    work.queued(weak_from_this(), record_device_call(current_stream_of(device)), call.inputs);
}

void Communicator::execute(Lane &lane, const Call &call, c10::Device device) {
    use_group(lane, device, [&](opdock_group *joined) {
        for (const Tensors *tensors : {&call.inputs, &call.outputs}) {
            for (const at::Tensor &tensor : *tensors) {
                TORCH_CHECK_VALUE(tensor.device() == device, "opdock: expected all tensors on ", device,
                                  ", but one is on ", tensor.device());
            }
        }
        const at::AutoDispatchBelowADInplaceOrView no_autograd;
        call.run(Collectives(joined, device));
    });
}

void Communicator::use_group(Lane &lane, c10::Device device, c10::function_ref<void(opdock_group *)> body) {
    const Group joined = group_of(lane);
    try {
        if (!device.is_cpu() && attached_ != device) {
            check(api().opdock_group_attach(joined.get(), device_behind(device).get()));
            const std::lock_guard lock(mutex_);
            attached_ = device;
        }
        // A transport must keep calls in order across streams. NCCL does, but a vendor's may not have been checked.
        if (device.is_privateuseone() && side_stream_ && side_stream_->device() == device) {
            make_wait(current_stream_of(device), *side_stream_);
        }
        body(joined.get());
    } catch (const std::exception &error) {
        rethrow_interruption();
        // The other ranks may be waiting for a call that was refused before it reached the library.
        abort(message_of(error));
        throw;
    }
    rethrow_interruption();
}

// Gives the stream for an asynchronous call, which has been made to wait for the current one.
c10::Stream Communicator::side_stream_after_current(const Call &call, c10::Device device) {
    const c10::impl::VirtualGuardImpl runtime(device.type());
    const c10::Stream current = runtime.getStream(device);
    // A sparse sum waits for its sizes in any case, and replaces the tensor's memory.
    if (!call.outputs.empty() && call.outputs[0].is_sparse()) {
        return current;
    }
    if (const std::lock_guard lock(mutex_); !side_stream_ || side_stream_->device() != device) {
        side_stream_ = runtime.getStreamFromGlobalPool(device, /*isHighPriority=*/true);
    }
    make_wait(*side_stream_, current);
    // Keeps the allocator from reusing the tensors' memory while the call may still use it.
    for (const Tensors *tensors : {&call.inputs, &call.outputs}) {
        for (const at::Tensor &tensor : *tensors) {
            if (tensor.device() == device && tensor.has_storage() && !tensor._is_zerotensor()) {
                runtime.recordDataPtrOnStream(tensor.storage().data_ptr(), *side_stream_);
            }
        }
    }
    return *side_stream_;
}

std::shared_ptr<c10::Event> Communicator::record_device_call(c10::Stream stream) {
    const auto done = std::make_shared<c10::Event>(stream.device_type());
    done->record(stream);
    const std::lock_guard lock(mutex_);
    last_device_call_ = done;
    return done;
}

std::vector<c10::Stream> Communicator::device_streams() {
    std::vector<c10::Stream> streams;
    const std::lock_guard lock(mutex_);
    if (attached_) {
        streams.push_back(current_stream_of(*attached_));
    }
    if (side_stream_) {
        streams.push_back(*side_stream_);
    }
    // A message that has been waited for is ahead on the current stream. One that has not may rightly be pending.
    for (const auto &[peer, pair] : pairs_) {
        const std::lock_guard pair_lock(pair->mutex_);
        if (pair->attached_) {
            streams.push_back(current_stream_of(*pair->attached_));
        }
    }
    return streams;
}

void Communicator::synchronize(const std::vector<c10::Stream> &streams) {
    if (streams.empty()) {
        return;
    }
    for (const c10::Stream stream : streams) {
        // Shows the watchdog what this thread is waiting for.
        record_device_call(stream);
        stream.synchronize();
    }
    for (const auto &[peer, pair] : pairs()) {
        if (pair->status() != OPDOCK_OK) {
            abort(c10::str("a CUDA message to or from rank ", peer, " failed: ", api().opdock_last_error()));
        }
    }
}

void Communicator::set_timeout(std::chrono::milliseconds timeout) {
    expect_same_process();
    // Only a device's transport can refuse, and then nothing has changed yet.
    for (const Group &joined : groups()) {
        check(api().opdock_group_set_timeout(joined.get(), std::chrono::duration<double>(timeout).count()));
    }
    for (const auto &[peer, pair] : pairs()) {
        pair->set_timeout(timeout);
    }
    timeout_ = timeout;
}

opdock_status Communicator::status() {
    const std::vector<Group> joined = groups();
    if (joined.empty()) {
        return api().opdock_fail(OPDOCK_ABORTED, "the process group was destroyed");
    }
    for (const Group &group : joined) {
        if (const opdock_status failure = api().opdock_group_check(group.get()); failure != OPDOCK_OK) {
            return failure;
        }
    }
    return OPDOCK_OK;
}

void Communicator::abort(const std::string &reason) {
    if (getpid() != process_) {
        return;
    }
    for (const Group &joined : groups()) {
        api().opdock_group_abort(joined.get(), reason.c_str());
    }
    for (const auto &[peer, pair] : pairs()) {
        pair->abort(reason);
    }
    mailbox_.abort(reason);
}

void Communicator::abort_if_interrupted(c10::function_ref<void()> wait) {
    try {
        wait();
    } catch (const Interruption &) {
        abort(INTERRUPTED);
        throw;
    }
}

void Communicator::expect_same_process() const {
    TORCH_CHECK_WITH(DistBackendError, getpid() == process_, "opdock: a forked child cannot use its parent's group");
}

void Communicator::future_taken(const FuturePtr &future) {
    // A reference to the future, even a weak one, would keep its tensors alive.
    const auto token = std::make_shared<bool>();
    future->addCallback([token](c10::ivalue::Future &) {}, /*uses_future=*/false);
    const std::lock_guard lock(mutex_);
    std::erase_if(taken_futures_, [](const auto &earlier) { return earlier.expired(); });
    taken_futures_.push_back(token);
}

Communicator::Outstanding Communicator::outstanding() {
    Outstanding calls;
    calls.queue_progress = {host_lane_.queue.progress_of_run(), device_lane_.queue.progress_of_run()};
    const std::lock_guard lock(mutex_);
    calls.futures = taken_futures_;
    calls.last_device_call = last_device_call_;
    return calls;
}

bool Communicator::has_completed(const Outstanding &calls) {
    const auto &[on_host, on_device] = calls.queue_progress;
    if (is_stalled(host_lane_.queue, on_host) || is_stalled(device_lane_.queue, on_device)) {
        return false;
    }
    if (!std::ranges::all_of(calls.futures, [](const auto &token) { return token.expired(); })) {
        return false;
    }
    return !calls.last_device_call || calls.last_device_call->query();
}

void Communicator::shut_down() {
    // A signal handler that destroys the group has interrupted a wait, probably for that very work.
    close(in_signal_handler() ? ABANDON_TIMEOUT : timeout());
}

void Communicator::abandon() {
    try {
        close(ABANDON_TIMEOUT);
    } catch (Interruption &interruption) {
        // As Python treats an exception in `__del__`.
        const pybind11::gil_scoped_acquire gil;
        interruption.discard_as_unraisable("leaving an opdock process group");
    }
}

void Communicator::close(std::chrono::milliseconds timeout) {
    // A forked child has none of the threads, and the group is still its parent's.
    if (getpid() != process_) {
        return;
    }
    try {
        abort_if_interrupted([&] { drain(timeout); });
    } catch (const Interruption &) {
        leave();
        throw;
    }
    leave();
}

void Communicator::drain(std::chrono::milliseconds timeout) {
    mailbox_.flush(timeout);
    mailbox_.close();
    if (!host_lane_.queue.drains_within(timeout) || !device_lane_.queue.drains_within(timeout)) {
        abort("the process group was destroyed with work still pending");
    }
    for (const auto &[peer, pair] : pairs()) {
        pair->drain(timeout);
    }
}

// Ends the threads and frees the connections. Pending work must be complete or aborted.
void Communicator::leave() {
    mailbox_.close();
    host_lane_.queue.stop();
    device_lane_.queue.stop();
    std::unique_lock lock(mutex_);
    // Freed outside the lock.
    const std::array leaving{std::move(host_lane_.group), std::move(device_lane_.group)};
    const auto last_device_call = std::move(last_device_call_);
    lock.unlock();
    for (const auto &[peer, pair] : pairs()) {
        pair->leave();
    }
}

Group Communicator::group_of(Lane &lane) {
    const std::lock_guard lock(mutex_);
    TORCH_CHECK_WITH(DistBackendError, lane.group, "opdock: the process group was destroyed");
    return lane.group;
}

std::vector<Group> Communicator::groups() {
    const std::lock_guard lock(mutex_);
    std::vector<Group> joined{device_lane_.group, host_lane_.group};
    std::erase(joined, nullptr);
    return joined;
}

std::map<int, std::shared_ptr<Communicator>> Communicator::pairs() {
    const std::lock_guard lock(mutex_);
    return pairs_;
}

} // namespace opdock_torch
