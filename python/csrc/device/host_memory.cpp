#include "device/host_memory.h"

#include "device/runtime.h"

#include <ATen/core/CachingHostAllocator.h>

#include <deque>
#include <map>
#include <mutex>

namespace opdock_torch {
namespace {

// Torch's own cache, as on CUDA, over the adapter's pinned memory.
class PinnedCache final : public at::CachingHostAllocatorImpl<c10::Stream, QueuedWork> {
  public:
    bool contains(uintptr_t address) {
        const std::lock_guard lock(allocations_mutex_);
        const auto after = allocations_.upper_bound(address);
        if (after == allocations_.begin()) {
            return false;
        }
        const auto &[start, allocation] = *std::prev(after);
        return address - start < allocation.bytes;
    }

  private:
    struct Allocation {
        size_t bytes;
        c10::Stream stream;
    };

    void allocate_host_memory(size_t bytes, void **out) override {
        const c10::Stream stream = current_stream(c10::kPrivateUse1);
        check(api().opdock_memory_allocate(StreamContext(stream), bytes, 0, OPDOCK_MEMORY_PINNED, out));
        const std::lock_guard lock(allocations_mutex_);
        allocations_.emplace(reinterpret_cast<uintptr_t>(*out), Allocation{bytes, stream});
    }

    void free_block(at::HostBlock<c10::Stream> *block) override {
        std::unique_lock lock(allocations_mutex_);
        const auto allocation = allocations_.extract(reinterpret_cast<uintptr_t>(block->ptr_));
        lock.unlock();
        const StreamContext context(allocation.mapped().stream);
        free_or_warn([&] { check(api().opdock_memory_free(context, block->ptr_, OPDOCK_MEMORY_PINNED)); });
    }

    void record_stream(std::optional<std::vector<QueuedWork>> &events, c10::Stream stream) override {
        events->emplace_back(stream);
    }

    bool query_event(QueuedWork &work) override { return work.is_done(); }

    std::mutex allocations_mutex_;
    std::map<uintptr_t, Allocation> allocations_;
};

// Host memory of other allocators that queued copies use.
class InFlight {
  public:
    void add(c10::Storage memory, c10::Stream stream) {
        Held newest{QueuedWork(stream), std::move(memory)};
        const std::lock_guard lock(mutex_);
        held_.push_back(std::move(newest));
    }

    void release_finished() {
        // Freed after the lock is released, because freeing a storage can need Python's lock.
        std::vector<Held> finished;
        const std::lock_guard lock(mutex_);
        while (!held_.empty() && held_.front().work.is_done()) {
            finished.push_back(std::move(held_.front()));
            held_.pop_front();
        }
    }

  private:
    struct Held {
        QueuedWork work;
        c10::Storage memory;
    };

    std::mutex mutex_;
    std::deque<Held> held_;
};

// Never destroyed, since its events would outlive the adapter.
InFlight &in_flight = *new InFlight;

void free_pinned(void *context);

struct PinnedAllocator final : at::CachingHostAllocatorInterface<PinnedCache, free_pinned> {
    // Never destroyed, since tensors are still freed while the process exits.
    static PinnedAllocator &instance() {
        static auto *allocator = new PinnedAllocator;
        return *allocator;
    }

    c10::DataPtr allocate(size_t bytes) override {
        refuse_forked_child();
        try {
            return CachingHostAllocatorInterface::allocate(bytes);
        } catch (const c10::OutOfMemoryError &) {
            // The first wait ends the copies that hold blocks, and the second the frees.
            drain_all_streams(c10::kPrivateUse1);
            empty_cache();
            drain_all_streams(c10::kPrivateUse1);
            return CachingHostAllocatorInterface::allocate(bytes);
        }
    }

    void empty_cache() override {
        in_flight.release_finished();
        CachingHostAllocatorInterface::empty_cache();
    }

    void copy_data(void *to, const void *from, size_t bytes) const override { default_copy_data(to, from, bytes); }
};

void free_pinned(void *context) {
    free_or_warn([&] { PinnedAllocator::instance().free(context); });
}

} // namespace

void install_pinned_allocator() { at::setHostAllocator(c10::kPrivateUse1, &PinnedAllocator::instance()); }

c10::Allocator *pinned_allocator() { return &PinnedAllocator::instance(); }

bool is_pinned(const void *address) {
    return !in_forked_child() && PinnedAllocator::instance().impl_->contains(reinterpret_cast<uintptr_t>(address));
}

void keep_until_done(c10::Storage host_memory, c10::Stream stream) {
    const c10::DataPtr &data = host_memory.data_ptr();
    if (data.get_deleter() == free_pinned &&
        PinnedAllocator::instance().record_event(data.get(), data.get_context(), stream)) {
        return;
    }
    in_flight.add(std::move(host_memory), stream);
    in_flight.release_finished();
}

} // namespace opdock_torch
