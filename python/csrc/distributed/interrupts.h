// Runs Python's signal handlers while a call waits for another rank, so that Ctrl-C can interrupt it.
#pragma once

#include "core/library.h"

#include <c10/util/FunctionRef.h>
#include <pybind11/pybind11.h>

#include <chrono>
#include <condition_variable>
#include <mutex>

namespace opdock_torch {

// The exception of a signal handler, such as KeyboardInterrupt, on its way back to Python.
using Interruption = pybind11::error_already_set;

// What the other ranks are told.
inline constexpr const char *INTERRUPTED = "a signal, such as Ctrl-C, interrupted a wait";

inline constexpr std::chrono::milliseconds POLL_INTERVAL{50};
inline constexpr std::chrono::milliseconds FOREVER = std::chrono::milliseconds::max();

bool on_main_thread();

// Throws `Interruption` if a handler raises. Only the main thread has handlers; on others it does nothing.
void run_signal_handlers();

// Whether `run_signal_handlers` is in progress on this thread.
bool in_signal_handler();

// How often `run_signal_handlers` has run on the main thread.
uint64_t signal_polls();

// No exception may pass through the library. So a callback keeps an `Interruption` on its thread and fails, and whoever
// called the library then throws it, in place of that failure. With none kept, `rethrow_interruption` returns.
void keep_interruption(std::exception_ptr interruption);
void rethrow_interruption();

// `INTERRUPTED`, for where the library does not add the rank's number itself.
std::string interruption_of(int64_t rank);

// Makes the group run signal handlers while its calls wait. `desc.rank` must be set.
void poll_signals_in(opdock_group_desc &desc);

// Runs `wait` with the GIL released, if this thread holds it. A group's threads need the GIL to free tensors.
void without_gil(c10::function_ref<void()> wait);

// In milliseconds, since a timeout may be too long for the clock's own unit.
class Stopwatch {
  public:
    std::chrono::milliseconds elapsed() const {
        return std::chrono::duration_cast<std::chrono::milliseconds>(std::chrono::steady_clock::now() - start_);
    }

  private:
    std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

// `changed.wait_for(lock, timeout, done)`, which also runs signal handlers. They run, and throw, with `lock` released.
template <class Predicate>
bool wait_interruptibly(std::unique_lock<std::mutex> &lock, std::condition_variable &changed,
                        std::chrono::milliseconds timeout, Predicate done) {
    if (done()) {
        return true;
    }
    const Stopwatch waited;
    while (timeout - waited.elapsed() > POLL_INTERVAL) {
        if (changed.wait_for(lock, POLL_INTERVAL, done)) {
            return true;
        }
        lock.unlock();
        run_signal_handlers();
        lock.lock();
    }
    return changed.wait_for(lock, timeout - waited.elapsed(), done);
}

// For a condition that nothing notifies: tests it with growing pauses, and runs signal handlers in between.
// Gives false at the timeout.
bool poll_interruptibly(std::chrono::milliseconds timeout, const std::function<bool()> &done);

} // namespace opdock_torch
