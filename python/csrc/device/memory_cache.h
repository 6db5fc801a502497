// The cache of one device's memory: which block a request gets, and when the adapter is asked for more.
//
// A freed block goes back to the pool of the stream that it was made for. Work on a stream runs in order, so the next
// tensor there can have it at once. docs/pytorch-memory.md gives the rules that keep the cache small.
#pragma once

#include "core/library.h"
#include "device/block_pool.h"
#include "device/runtime.h"

#include <deque>
#include <limits>
#include <map>
#include <mutex>

namespace opdock_torch {

// Any thread may call it.
class MemoryCache {
  public:
    // Unless `keeps_memory`, each request is one `allocate` of the adapter, and one `free`.
    MemoryCache(c10::Device device, bool keeps_memory);

    bool has_handles() const { return has_handles_; }

    // `bytes` is not 0. Scratch memory among handles starts its segment, since a kernel gets it without an offset.
    Block *allocate(size_t bytes, Purpose purpose, c10::Stream stream);
    void free(Block *block);

    // Once freed, the block is not used again until the work that is then on `stream` is done.
    void record_stream(Block *block, c10::Stream stream);

    // Gives the adapter every segment that has no tensor in it, and waits until it has them.
    void empty();

    MemoryStats stats();
    void reset_accumulated_stats();
    void reset_peak_stats();

  private:
    static constexpr size_t NOTHING_REFUSED = std::numeric_limits<size_t>::max();

    struct Request {
        size_t bytes;
        Purpose purpose;
        c10::Stream stream;
        // Whether more would be in use than ever before. A step that repeats never does that.
        bool raises_peak;
    };

    struct Fits {
        Block *best = nullptr;
        // Too large, and in a segment for scratch memory, which a tensor would spoil for the next large call.
        Block *last_resort = nullptr;
    };

    // A freed block, and the work on other streams that may still use it.
    struct Pending {
        Block *block;
        std::vector<QueuedWork> users;
    };

    Block *find_or_reserve(const Request &request);
    Block *find_any(Request request);
    Fits search(const Request &request);
    bool must_start_segment(Purpose purpose) const { return has_handles_ && purpose == Purpose::Scratch; }
    bool would_spoil(const Block &block, const Request &request) const;
    bool has_room_for(const Request &request, double times_the_peak);

    Block *reserve(const Request &request);
    size_t make_room_for(const Request &request);
    Block *add_segment(size_t bytes, const Request &request);
    void release_segment(Block *block);
    void release_idle_segments();
    void release_and_wait(std::unique_lock<std::mutex> &lock);

    void collect_finished();
    void collect_by_waiting(c10::Stream stream);
    void give_back(Block *block);

    BlockPool &pool_of(c10::Stream stream) { return pools_.try_emplace(stream.id(), stats_).first->second; }
    size_t allocated_bytes() { return in_all(stats_.allocated_bytes).current; }
    size_t reserved_bytes() { return in_all(stats_.reserved_bytes).current; }
    void report_to_profiler(const Block &block, int64_t change);
    [[noreturn]] void throw_out_of_memory(size_t bytes);

    const c10::Device device_;
    const bool has_handles_;
    const bool keeps_memory_;

    std::mutex mutex_;
    MemoryStats stats_;
    std::map<c10::StreamId, BlockPool> pools_;
    std::deque<Pending> pending_;
    uint64_t segments_made_ = 0;
    // The most that has been in use since `empty`. Unlike the figure in `stats_`, no reset changes it.
    size_t peak_bytes_ = 0;
    // The least that the adapter has refused to let the cache grow to, and its latest message.
    size_t refused_bytes_ = NOTHING_REFUSED;
    std::string refusal_;
};

} // namespace opdock_torch
