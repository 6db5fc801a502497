#include "device/host_memory.h"

#include "device/runtime.h"

#include <ATen/core/CachingHostAllocator.h>

#include <deque>
#include <map>
#include <mutex>

namespace opdock_torch {
namespace {

// Torch's own cache, as on CUDA, over the adapter's pinned memory.
class PinnedCache final : public at::CachingHostAllocatorImpl<c10::Stream, opdock::Event> {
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
        const opdock_context context = context_of(stream);
        check(api().opdock_memory_allocate(&context, bytes, 0, OPDOCK_MEMORY_PINNED, out));
        const std::lock_guard lock(allocations_mutex_);
        allocations_.emplace(reinterpret_cast<uintptr_t>(*out), Allocation{bytes, stream});
    }

    void free_block(at::HostBlock<c10::Stream> *block) override {
        std::unique_lock lock(allocations_mutex_);
        const auto allocation = allocations_.extract(reinterpret_cast<uintptr_t>(block->ptr_));
        lock.unlock();
        const opdock_context context = context_of(allocation.mapped().stream);
        free_or_warn([&] { check(api().opdock_memory_free(&context, block->ptr_, OPDOCK_MEMORY_PINNED)); });
    }

    void record_stream(std::optional<std::vector<opdock::Event>> &events, c10::Stream stream) override {
        events->push_back(opdock_torch::record_event(stream));
    }

    bool query_event(opdock::Event &event) override { return event.done(); }

    std::mutex allocations_mutex_;
    std::map<uintptr_t, Allocation> allocations_;
};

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
            synchronize_all_streams(c10::kPrivateUse1);
            empty_cache();
            synchronize_all_streams(c10::kPrivateUse1);
            return CachingHostAllocatorInterface::allocate(bytes);
        }
    }

    void copy_data(void *to, const void *from, size_t bytes) const override { default_copy_data(to, from, bytes); }
};

void free_pinned(void *context) {
    free_or_warn([&] { PinnedAllocator::instance().free(context); });
}

struct InFlight {
    opdock::Event event;
    c10::Storage memory;
};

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
    static std::mutex mutex;
    static auto &in_flight = *new std::deque<InFlight>;
    InFlight newest{record_event(stream), std::move(host_memory)};
    // Freed after the lock is released, because freeing a storage can need Python's lock.
    std::vector<InFlight> finished;
    const std::lock_guard lock(mutex);
    in_flight.push_back(std::move(newest));
    while (!in_flight.empty() && in_flight.front().event.done()) {
        finished.push_back(std::move(in_flight.front()));
        in_flight.pop_front();
    }
}

} // namespace opdock_torch
