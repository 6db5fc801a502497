#include "device/memory.h"

#include "core/devices.h"
#include "device/addresses.h"
#include "device/memory_cache.h"
#include "device/runtime.h"

#include <c10/core/DeviceGuard.h>

#include <algorithm>

namespace opdock_torch {
namespace {

// One for each device. Never destroyed, since tensors are still freed while the process exits.
std::deque<MemoryCache> &memory_caches = *new std::deque<MemoryCache>;

MemoryCache &cache_of(c10::DeviceIndex index) {
    refuse_forked_child();
    return memory_caches[resolved({c10::kPrivateUse1, index}).index()];
}

void free_block(void *context) {
    Block *block = static_cast<Block *>(context);
    free_or_warn([&] { memory_caches[block->segment->stream.device_index()].free(block); });
}

c10::DataPtr allocate_on(c10::Device device, size_t bytes, Purpose purpose) {
    const c10::Stream stream = current_stream(device);
    if (bytes == 0) {
        return {nullptr, stream.device()};
    }
    Block *block = cache_of(stream.device_index()).allocate(bytes, purpose, stream);
    return {reinterpret_cast<void *>(block->segment->address + block->offset), block, free_block, stream.device()};
}

AdapterAddress address_of_data(const c10::DataPtr &data) {
    const Block *block = data.cast_context<Block>(free_block);
    if (block && memory_caches[data.device().index()].has_handles()) {
        return {block->segment->base, block->offset};
    }
    return look_up_address(data.get());
}

struct DeviceAllocator final : c10::DeviceAllocator {
    c10::DataPtr allocate(size_t bytes) override { return allocate_on(c10::kPrivateUse1, bytes, Purpose::Tensor); }

    void copy_data(void *to_pointer, const void *from_pointer, size_t bytes) const override {
        const StreamContext context(current_stream(c10::kPrivateUse1));
        const AdapterAddress to = look_up_address(to_pointer);
        const AdapterAddress from = look_up_address(from_pointer);
        check(api().opdock_memory_copy(context, to.base, to.offset, from.base, from.offset, bytes,
                                       OPDOCK_COPY_ON_DEVICE));
    }

    // Memory that is not the cache's, such as another library's, is its owner's to keep.
    void recordStream(const c10::DataPtr &data, c10::Stream stream) override {
        if (Block *block = data.cast_context<Block>(free_block)) {
            cache_of(data.device().index()).record_stream(block, stream);
        }
    }

    bool initialized() override { return !in_forked_child(); }
    void emptyCache(c10::MempoolId_t) override { std::ranges::for_each(memory_caches, &MemoryCache::empty); }

    MemoryStats getDeviceStats(c10::DeviceIndex index) override { return cache_of(index).stats(); }
    void resetAccumulatedStats(c10::DeviceIndex index) override { cache_of(index).reset_accumulated_stats(); }
    void resetPeakStats(c10::DeviceIndex index) override { cache_of(index).reset_peak_stats(); }

    std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex index) override {
        uint64_t free_bytes = 0;
        uint64_t total_bytes = 0;
        const opdock::Device &device = device_behind({c10::kPrivateUse1, index});
        check(api().opdock_device_memory_info(device.get(), &free_bytes, &total_bytes));
        return {free_bytes, total_bytes};
    }
};

DeviceAllocator &device_allocator = *new DeviceAllocator;

} // namespace

void install_allocator(bool keeps_memory) {
    for (c10::DeviceIndex index = 0; index < device_count(); ++index) {
        memory_caches.emplace_back(c10::Device(c10::kPrivateUse1, index), keeps_memory);
    }
    c10::SetAllocator(c10::kPrivateUse1, &device_allocator);
    private_use_hooks.allocate_scratch = [](c10::Device device, size_t bytes) {
        return allocate_on(device, bytes, Purpose::Scratch);
    };
    if (std::ranges::any_of(memory_caches, &MemoryCache::has_handles)) {
        private_use_hooks.address_of = address_of_data;
    }
}

void resize_storage(const c10::Storage &storage, size_t bytes) {
    TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
    const c10::DeviceGuard on_device(storage.device());
    c10::DataPtr data = device_allocator.allocate(bytes);
    device_allocator.copy_data(data.get(), storage.data(), std::min(bytes, storage.nbytes()));
    device_allocator.recordStream(storage.data_ptr(), current_stream(c10::kPrivateUse1));
    storage.set_data_ptr_noswap(std::move(data));
    storage.set_nbytes(bytes);
}

} // namespace opdock_torch
