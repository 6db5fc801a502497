// Hands the trace to Kineto, the library behind `torch.profiler`.
#include "device/profilers.h"

#include "core/torch_release.h"

// Kineto's interface for plugins differs in each earlier version.
#if TORCH_IS_AT_LEAST(2, 14)

#include "core/devices.h"
#include "device/runtime.h"
#include "device/trace.h"

#include <kineto/libkineto.h>
#include <kineto/output_base.h>

#include <map>
#include <set>

namespace opdock_torch {
namespace {

using libkineto::ActivityType;
using ActivityTypes = std::set<ActivityType>;

// Torch takes an event with the number of one of its operators for that operator, and numbers those from 1.
constexpr int32_t FIRST_LAUNCH_ID = 1 << 30;

// Turns the times of one device into the host's, by a point that both have seen.
class DeviceClock {
  public:
    explicit DeviceClock(c10::Stream stream) : anchor_(stream), on_host_(anchor_.wait()) {}

    int64_t on_host(const StreamTime &time) const { return on_host_ - time.nanoseconds_until(anchor_); }

  private:
    StreamTime anchor_;
    int64_t on_host_;
};

class KinetoSession final : public libkineto::IActivityProfilerSession {
  public:
    explicit KinetoSession(ActivityTypes wanted) : wanted_(std::move(wanted)) {}
    ~KinetoSession() override { set_tracing(false); }

    void start() override {
        take_trace();
        set_tracing(true);
        status_ = libkineto::TraceStatus::RECORDING;
    }

    void stop() override {
        set_tracing(false);
        status_ = libkineto::TraceStatus::PROCESSING;
    }

    void toggleCollectionDynamic(bool is_on) override { set_tracing(is_on); }

    void pushCorrelationId(uint64_t id) override { enter_traced_operator(id); }
    void popCorrelationId() override { leave_traced_operator(); }
    void pushUserCorrelationId(uint64_t id) override { enter_traced_operator(id); }
    void popUserCorrelationId() override { leave_traced_operator(); }

    void processTrace(libkineto::ActivityLogger &logger) override {
        processTrace(logger, [](int32_t) { return nullptr; }, 0, 0);
    }

    // An exception would leave Kineto unable to trace again.
    void processTrace(libkineto::ActivityLogger &logger, libkineto::getLinkedActivityCallback find_operator,
                      int64_t start, int64_t end) override {
        activities_->span = libkineto::TraceSpan(start, end, c10::get_privateuse1_backend());
        const opdock_status status = guarded([&] {
            for (const TracedWork &work : take_trace()) {
                add(work, find_operator(static_cast<int32_t>(work.operator_id)));
            }
        });
        if (status != OPDOCK_OK) {
            errors_.emplace_back(api().opdock_last_error());
            TORCH_WARN("opdock: the profile lacks some of the device's work: ", errors_.back());
        }
        for (const auto &activity : activities_->activities) {
            activity->log(logger);
        }
        // Kineto itself asks for only one device.
        for (c10::DeviceIndex index = 1; index < device_count(); ++index) {
            logger.handleDeviceInfo(device_info(index), start);
        }
    }

    std::unique_ptr<libkineto::DeviceInfo> getDeviceInfo() override {
        return std::make_unique<libkineto::DeviceInfo>(device_info(0));
    }

    std::vector<libkineto::ResourceInfo> getResourceInfos() override {
        std::vector<libkineto::ResourceInfo> rows;
        for (const auto &[device, stream] : streams_) {
            const std::string name = c10::str("stream ", stream);
            rows.push_back({.id = stream, .sortIndex = stream, .deviceId = device, .name = name});
        }
        return rows;
    }

    std::unique_ptr<libkineto::CpuTraceBuffer> getTraceBuffer() override { return std::move(activities_); }
    std::vector<std::string> errors() override { return errors_; }

  private:
    static libkineto::DeviceInfo device_info(c10::DeviceIndex index) {
        const c10::Device device(c10::kPrivateUse1, index);
        return {.id = index,
                .sortIndex = libkineto::kExceedMaxPid + index,
                .name = device.str(),
                .label = device_behind(device).info().name};
    }

    // Adds the work on the device, and the call on the host that an arrow joins it to.
    void add(const TracedWork &work, const libkineto::ITraceActivity *torch_operator) {
        const ActivityType type = work.copied_bytes ? ActivityType::GPU_MEMCPY : ActivityType::CONCURRENT_KERNEL;
        if (!wanted_.contains(type)) {
            return;
        }
        const c10::Stream stream = work.start.stream();
        const DeviceClock &clock = clocks_.try_emplace(stream.device_index(), stream).first->second;
        const int64_t start = clock.on_host(work.start);
        const int64_t duration = work.start.nanoseconds_until(work.end);
        ++launch_id_;

        if (wanted_.contains(ActivityType::PRIVATEUSE1_RUNTIME)) {
            const char *name = work.copied_bytes ? "opdock_memory_copy" : "opdock_dispatch";
            auto &call = new_activity(ActivityType::PRIVATEUSE1_RUNTIME, name, torch_operator);
            call.startTime = work.start.queued_at();
            call.endTime = work.end.queued_at();
            call.device = libkineto::processId();
            call.resource = call.threadId = work.thread;
            call.flow.start = true;
        }

        auto &on_device = new_activity(type, work.name, torch_operator);
        on_device.startTime = start;
        on_device.endTime = start + duration;
        on_device.device = stream.device_index();
        on_device.resource = stream.id();
        on_device.addTypedMetadata("device", int64_t{stream.device_index()});
        on_device.addTypedMetadata("stream", int64_t{stream.id()});
        if (work.copied_bytes) {
            on_device.addTypedMetadata("bytes", static_cast<int64_t>(*work.copied_bytes));
        }
        streams_.emplace(stream.device_index(), stream.id());
    }

    libkineto::GenericTraceActivity &new_activity(ActivityType type, const std::string &name,
                                                  const libkineto::ITraceActivity *torch_operator) {
        activities_->emplace_activity(activities_->span, type, name);
        libkineto::GenericTraceActivity &activity = *activities_->activities.back();
        activity.id = launch_id_;
        activity.linked = torch_operator;
        activity.flow.id = launch_id_;
        activity.flow.type = libkineto::kLinkAsyncCpuGpu;
        activity.addTypedMetadata("correlation", int64_t{launch_id_});
        return activity;
    }

    const ActivityTypes wanted_;
    std::unique_ptr<libkineto::CpuTraceBuffer> activities_ = std::make_unique<libkineto::CpuTraceBuffer>();
    std::map<c10::DeviceIndex, DeviceClock> clocks_;
    std::set<std::pair<int64_t, int64_t>> streams_;
    std::vector<std::string> errors_;
    int32_t launch_id_ = FIRST_LAUNCH_ID;
};

class KinetoProfiler final : public libkineto::IActivityProfiler {
  public:
    using Session = std::unique_ptr<libkineto::IActivityProfilerSession>;

    const std::string &name() const override { return name_; }
    const ActivityTypes &availableActivities() const override { return available_; }

    // A profile of the CPU alone costs the device nothing.
    Session configure(const ActivityTypes &wanted, const libkineto::Config &) override {
        if (!wanted.contains(ActivityType::CONCURRENT_KERNEL) && !wanted.contains(ActivityType::GPU_MEMCPY)) {
            return nullptr;
        }
        return std::make_unique<KinetoSession>(wanted);
    }

    Session configure(int64_t, int64_t, const ActivityTypes &wanted, const libkineto::Config &config) override {
        return configure(wanted, config);
    }

  private:
    const std::string name_ = c10::get_privateuse1_backend();
    const ActivityTypes available_{ActivityType::CONCURRENT_KERNEL, ActivityType::GPU_MEMCPY,
                                   ActivityType::PRIVATEUSE1_RUNTIME};
};

} // namespace

// `REGISTER_PRIVATEUSE1_PROFILER` ends in this call, but its header needs the include paths of torch's own build.
void install_kineto_profiler() {
    libkineto::api().registerProfilerFactory([] { return std::make_unique<KinetoProfiler>(); });
}

} // namespace opdock_torch

#else

void opdock_torch::install_kineto_profiler() {}

#endif
