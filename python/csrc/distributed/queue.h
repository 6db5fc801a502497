// Runs a group's calls one at a time, in the order they were issued.
#pragma once

#include <c10/util/FunctionRef.h>

#include <condition_variable>
#include <deque>
#include <functional>
#include <thread>

namespace opdock_torch {

// A future's callback runs inside a job. What it issues runs at once, so that it may wait for the result.
class Queue {
  public:
    // On this thread, which spares a synchronous call two thread switches.
    void run(c10::function_ref<void()> job);
    // On the queue's thread, which keeps `owner` alive. The job must not throw.
    void post(std::function<void()> job, std::shared_ptr<void> owner);
    bool drains_within(std::chrono::milliseconds limit);
    // Ends the thread once all jobs are done. Later ones run on the thread that posts them.
    void stop();

  private:
    void serve();
    void take_turn(std::unique_lock<std::mutex> &lock, c10::function_ref<void()> job);

    std::mutex mutex_;
    std::condition_variable turn_passed_, job_ready_;
    uint64_t issued_ = 0, finished_ = 0;
    std::deque<std::pair<uint64_t, std::function<void()>>> posted_;
    std::thread::id running_on_;
    std::thread thread_;
    bool stopped_ = false;
};

// A callback may drop the last reference to a group, on one of that group's own threads.
inline void retire(std::thread &thread) {
    if (thread.joinable()) {
        thread.get_id() == std::this_thread::get_id() ? thread.detach() : thread.join();
    }
}

} // namespace opdock_torch
