#include "device/memory_cache.h"

#include "core/devices.h"
#include "device/addresses.h"

#include <algorithm>

namespace opdock_torch {
namespace {

using c10::CachingAllocator::format_size;

// The alignment of what the adapter allocates, and so of every block.
constexpr size_t BLOCK_UNIT = 256;

// The most to reserve by choice, as a multiple of the peak in use.
constexpr double BUDGET = 1.25;
// The same while that peak rises. Little of what is idle then will fit what comes.
constexpr double BUDGET_WHILE_RISING = 1.0625;

// A request is small beside a block that would hold this many.
constexpr size_t SMALL_SHARE = 8;

constexpr std::array MEMORY_FIGURES{
    &MemoryStats::allocation,     &MemoryStats::segment,         &MemoryStats::active,
    &MemoryStats::inactive_split, &MemoryStats::allocated_bytes, &MemoryStats::reserved_bytes,
    &MemoryStats::active_bytes,   &MemoryStats::requested_bytes, &MemoryStats::inactive_split_bytes,
};

} // namespace

MemoryCache::MemoryCache(c10::Device device, bool keeps_memory)
    : device_(device), has_handles_(!(device_behind(device).info().features & OPDOCK_FEATURE_FLAT_ADDRESSES)),
      keeps_memory_(keeps_memory) {}

Block *MemoryCache::allocate(size_t bytes, Purpose purpose, c10::Stream stream) {
    // The library refuses a size so large that rounding it could overflow.
    const bool is_rounded = keeps_memory_ && bytes <= std::numeric_limits<int64_t>::max();
    const size_t rounded = is_rounded ? (bytes + BLOCK_UNIT - 1) / BLOCK_UNIT * BLOCK_UNIT : bytes;

    std::unique_lock lock(mutex_);
    collect_finished();
    const Request request{rounded, purpose, stream, allocated_bytes() + rounded > peak_bytes_};
    Block *found = find_or_reserve(request);
    if (!found) {
        ++stats_.num_alloc_retries;
        release_and_wait(lock);
        found = add_segment(rounded, request);
    }
    if (!found) {
        throw_out_of_memory(bytes);
    }

    // Tensors leave the front of a segment free for as long as they can, since scratch memory may need it.
    const auto end = must_start_segment(purpose) ? BlockPool::End::Front : BlockPool::End::Back;
    Block *block = pool_of(stream).take(found, rounded, end);
    block->requested_bytes = bytes;
    in_all(stats_.allocation).increase(1);
    in_all(stats_.allocated_bytes).increase(rounded);
    in_all(stats_.active).increase(1);
    in_all(stats_.active_bytes).increase(rounded);
    in_all(stats_.requested_bytes).increase(bytes);
    peak_bytes_ = std::max(peak_bytes_, allocated_bytes());
    report_to_profiler(*block, static_cast<int64_t>(rounded));
    return block;
}

void MemoryCache::free(Block *block) {
    // Before the lock, since on a device without events this waits.
    std::vector<QueuedWork> users;
    for (const c10::Stream other : std::exchange(block->other_streams, {})) {
        users.emplace_back(other);
    }

    const std::lock_guard lock(mutex_);
    const c10::Stream stream = block->segment->stream;
    in_all(stats_.allocation).decrease(1);
    in_all(stats_.allocated_bytes).decrease(block->bytes);
    report_to_profiler(*block, -static_cast<int64_t>(block->bytes));
    if (users.empty()) {
        give_back(block);
    } else {
        pending_.push_back({block, std::move(users)});
    }
    if (!keeps_memory_) {
        collect_by_waiting(stream);
        release_idle_segments();
    }
}

void MemoryCache::record_stream(Block *block, c10::Stream stream) {
    const std::lock_guard lock(mutex_);
    if (stream != block->segment->stream && std::ranges::count(block->other_streams, stream) == 0) {
        block->other_streams.push_back(stream);
    }
}

void MemoryCache::empty() {
    std::unique_lock lock(mutex_);
    // A device that was never used is not started for this.
    if (pools_.empty()) {
        return;
    }
    peak_bytes_ = allocated_bytes();
    refused_bytes_ = NOTHING_REFUSED;
    release_and_wait(lock);
}

// Gives a free block that is large enough, or NULL if there is none and the adapter refuses.
Block *MemoryCache::find_or_reserve(const Request &request) {
    const Fits fits = search(request);
    if (fits.best) {
        return fits.best;
    }
    if (!has_room_for(request, BUDGET)) {
        collect_by_waiting(request.stream);
        const Fits later = search(request);
        if (later.best) {
            return later.best;
        }
        if (later.last_resort && !would_spoil(*later.last_resort, request)) {
            return later.last_resort;
        }
    }
    Block *reserved = reserve(request);
    return reserved ? reserved : find_any(request);
}

// A little scratch at the start of a large segment would make the large scratch of an inner call take another.
bool MemoryCache::would_spoil(const Block &block, const Request &request) const {
    return must_start_segment(request.purpose) && request.bytes < block.bytes / SMALL_SHARE;
}

Block *MemoryCache::find_any(Request request) {
    collect_by_waiting(request.stream);
    request.raises_peak = false;
    const Fits fits = search(request);
    return fits.best ? fits.best : fits.last_resort;
}

MemoryCache::Fits MemoryCache::search(const Request &request) {
    // While a model is being built, its tensors are there to stay. One of them would pin a larger segment for good.
    const bool spares_idle_segments = request.raises_peak && request.purpose == Purpose::Tensor;
    Fits fits;
    for (Block *block : pool_of(request.stream).free_blocks_from(request.bytes)) {
        if (block->offset != 0 && must_start_segment(request.purpose)) {
            continue;
        }
        const bool is_too_large = block->bytes > request.bytes;
        if (is_too_large && block->segment->purpose == Purpose::Scratch) {
            fits.last_resort = fits.last_resort ? fits.last_resort : block;
        } else if (!(is_too_large && spares_idle_segments && block->is_whole_segment())) {
            fits.best = block;
            break;
        }
    }
    return fits;
}

bool MemoryCache::has_room_for(const Request &request, double times_the_peak) {
    const size_t peak = std::max(peak_bytes_, allocated_bytes() + request.bytes);
    const size_t total = reserved_bytes() + request.bytes;
    return total < refused_bytes_ && static_cast<double>(total) <= times_the_peak * static_cast<double>(peak);
}

Block *MemoryCache::reserve(const Request &request) {
    const size_t released = make_room_for(request);
    // The new segment takes the place of those, so the cache only ever gets larger or less divided, and settles.
    if (!request.raises_peak && released > request.bytes) {
        if (Block *joined = add_segment(released, request)) {
            return joined;
        }
    }
    Block *block = add_segment(request.bytes, request);
    if (!block) {
        refused_bytes_ = std::min(refused_bytes_, reserved_bytes() + request.bytes);
    }
    return block;
}

// Releases idle segments until the request is within the budget or adds nothing, and gives their size.
size_t MemoryCache::make_room_for(const Request &request) {
    const double budget = request.raises_peak ? BUDGET_WHILE_RISING : BUDGET;
    const size_t before = reserved_bytes();
    for (auto &[stream_id, pool] : pools_) {
        // Two streams that took from each other in every step would never settle.
        const bool is_own_stream = stream_id == request.stream.id();
        if (!is_own_stream && !request.raises_peak) {
            continue;
        }
        for (Block *idle : pool.idle_segments()) {
            if (has_room_for(request, budget) || before - reserved_bytes() >= request.bytes) {
                break;
            }
            const bool is_outgrown = request.purpose == Purpose::Scratch && idle->bytes < request.bytes;
            if (idle->segment->purpose == Purpose::Tensor || is_outgrown || !is_own_stream) {
                release_segment(idle);
            }
        }
    }
    return before - reserved_bytes();
}

// Gives NULL if the adapter is out of memory.
Block *MemoryCache::add_segment(size_t bytes, const Request &request) {
    const StreamContext context(request.stream);
    void *base = nullptr;
    const opdock_status status = api().opdock_memory_allocate(context, bytes, BLOCK_UNIT, OPDOCK_MEMORY_DEVICE, &base);
    if (status == OPDOCK_OUT_OF_MEMORY) {
        refusal_ = api().opdock_last_error();
        return nullptr;
    }
    check(status);
    ++stats_.num_device_alloc;
    if (reserved_bytes() + bytes >= refused_bytes_) {
        refused_bytes_ = NOTHING_REFUSED;
    }
    const uintptr_t address = has_handles_ ? assign_addresses(base, bytes) : reinterpret_cast<uintptr_t>(base);
    return pool_of(request.stream).add({base, address, bytes, segments_made_++, request.purpose, request.stream});
}

void MemoryCache::release_segment(Block *block) {
    const Segment segment = pool_of(block->segment->stream).remove(block);
    if (has_handles_) {
        forget_addresses(segment.address);
    }
    ++stats_.num_device_free;
    check(api().opdock_memory_free(StreamContext(segment.stream), segment.base, OPDOCK_MEMORY_DEVICE));
}

void MemoryCache::release_idle_segments() {
    for (auto &[_, pool] : pools_) {
        for (Block *idle : pool.idle_segments()) {
            release_segment(idle);
        }
    }
}

void MemoryCache::release_and_wait(std::unique_lock<std::mutex> &lock) {
    while (!pending_.empty()) {
        collect_by_waiting(pending_.front().block->segment->stream);
    }
    release_idle_segments();
    ++stats_.num_sync_all_streams;
    // The adapter frees in stream order. What a stream waits for may need memory, on another thread.
    lock.unlock();
    drain_all_streams(device_);
    lock.lock();
}

void MemoryCache::collect_finished() {
    while (!pending_.empty() && std::ranges::all_of(pending_.front().users, &QueuedWork::is_done)) {
        give_back(pending_.front().block);
        pending_.pop_front();
    }
}

// Frees the stream's pending blocks now, by making the stream wait for the others. The host does not wait.
void MemoryCache::collect_by_waiting(c10::Stream stream) {
    for (auto pending = pending_.begin(); pending != pending_.end();) {
        if (pending->block->segment->stream != stream) {
            ++pending;
            continue;
        }
        for (const QueuedWork &user : pending->users) {
            user.make_wait(stream);
        }
        give_back(pending->block);
        pending = pending_.erase(pending);
    }
}

void MemoryCache::give_back(Block *block) {
    in_all(stats_.active).decrease(1);
    in_all(stats_.active_bytes).decrease(block->bytes);
    in_all(stats_.requested_bytes).decrease(block->requested_bytes);
    pool_of(block->segment->stream).give_back(block);
}

MemoryStats MemoryCache::stats() {
    const std::lock_guard lock(mutex_);
    return stats_;
}

void MemoryCache::reset_accumulated_stats() {
    const std::lock_guard lock(mutex_);
    for (const auto figure : MEMORY_FIGURES) {
        in_all(stats_.*figure).reset_accumulated();
    }
    stats_.num_ooms = stats_.num_alloc_retries = stats_.num_sync_all_streams = 0;
    stats_.num_device_alloc = stats_.num_device_free = 0;
}

void MemoryCache::reset_peak_stats() {
    const std::lock_guard lock(mutex_);
    for (const auto figure : MEMORY_FIGURES) {
        in_all(stats_.*figure).reset_peak();
    }
}

void MemoryCache::report_to_profiler(const Block &block, int64_t change) {
    void *address = reinterpret_cast<void *>(block.segment->address + block.offset);
    c10::reportMemoryUsageToProfiler(address, change, allocated_bytes(), reserved_bytes(), device_);
}

// Libraries that search for a batch size look for " out of memory." in the message.
void MemoryCache::throw_out_of_memory(size_t bytes) {
    ++stats_.num_ooms;
    c10::reportOutOfMemoryToProfiler(static_cast<int64_t>(bytes), allocated_bytes(), reserved_bytes(), device_);
    std::string capacity;
    uint64_t free_bytes = 0;
    uint64_t total_bytes = 0;
    if (api().opdock_device_memory_info(device_behind(device_).get(), &free_bytes, &total_bytes) == OPDOCK_OK) {
        capacity = c10::str("It has ", format_size(total_bytes), ", of which ", format_size(free_bytes), " is free. ");
    }
    C10_THROW_ERROR(OutOfMemoryError,
                    c10::str("opdock: ", device_, " is out of memory. Tried to allocate ", format_size(bytes), ". ",
                             capacity, format_size(allocated_bytes()), " is allocated by PyTorch, and ",
                             format_size(reserved_bytes() - allocated_bytes()),
                             " is reserved by it but unallocated. The adapter says: ", refusal_));
}

} // namespace opdock_torch
