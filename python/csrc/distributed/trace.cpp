#include "distributed/trace.h"

#include "core/torch_release.h"
#include "distributed/interrupts.h"

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

// Before torch 2.14, only its own backends can write to the flight recorder. From 2.15, it writes for every backend.
#if TORCH_IS_AT_LEAST(2, 14) && !TORCH_IS_AT_LEAST(2, 15)
#include <torch/csrc/distributed/c10d/hooks/FlightRecorderHook.hpp>
#define OPDOCK_WRITES_FLIGHT_RECORDER
#endif

namespace opdock_torch {
namespace {

struct CallNames {
    // As gloo's, for the tools that look for them.
    const char *in_profile;
#ifdef OPDOCK_WRITES_FLIGHT_RECORDER
    c10d::HookOpName in_flight_recorder;
#define NAMES(title, hook) {"opdock:" title, c10d::HookOpName::hook}
#else
#define NAMES(title, hook) {"opdock:" title}
#endif
};

CallNames names_of(c10d::OpType type) {
    using enum c10d::OpType;
    switch (type) {
    case ALLREDUCE:
    case ALLREDUCE_COALESCED:
        return NAMES("all_reduce", ALLREDUCE);
    case REDUCE:
        return NAMES("reduce", REDUCE);
    case BROADCAST:
        return NAMES("broadcast", BROADCAST);
    case ALLGATHER:
    case _ALLGATHER_BASE:
    case ALLGATHER_COALESCED:
        return NAMES("all_gather", ALLGATHER);
    case GATHER:
        return NAMES("gather", GATHER);
    case SCATTER:
        return NAMES("scatter", SCATTER);
    case REDUCE_SCATTER:
    case _REDUCE_SCATTER_BASE:
        return NAMES("reduce_scatter", REDUCE_SCATTER);
    case ALLTOALL:
    case ALLTOALL_BASE:
        return NAMES("all_to_all", ALLTOALL);
    case BARRIER:
        return NAMES("barrier", BARRIER);
    case SEND:
        return NAMES("send", SEND);
    case RECV:
        return NAMES("recv", RECV);
    case RECVANYSOURCE:
        return NAMES("recvAnySource", RECV);
    default:
        return NAMES("unknown", UNKNOWN);
    }
}

#undef NAMES

// Whether the call has one list of tensors, which torch's tools expect among the inputs.
bool shows_outputs_as_inputs(c10d::OpType type) {
    using enum c10d::OpType;
    constexpr std::array TYPES{ALLREDUCE, ALLREDUCE_COALESCED, REDUCE, BROADCAST, RECV, RECVANYSOURCE};
    return std::ranges::count(TYPES, type) != 0;
}

} // namespace

#ifdef OPDOCK_WRITES_FLIGHT_RECORDER

// Torch's only way into the recorder is a hook on a process group, which retires an entry as soon as the call is
// issued. So the hook goes on a stand-in for the group, and is fired from here.
class FlightLog {
  public:
    // NULL if the recorder is off.
    static std::shared_ptr<FlightLog> of(c10d::Backend &backend) {
        const int entries = c10d::getCvarInt({"TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"}, /*def=*/1);
        return entries > 0 ? std::make_shared<FlightLog>(backend) : nullptr;
    }

    explicit FlightLog(c10d::Backend &backend)
        : stand_in_(c10::make_intrusive<c10d::ProcessGroup>(backend.getRank(), backend.getSize())) {
        constexpr auto TYPE = c10d::ProcessGroup::BackendType::CUSTOM;
        const c10::intrusive_ptr<c10d::Backend> description = c10::make_intrusive<Description>(backend);
        stand_in_->setBackend(c10::kCPU, TYPE, description);
        stand_in_->setDefaultBackend(TYPE);
        stand_in_->setGroupName(backend.getGroupUid());
        stand_in_->setGroupDesc(backend.getGroupDesc());
        hook_ = c10d::FlightRecorderHook::attach(stand_in_);
    }

    // Gives what retires the entry. The hook takes the GIL while it holds its lock, so neither may run with the GIL.
    static std::function<void()> record(const std::shared_ptr<FlightLog> &log, c10d::OpType type,
                                        const std::vector<at::Tensor> &inputs, const std::vector<at::Tensor> &outputs) {
        const c10d::HookOpName name = names_of(type).in_flight_recorder;
        int64_t id = 0;
        without_gil([&] { id = log->stand_in_->firePreHook(name, /*async_op=*/true, /*root=*/-1, inputs, outputs); });
        return [log, name, id] { without_gil([&] { log->stand_in_->firePostHook(name, true, id, nullptr); }); };
    }

  private:
    // Tells the hook the group's ranks and timeout, without keeping the real backend alive.
    class Description final : public c10d::Backend {
      public:
        explicit Description(c10d::Backend &real)
            : c10d::Backend(real.getRank(), real.getSize()), options_(real.getBackendOptions()) {}

        const std::string getBackendName() const override { return options_->backend; }
        c10::intrusive_ptr<Options> getBackendOptions() override { return options_; }

      private:
        c10::intrusive_ptr<Options> options_;
    };

    c10::intrusive_ptr<c10d::ProcessGroup> stand_in_;
    std::shared_ptr<c10d::FlightRecorderHook> hook_;
};

#else

class FlightLog {
  public:
    static std::shared_ptr<FlightLog> of(c10d::Backend &) { return nullptr; }
    static std::function<void()> record(const auto &...) { return {}; }
};

#endif

void Trace::finish(bool succeeded) {
    if (profile_event_) {
        const at::ThreadLocalStateGuard as_issuing_thread(*thread_state_);
        profile_event_.reset();
    }
    if (retire_ && succeeded) {
        retire_();
    }
}

TracePtr Tracer::begin(c10d::OpType type, const std::vector<at::Tensor> &inputs,
                       const std::vector<at::Tensor> &outputs) {
    std::call_once(flight_log_made_, [this] { flight_log_ = FlightLog::of(backend_); });
    auto observers = at::getStepCallbacksUnlessEmpty(at::RecordScope::USER_SCOPE);
    if (!flight_log_ && !observers) {
        return nullptr;
    }
    const std::vector<at::Tensor> &shown_inputs = shows_outputs_as_inputs(type) ? outputs : inputs;
    const TracePtr trace = std::make_shared<Trace>();
    if (flight_log_) {
        trace->retire_ = FlightLog::record(flight_log_, type, shown_inputs, outputs);
    }
    if (observers) {
        const std::vector<c10::IValue> arguments(shown_inputs.begin(), shown_inputs.end());
        at::RecordFunction &event = trace->profile_event_.emplace(std::move(*observers));
        event._setAsync();
        event.before(names_of(type).in_profile, c10::ArrayRef<const c10::IValue>(arguments.data(), arguments.size()));
        trace->thread_state_.emplace();
    }
    return trace;
}

} // namespace opdock_torch
