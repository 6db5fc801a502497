#include "device/trace.h"

#include "core/devices.h"
#include "core/profile.h"
#include "device/runtime.h"

#include <c10/util/ScopeExit.h>

#include <mutex>
#include <unistd.h>

namespace opdock_torch {
namespace {

std::mutex trace_mutex;
auto &traced_work = *new std::vector<TracedWork>;
// Counts the traces taken. An operator that outlasts its trace is never left, so a thread's list is for one trace.
std::atomic<uint64_t> trace_number = 0;

thread_local bool is_inside_traced_work = false;

std::vector<uint64_t> &open_operators() {
    thread_local std::vector<uint64_t> ids;
    thread_local uint64_t of_trace = 0;
    if (std::exchange(of_trace, trace_number) != trace_number) {
        ids.clear();
    }
    return ids;
}

opdock_status trace_work(std::string name, std::optional<size_t> copied_bytes, c10::Stream stream,
                         c10::function_ref<opdock_status()> queue) {
    // What a kernel queues by way of torch is part of the kernel's time.
    if (std::exchange(is_inside_traced_work, true)) {
        return queue();
    }
    const auto leave = c10::make_scope_exit([] { is_inside_traced_work = false; });
    StreamTime start(stream);
    const opdock_status status = queue();
    if (status != OPDOCK_OK) {
        return status;
    }
    StreamTime end(stream);
    const uint64_t operator_id = open_operators().empty() ? 0 : open_operators().back();
    const std::lock_guard lock(trace_mutex);
    traced_work.push_back({std::move(name), copied_bytes, operator_id, gettid(), std::move(start), std::move(end)});
    return OPDOCK_OK;
}

opdock_status trace_launch(const char *kernel, c10::Device device, c10::function_ref<opdock_status()> launch) {
    const std::string kind = device_behind(device).info().kind;
    return trace_work(kind + "::" + kernel, std::nullopt, current_stream(device), launch);
}

} // namespace

void set_tracing(bool is_on) { launch_tracer = is_on ? trace_launch : nullptr; }

std::vector<TracedWork> take_trace() {
    const std::lock_guard lock(trace_mutex);
    ++trace_number;
    return std::exchange(traced_work, {});
}

void enter_traced_operator(uint64_t id) { open_operators().push_back(id); }

void leave_traced_operator() {
    if (!open_operators().empty()) {
        open_operators().pop_back();
    }
}

opdock_status trace_copy(const char *name, size_t bytes, c10::Stream stream, c10::function_ref<opdock_status()> copy) {
    return launch_tracer && bytes != 0 ? trace_work(name, bytes, stream, copy) : copy();
}

} // namespace opdock_torch
