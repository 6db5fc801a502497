#include "distributed/queue.h"

#include <c10/util/ScopeExit.h>
#include <c10/util/thread_name.h>

namespace opdock_torch {

void Queue::run(c10::function_ref<void()> job) {
    std::unique_lock lock(mutex_);
    if (running_on_ == std::this_thread::get_id()) {
        lock.unlock();
        return job();
    }
    const uint64_t turn = issued_++;
    turn_passed_.wait(lock, [&] { return finished_ == turn; });
    take_turn(lock, job);
}

void Queue::post(std::function<void()> job, std::shared_ptr<void> owner) {
    std::unique_lock lock(mutex_);
    if (stopped_ || running_on_ == std::this_thread::get_id()) {
        lock.unlock();
        return run(job);
    }
    if (!thread_.joinable()) {
        thread_ = std::thread([this, owner = std::move(owner)] { serve(); });
    }
    posted_.emplace_back(issued_++, std::move(job));
    job_ready_.notify_one();
}

bool Queue::drains_within(std::chrono::milliseconds limit) {
    std::unique_lock lock(mutex_);
    const uint64_t own = running_on_ == std::this_thread::get_id();
    return turn_passed_.wait_for(lock, limit, [&] { return finished_ + own == issued_; });
}

void Queue::stop() {
    std::unique_lock lock(mutex_);
    stopped_ = true;
    std::thread thread = std::move(thread_);
    job_ready_.notify_one();
    lock.unlock();
    retire(thread);
}

void Queue::serve() {
    c10::setThreadName("opdock_queue");
    std::unique_lock lock(mutex_);
    for (;;) {
        job_ready_.wait(lock, [&] { return posted_.empty() ? stopped_ : posted_.front().first == finished_; });
        if (posted_.empty()) {
            return;
        }
        std::function<void()> job = std::move(posted_.front().second);
        posted_.pop_front();
        // Freeing its tensors may wait for Python's lock, so that happens outside ours.
        take_turn(lock, [&] { std::exchange(job, nullptr)(); });
    }
}

void Queue::take_turn(std::unique_lock<std::mutex> &lock, c10::function_ref<void()> job) {
    running_on_ = std::this_thread::get_id();
    lock.unlock();
    const auto pass_turn = c10::make_scope_exit([&] {
        lock.lock();
        running_on_ = {};
        finished_++;
        turn_passed_.notify_all();
        if (!posted_.empty()) {
            job_ready_.notify_one();
        }
    });
    job();
}

} // namespace opdock_torch
