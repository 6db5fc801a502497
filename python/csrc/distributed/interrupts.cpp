#include "distributed/interrupts.h"

#include <c10/util/ScopeExit.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <thread>

namespace opdock_torch {
namespace {

std::atomic<uint64_t> polls_on_main_thread = 0;
thread_local int handler_depth = 0;
thread_local std::exception_ptr kept_interruption;

} // namespace

bool on_main_thread() { return syscall(SYS_gettid) == getpid(); }

void run_signal_handlers() {
    if (!on_main_thread() || !Py_IsInitialized()) {
        return;
    }
    polls_on_main_thread++;
    const pybind11::gil_scoped_acquire gil;
    handler_depth++;
    const auto leave = c10::make_scope_exit([] { handler_depth--; });
    if (PyErr_CheckSignals() != 0) {
        throw Interruption();
    }
}

bool in_signal_handler() { return handler_depth > 0; }

uint64_t signal_polls() { return polls_on_main_thread; }

std::string interruption_of(int64_t rank) { return c10::str("rank ", rank, " aborted the group: ", INTERRUPTED); }

void poll_signals_in(opdock_group_desc &desc) {
    desc.poll_user = reinterpret_cast<void *>(desc.rank);
    desc.poll = [](void *rank) -> opdock_status {
        try {
            run_signal_handlers();
            return OPDOCK_OK;
        } catch (const Interruption &) {
            keep_interruption(std::current_exception());
            return api().opdock_fail(OPDOCK_ABORTED, interruption_of(reinterpret_cast<int64_t>(rank)).c_str());
        }
    };
}

void keep_interruption(std::exception_ptr interruption) { kept_interruption = std::move(interruption); }

void rethrow_interruption() {
    if (kept_interruption) {
        std::rethrow_exception(std::exchange(kept_interruption, nullptr));
    }
}

void without_gil(c10::function_ref<void()> wait) {
    std::optional<pybind11::gil_scoped_release> released;
    if (Py_IsInitialized() && PyGILState_Check()) {
        released.emplace();
    }
    wait();
}

bool poll_interruptibly(std::chrono::milliseconds timeout, const std::function<bool()> &done) {
    constexpr std::chrono::microseconds SHORTEST_PAUSE{100};
    const Stopwatch waited;
    while (!done()) {
        if (waited.elapsed() >= timeout) {
            return false;
        }
        const std::chrono::microseconds an_eighth = std::chrono::microseconds(waited.elapsed()) / 8;
        std::this_thread::sleep_for(std::clamp<std::chrono::microseconds>(an_eighth, SHORTEST_PAUSE, POLL_INTERVAL));
        run_signal_handlers();
    }
    return true;
}

} // namespace opdock_torch
