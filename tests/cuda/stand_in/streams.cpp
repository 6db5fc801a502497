// Streams, events and graph capture.
#include <chrono>
#include <set>
#include <thread>
#include <utility>

#include "driver.h"

using namespace stand_in;
using Clock = std::chrono::steady_clock;

struct CUevent_st {
    CUcontext context;
    bool timed;
    CUstream stream = nullptr;
    unsigned long ticket = 0;
    bool captured = false;
    std::shared_ptr<Clock::time_point> time = nullptr;
};

struct CUgraphExec_st {
    std::vector<Work> work;
};

namespace {

// A real stream takes about four times as many.
constexpr size_t QUEUE_LENGTH = 256;

std::mutex captures_mutex;
std::set<CUgraph> captures;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

// A capturing stream has run nothing, so in no mode can the host wait for it.
CUresult forbid_waiting_for(CUstream stream) {
    if (!stream->graph) return forbid_during_capture();
    stream->graph->spoiled = true;
    return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
}

CUresult forbid_waiting_for(CUevent event) {
    REQUIRE(!event->captured, CAPTURED_EVENT);
    const std::lock_guard lock(event->context->lock);
    return forbid_during_capture();
}

}  // namespace

unsigned long CUstream_st::submit(Work work) {
    std::unique_lock lock(mutex);
    if (graph) {
        graph->work.push_back(std::move(work));
        return submitted;
    }
    progress.wait(lock, [&] { return queue.size() < QUEUE_LENGTH; });
    queue.push_back(std::move(work));
    if (!std::exchange(has_worker, true)) std::thread(&CUstream_st::run_queue, this).detach();
    progress.notify_all();
    return ++submitted;
}

void CUstream_st::run_queue() {
    std::unique_lock lock(mutex);
    while (progress.wait_for(lock, std::chrono::seconds(1), [&] { return !queue.empty(); })) {
        const Work work = std::move(queue.front());
        queue.pop_front();
        lock.unlock();
        work();
        lock.lock();
        ++completed;
        progress.notify_all();
    }
    has_worker = false;
}

void CUstream_st::wait(unsigned long ticket) {
    std::unique_lock lock(mutex);
    progress.wait(lock, [&] { return completed >= ticket; });
}

bool CUstream_st::has_completed(unsigned long ticket) {
    const std::lock_guard lock(mutex);
    return completed >= ticket;
}

bool CUstream_st::is_full() {
    const std::lock_guard lock(mutex);
    return queue.size() >= QUEUE_LENGTH;
}

void CUstream_st::drain() {
    std::unique_lock lock(mutex);
    progress.wait(lock, [&, last = submitted] { return completed >= last; });
}

void stand_in::drain_context() {
    const std::lock_guard lock(current_context()->lock);
    current_context()->default_stream.drain();
    for (CUstream_st &stream : current_context()->streams) stream.drain();
}

CUresult stand_in::resolve(CUstream &stream) {
    REQUIRE(current_context(), INVALID_CONTEXT);
    REQUIRE(stream != CU_STREAM_PER_THREAD, NOT_SUPPORTED);
    const std::lock_guard lock(current_context()->lock);
    if (!stream || stream == CU_STREAM_LEGACY) stream = &current_context()->default_stream;
    REQUIRE(stream->context == current_context(), INVALID_HANDLE);
    REQUIRE(!stream->graph || !stream->graph->spoiled, STREAM_CAPTURE_INVALIDATED);
    return CUDA_SUCCESS;
}

CUresult stand_in::forbid_during_capture() {
    const std::lock_guard lock(captures_mutex);
    if (capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED || captures.empty()) return CUDA_SUCCESS;
    for (CUgraph graph : captures) graph->spoiled = true;
    return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    REQUIRE(current_context(), INVALID_CONTEXT);
    // The implicit ordering of other streams with the default one is not modelled.
    REQUIRE(flags == CU_STREAM_NON_BLOCKING, NOT_SUPPORTED);
    const std::lock_guard lock(current_context()->lock);
    *stream = &current_context()->streams.emplace_back(current_context());
    return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream) {
    REQUIRE(stream, INVALID_HANDLE);
    TRY(resolve(stream));
    stream->context = nullptr;
    return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
    TRY(resolve(stream));
    TRY(forbid_waiting_for(stream));
    stream->wait(stream->submit([] {}));
    return CUDA_SUCCESS;
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void *data) {
    TRY(resolve(stream));
    stream->submit([=] { function(data); });
    return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
    TRY(resolve(stream));
    // A capture that forks to other streams is not modelled.
    REQUIRE(flags == 0 && !stream->graph && !event->captured, NOT_SUPPORTED);
    if (event->stream) stream->submit([other = event->stream, ticket = event->ticket] { other->wait(ticket); });
    return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
    REQUIRE(current_context(), INVALID_CONTEXT);
    *event = new CUevent_st{current_context(), !(flags & CU_EVENT_DISABLE_TIMING)};
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
    delete event;
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    TRY(resolve(stream));
    REQUIRE(event->context == stream->context, INVALID_HANDLE);
    event->stream = stream;
    event->captured = stream->graph != nullptr;
    event->time = std::make_shared<Clock::time_point>();
    event->ticket = stream->submit([time = event->time] { *time = Clock::now(); });
    return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
    TRY(forbid_waiting_for(event));
    REQUIRE(!event->stream || event->stream->has_completed(event->ticket), NOT_READY);
    return CUDA_SUCCESS;
}

CUresult cuEventSynchronize(CUevent event) {
    TRY(forbid_waiting_for(event));
    if (event->stream) event->stream->wait(event->ticket);
    return CUDA_SUCCESS;
}

// The adapter uses the first version, which older drivers have too.
#undef cuEventElapsedTime
extern "C" CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) {
    REQUIRE(start->stream && start->timed && end->stream && end->timed, INVALID_HANDLE);
    TRY(cuEventQuery(start));
    TRY(cuEventQuery(end));
    *milliseconds = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
    return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    std::swap(*mode, capture_mode);
    return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
    TRY(resolve(stream));
    *status = stream->graph ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
    return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
    REQUIRE(stream && mode == CU_STREAM_CAPTURE_MODE_GLOBAL, STREAM_CAPTURE_UNSUPPORTED);
    TRY(resolve(stream));
    REQUIRE(!stream->graph, ILLEGAL_STATE);
    const std::lock_guard lock(captures_mutex);
    captures.insert(stream->graph = new CUgraph_st);
    return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
    REQUIRE(stream && stream->graph, ILLEGAL_STATE);
    const std::lock_guard lock(captures_mutex);
    captures.erase(*graph = std::exchange(stream->graph, nullptr));
    if (!(*graph)->spoiled) return CUDA_SUCCESS;
    delete std::exchange(*graph, nullptr);
    return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
}

CUresult cuGraphInstantiate(CUgraphExec *executable, CUgraph graph, unsigned long long) {
    *executable = new CUgraphExec_st{graph->work};
    return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
    TRY(resolve(stream));
    for (const Work &work : executable->work) stream->submit(work);
    return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) {
    delete graph;
    return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
    delete executable;
    return CUDA_SUCCESS;
}
