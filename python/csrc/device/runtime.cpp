#include "device/runtime.h"

#include "core/tensor.h"

#include <c10/core/Allocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/Synchronized.h>
#include <torch/csrc/utils/device_lazy_init.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <mutex>

namespace opdock_torch {
namespace {

// Torch never says when it is done with a stream, so they come from a pool, as on CUDA.
constexpr c10::StreamId POOLED_STREAMS = 32;
constexpr c10::StreamId DEFAULT_STREAM = 0;
constexpr size_t MAX_DEVICES = 127;

struct StreamState {
    std::atomic<opdock_stream *> handle = nullptr;
    // Whether work may have been queued since `progress` was recorded.
    std::atomic<bool> used = false;
    opdock_event *progress = nullptr;
    // Held from the start of a wait until its failure is kept, so that no other wait ends without seeing that.
    std::mutex wait_mutex;
    // The first that has not been raised.
    c10::Synchronized<std::optional<opdock::Error>> failure;
};

struct DeviceState {
    explicit DeviceState(const std::string &name) : device(name) {}

    const opdock::Device device;
    std::mutex mutex;
    // The default stream's handle is NULL.
    std::array<StreamState, 1 + POOLED_STREAMS> streams;
    c10::StreamId streams_given = 0;
};

// Never destroyed, since tensors are still freed while the process exits.
std::vector<DeviceState *> &device_states = *new std::vector<DeviceState *>;
std::atomic<uint64_t> waits = 0;
thread_local c10::DeviceIndex current_index = 0;
thread_local std::array<uint8_t, MAX_DEVICES> current_stream_ids{};

c10::Device device_at(c10::DeviceIndex index) { return {c10::kPrivateUse1, index}; }

c10::Stream stream_at(c10::Device device, c10::StreamId id) { return c10::Stream(c10::Stream::UNSAFE, device, id); }

DeviceState &state_of(c10::Device device) {
    refuse_forked_child();
    return *device_states[resolved(device).index()];
}

StreamState &state_of(c10::Stream stream) {
    TORCH_CHECK_VALUE(stream.id() >= 0 && stream.id() <= POOLED_STREAMS, "opdock: there is no ", stream);
    return state_of(stream.device()).streams[stream.id()];
}

// Unlike a `StreamContext`, for a call that queues no work that `queryStream` must wait for.
opdock_context idle_context_of(c10::Stream stream) {
    auto context = sized<opdock_context>();
    context.device = state_of(stream.device()).device.get();
    context.stream = state_of(stream).handle;
    return context;
}

StreamUse start_using(c10::Stream stream) {
    StreamState &state = state_of(stream);
    return {state.handle, state.used};
}

// The pool is filled in order, so the first stream without a handle ends those in use.
std::vector<c10::Stream> streams_in_use(c10::Device device) {
    std::vector<c10::Stream> streams{stream_at(resolved(device), DEFAULT_STREAM)};
    for (c10::StreamId id = 1; id <= POOLED_STREAMS && state_of(device).streams[id].handle; ++id) {
        streams.push_back(stream_at(resolved(device), id));
    }
    return streams;
}

// Gives whether `status` is a success.
bool keep_if_failed(c10::Stream stream, opdock_status status) {
    if (status != OPDOCK_OK) {
        state_of(stream).failure.withLock([&](std::optional<opdock::Error> &kept) {
            kept = kept.value_or(opdock::Error(status, api().opdock_last_error()));
        });
    }
    return status == OPDOCK_OK;
}

void raise_kept_failure(c10::Stream stream) {
    const auto take = [](std::optional<opdock::Error> &kept) { return std::exchange(kept, std::nullopt); };
    if (const std::optional<opdock::Error> failure = state_of(stream).failure.withLock(take)) {
        throw_for_torch(failure->status(), failure->what());
    }
}

void record_into(opdock_event *&event, c10::Stream stream) {
    const opdock_context context = idle_context_of(stream);
    if (event) {
        return check(api().opdock_event_record(&context, event));
    }
    opdock_event *made = nullptr;
    check(api().opdock_event_create(context.device, &made));
    // If this fails, torch's `Stream.record_event` never destroys its event.
    auto undo = c10::make_scope_exit([&] { api().opdock_event_destroy(made); });
    check(api().opdock_event_record(&context, made));
    undo.release();
    event = made;
}

bool is_done(const opdock_event *event) {
    int32_t done = 0;
    check(api().opdock_event_query(event, &done));
    return done != 0;
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
    c10::DeviceType type() const override { return c10::kPrivateUse1; }
    c10::DeviceIndex deviceCount() const noexcept override { return device_count(); }
    c10::Device getDevice() const override { return device_at(current_index); }
    void setDevice(c10::Device device) const override { current_index = resolved(device).index(); }

    void uncheckedSetDevice(c10::Device device) const noexcept override {
        if (device.has_index()) {
            current_index = device.index();
        }
    }

    c10::Device exchangeDevice(c10::Device device) const override {
        return device_at(std::exchange(current_index, resolved(device).index()));
    }

    c10::Stream getStream(c10::Device device) const override { return current_stream(device); }

    c10::Stream getDefaultStream(c10::Device device) const override {
        return stream_at(resolved(device), DEFAULT_STREAM);
    }

    c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override { return getNewStream(device, 0); }

    c10::Stream getNewStream(c10::Device device, int) const override {
        DeviceState &state = state_of(device);
        const std::lock_guard lock(state.mutex);
        const c10::StreamId id = 1 + state.streams_given++ % POOLED_STREAMS;
        if (!state.streams[id].handle) {
            opdock_stream *handle = nullptr;
            check(api().opdock_stream_create(state.device.get(), &handle));
            state.streams[id].handle = handle;
        }
        return stream_at(resolved(device), id);
    }

    c10::Stream exchangeStream(c10::Stream stream) const override {
        const c10::Stream previous = current_stream(stream.device());
        current_stream_ids[previous.device_index()] = static_cast<uint8_t>(stream.id());
        return previous;
    }

    // The adapter's own handle, which is NULL for the default stream.
    void *getStreamNativeHandle(c10::Stream stream) const override {
        void *native = nullptr;
        if (const opdock_stream *handle = state_of(stream).handle) {
            check(api().opdock_stream_native(handle, &native));
        }
        return native;
    }

    // The dtypes that the device can hold. What its kernels lack runs on the host.
    c10::DeviceCapability getDeviceCapability(c10::Device) const override {
        c10::DeviceCapability capability;
        for (size_t type = 0; type < c10::NUMBER_OF_DEVICE_CAPABILITIES; ++type) {
            if (!try_dtype_of(static_cast<c10::ScalarType>(type))) {
                capability.capability_data.capability_bits &= ~(uint64_t{1} << type);
            }
        }
        return capability;
    }

    // Adapters can query only events. A new event for each query might never be seen complete, so one is recorded
    // only after new work.
    bool queryStream(const c10::Stream &stream) const override {
        StreamState &state = state_of(stream);
        const std::lock_guard lock(state_of(stream.device()).mutex);
        if (state.used.exchange(false)) {
            auto undo = c10::make_scope_exit([&] { state.used = true; });
            record_into(state.progress, stream);
            undo.release();
        }
        return !state.progress || is_done(state.progress);
    }

    void synchronizeStream(const c10::Stream &stream) const override { synchronize(stream); }
    void synchronizeDevice(c10::DeviceIndex index) const override { synchronize_all_streams(device_at(index)); }

    void record(void **event, const c10::Stream &stream, c10::DeviceIndex, c10::EventFlag) const override {
        record_into(*reinterpret_cast<opdock_event **>(event), stream);
    }

    void block(void *event, const c10::Stream &stream) const override {
        if (event) {
            check(api().opdock_event_wait(StreamContext(stream), static_cast<opdock_event *>(event)));
        }
    }

    bool queryEvent(void *event) const override { return !event || is_done(static_cast<opdock_event *>(event)); }

    void synchronizeEvent(void *event) const override {
        if (event) {
            ++waits;
            check(api().opdock_event_synchronize(static_cast<opdock_event *>(event)));
        }
    }

    double elapsedTime(void *start, void *end, c10::DeviceIndex) const override {
        double seconds = 0;
        check(api().opdock_event_elapsed(static_cast<opdock_event *>(start), static_cast<opdock_event *>(end),
                                         &seconds));
        return seconds * 1e3;
    }

    void destroyEvent(void *event, c10::DeviceIndex) const noexcept override {
        if (!in_forked_child()) {
            api().opdock_event_destroy(static_cast<opdock_event *>(event));
        }
    }

    void recordDataPtrOnStream(const c10::DataPtr &data, const c10::Stream &stream) const override {
        c10::getDeviceAllocator(c10::kPrivateUse1)->recordStream(data, stream);
    }
};

} // namespace

void install_runtime(const std::vector<std::string> &device_names) {
    TORCH_CHECK_VALUE(device_names.size() <= MAX_DEVICES, "opdock: torch can number at most ", MAX_DEVICES, " devices");
    for (const std::string &name : device_names) {
        device_states.push_back(new DeviceState(name));
    }
    torch::utils::register_fork_handler_for_device_init(c10::kPrivateUse1);
    c10::impl::registerDeviceGuard(c10::kPrivateUse1, new Guard);
    private_use_hooks.device = [](c10::DeviceIndex index) -> const opdock::Device & {
        return state_of(device_at(index)).device;
    };
    private_use_hooks.use_current_stream = [](c10::DeviceIndex index) {
        return start_using(current_stream(device_at(index)));
    };
}

bool in_forked_child() { return torch::utils::is_device_in_bad_fork(c10::kPrivateUse1); }

void refuse_forked_child() {
    TORCH_CHECK(!in_forked_child(),
                "opdock: a forked process cannot use its parent's device; use the 'spawn' start method");
}

c10::DeviceIndex device_count() { return static_cast<c10::DeviceIndex>(device_states.size()); }

c10::Device resolved(c10::Device device) {
    TORCH_CHECK_VALUE(device.is_privateuseone(), "opdock: expected a device of type ", c10::kPrivateUse1, ", got ",
                      device);
    TORCH_CHECK_VALUE(device.index() < device_count(), "opdock: there is no device ", device, "; the adapter has ",
                      +device_count());
    return device.has_index() ? device : device_at(current_index);
}

c10::Stream current_stream(c10::Device device) {
    device = resolved(device);
    return stream_at(device, current_stream_ids[device.index()]);
}

StreamContext::StreamContext(c10::Stream stream) : raw_(idle_context_of(stream)), use_(start_using(stream)) {}

void synchronize(c10::Stream stream) {
    drain(stream);
    raise_kept_failure(stream);
}

void synchronize_all_streams(c10::Device device) {
    drain_all_streams(device);
    std::ranges::for_each(streams_in_use(device), raise_kept_failure);
}

void drain(c10::Stream stream) {
    const opdock_context context = idle_context_of(stream);
    StreamState &state = state_of(stream);
    const std::lock_guard lock(state.wait_mutex);
    state.used = false;
    ++waits;
    keep_if_failed(stream, api().opdock_context_synchronize(&context));
}

void drain_all_streams(c10::Device device) { std::ranges::for_each(streams_in_use(device), drain); }

uint64_t wait_count() { return waits; }

opdock::Event record_event(c10::Stream stream) {
    opdock::Event event(state_of(stream.device()).device);
    const opdock_context context = idle_context_of(stream);
    check(api().opdock_event_record(&context, event.get()));
    return event;
}

QueuedWork::QueuedWork(c10::Stream stream) : stream_(stream) {
    const opdock_context context = idle_context_of(stream);
    const bool is_made = guarded([&] { event_.emplace(state_of(stream.device()).device); }) == OPDOCK_OK;
    if (!is_made || !keep_if_failed(stream, api().opdock_event_record(&context, event_->get()))) {
        event_.reset();
        drain(stream);
    }
}

bool QueuedWork::is_done() const {
    if (!event_) {
        return true;
    }
    int32_t done = 0;
    return keep_if_failed(stream_, api().opdock_event_query(event_->get(), &done)) && done != 0;
}

void QueuedWork::make_wait(c10::Stream other) const {
    if (event_) {
        check(api().opdock_event_wait(StreamContext(other), event_->get()));
    }
}

} // namespace opdock_torch
