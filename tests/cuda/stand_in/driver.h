// A stand-in for NVIDIA's driver, for tests only. It is compiled against the real cuda.h, so the signatures are true.
//
// It is as strict as the documentation allows: streams really run behind the caller, every call needs the right
// context, fresh memory holds garbage, and a call that is illegal during a graph capture fails and spoils the capture.
// It blocks where the real one does: on a full queue, on pageable memory, and while it loads code or unpins memory.
#pragma once

#include <cuda.h>

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#define REQUIRE(condition, code) \
    if (!(condition)) return CUDA_ERROR_##code
#define TRY(call) \
    if (const CUresult result = (call); result != CUDA_SUCCESS) return result

using Work = std::function<void()>;

struct CUgraph_st {
    std::vector<Work> work;
    std::atomic<bool> spoiled{false};
};

struct CUstream_st {
    CUcontext context;
    // Set during a capture.
    CUgraph graph = nullptr;

    explicit CUstream_st(CUcontext owner) : context(owner) {}
    // Queues or captures `work`. The stream has completed it once `wait` would return for the ticket.
    // It first waits for room in the queue.
    unsigned long submit(Work work);
    void wait(unsigned long ticket);
    bool has_completed(unsigned long ticket);
    bool is_full();
    // Waits for all that is queued, even during a capture.
    void drain();

private:
    void run_queue();

    std::mutex mutex;
    std::condition_variable progress;
    std::deque<Work> queue;
    unsigned long submitted = 0, completed = 0;
    bool has_worker = false;
};

struct CUctx_st {
    CUdevice device = 0;
    bool retained = false;
    CUstream_st default_stream{this};
    // Events and queued work may outlive a stream, so none is freed.
    std::deque<CUstream_st> streams;
    // Guards `streams`. Every call on a stream or an event passes through it.
    std::mutex lock;
};

namespace stand_in {

int setting(const char *variable, int otherwise);

// Null if the thread has none.
CUcontext current_context();
// Checks that the stream belongs to the current context, and replaces the default stream's null.
CUresult resolve(CUstream &stream);
// Waits for every stream of the current context, and meanwhile holds up other threads' calls on it.
void drain_context();
// For a call that must not be made while a capture is under way, unless the thread's mode is relaxed.
CUresult forbid_during_capture();

}  // namespace stand_in
