// The legacy profiler marks the current stream before and after each operator.
#include "device/profilers.h"
#include "device/runtime.h"
#include "device/stream_time.h"

#include <c10/core/DeviceGuard.h>
#include <torch/csrc/profiler/stubs/base.h>

namespace opdock_torch {
namespace {

struct LegacyProfiler final : torch::profiler::impl::ProfilerStubs {
    using Mark = torch::profiler::impl::ProfilerVoidEventStub;

    void record(c10::DeviceIndex *device, Mark *mark, int64_t *host_nanoseconds) const override {
        // A data loader's worker inherits the profiler, and not the device.
        if (in_forked_child()) {
            return;
        }
        const auto time = std::make_shared<StreamTime>(current_stream(c10::kPrivateUse1));
        if (device) {
            *device = time->stream().device_index();
        }
        if (host_nanoseconds) {
            *host_nanoseconds = time->queued_at();
        }
        *mark = time;
    }

    // In microseconds. A range that ends with another current device has no time.
    float elapsed(const Mark *start_mark, const Mark *end_mark) const override {
        const auto *start = static_cast<const StreamTime *>(start_mark->get());
        const auto *end = static_cast<const StreamTime *>(end_mark->get());
        if (!start || !end || start->stream().device() != end->stream().device()) {
            return 0;
        }
        return static_cast<float>(start->nanoseconds_until(*end)) / 1000;
    }

    void onEachDevice(std::function<void(int)> action) const override {
        for (c10::DeviceIndex index = 0; index < device_count(); ++index) {
            const c10::DeviceGuard on_device({c10::kPrivateUse1, index});
            action(index);
        }
    }

    void synchronize() const override { synchronize_all_streams(c10::kPrivateUse1); }
    bool enabled() const override { return true; }

    // These are for a vendor's own tools, as NVTX is, and an adapter has no such callback.
    void mark(const char *) const override {}
    void rangePush(const char *) const override {}
    void rangePop() const override {}
};

} // namespace

void install_legacy_profiler() { torch::profiler::impl::registerPrivateUse1Methods(new LegacyProfiler); }

} // namespace opdock_torch
