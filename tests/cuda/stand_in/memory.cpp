// Memory and copies. Each allocation is a malloc of its own, so that ASan sees overruns and uses after a free.
#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>

#include "driver.h"

using namespace stand_in;

struct CUmemPoolHandle_st {
    CUdevice device;
};

namespace {

constexpr size_t TOTAL_BYTES = 16ul << 30, ALIGNMENT = 256;
// Past this, garbage would only cost time, and pages that a test of huge offsets never touches.
constexpr size_t MOST_GARBAGE = 16 << 20;

struct Allocation {
    std::shared_ptr<char> memory;
    size_t bytes;
    // Null for pinned memory.
    CUcontext context;
    CUgraph graph;
};

std::mutex mutex;
auto &allocations = *new std::map<CUdeviceptr, Allocation>;
size_t used_bytes;
CUmemPoolHandle_st pools[8];

// All ones: a NaN in every float type, and -1 in every index.
void fill_with_garbage(const Allocation &allocation) {
    std::memset(allocation.memory.get(), 0xff, std::min(allocation.bytes, MOST_GARBAGE));
}

CUresult allocate(Allocation &allocation) {
    REQUIRE(allocation.bytes > 0, INVALID_VALUE);
    const std::lock_guard lock(mutex);
    void *memory;
    REQUIRE(allocation.bytes <= TOTAL_BYTES - used_bytes, OUT_OF_MEMORY);
    REQUIRE(posix_memalign(&memory, ALIGNMENT, allocation.bytes) == 0, OUT_OF_MEMORY);
    allocation.memory.reset(static_cast<char *>(memory), std::free);
    fill_with_garbage(allocation);
    used_bytes += allocation.bytes;
    allocations[CUdeviceptr(memory)] = allocation;
    return CUDA_SUCCESS;
}

// The memory lives on for as long as `released` or a copy of it does.
CUresult release(CUdeviceptr address, CUcontext context, CUgraph graph, Allocation &released) {
    const std::lock_guard lock(mutex);
    const auto found = allocations.find(address);
    REQUIRE(found != allocations.end() && found->second.context == context, INVALID_VALUE);
    // A graph can free only what a graph has allocated.
    REQUIRE(!graph || found->second.graph, INVALID_VALUE);
    released = std::move(allocations.extract(found).mapped());
    used_bytes -= released.bytes;
    return CUDA_SUCCESS;
}

enum class Kind { PAGEABLE, PINNED, DEVICE };

Kind kind_of(const void *address, size_t bytes) {
    const std::lock_guard lock(mutex);
    auto found = allocations.upper_bound(CUdeviceptr(address));
    if (found == allocations.begin()) return Kind::PAGEABLE;
    const auto &[start, allocation] = *--found;
    if (CUdeviceptr(address) + bytes > start + allocation.bytes) return Kind::PAGEABLE;
    return allocation.context ? Kind::DEVICE : Kind::PINNED;
}

CUresult copy(void *to, bool to_device, const void *from, bool from_device, size_t bytes, CUstream stream) {
    TRY(resolve(stream));
    const Kind target = kind_of(to, bytes), source = kind_of(from, bytes);
    REQUIRE((target == Kind::DEVICE) == to_device && (source == Kind::DEVICE) == from_device, INVALID_VALUE);
    stream->submit([=] { std::memcpy(to, from, bytes); });
    if (target == Kind::PAGEABLE || source == Kind::PAGEABLE) stream->drain();
    return CUDA_SUCCESS;
}

void *pointer(CUdeviceptr address) { return reinterpret_cast<void *>(address); }

}  // namespace

CUresult cuMemPoolCreate(CUmemoryPool *pool, const CUmemPoolProps *properties) {
    TRY(forbid_during_capture());
    REQUIRE(properties->allocType == CU_MEM_ALLOCATION_TYPE_PINNED, INVALID_VALUE);
    REQUIRE(properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE && properties->maxSize == 0, INVALID_VALUE);
    *pool = &pools[properties->location.id];
    (*pool)->device = properties->location.id;
    return CUDA_SUCCESS;
}

CUresult cuMemPoolSetAttribute(CUmemoryPool, CUmemPool_attribute attribute, void *) {
    REQUIRE(attribute == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, NOT_SUPPORTED);
    return CUDA_SUCCESS;
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr *address, size_t bytes, CUmemoryPool pool, CUstream stream) {
    TRY(resolve(stream));
    if (!stream->graph) TRY(forbid_during_capture());
    REQUIRE(pool->device == stream->context->device, INVALID_VALUE);
    Allocation allocation{nullptr, bytes, stream->context, stream->graph};
    TRY(allocate(allocation));
    // Nothing survives in a graph's memory from one launch to the next.
    if (stream->graph) stream->submit([=] { fill_with_garbage(allocation); });
    *address = CUdeviceptr(allocation.memory.get());
    return CUDA_SUCCESS;
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
    TRY(resolve(stream));
    if (!stream->graph) TRY(forbid_during_capture());
    Allocation allocation;
    TRY(release(address, stream->context, stream->graph, allocation));
    stream->submit([kept_until_here = std::move(allocation)] {});
    return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void **address, size_t bytes, unsigned) {
    REQUIRE(current_context(), INVALID_CONTEXT);
    TRY(forbid_during_capture());
    Allocation allocation{nullptr, bytes, nullptr, nullptr};
    TRY(allocate(allocation));
    *address = allocation.memory.get();
    return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void *address) {
    REQUIRE(current_context(), INVALID_CONTEXT);
    TRY(forbid_during_capture());
    drain_context();
    Allocation allocation;
    return release(CUdeviceptr(address), nullptr, nullptr, allocation);
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr *address, void *on_host, unsigned flags) {
    REQUIRE(current_context() && flags == 0, INVALID_VALUE);
    *address = CUdeviceptr(on_host);
    return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(size_t *bytes, CUdevice) {
    *bytes = TOTAL_BYTES;
    return CUDA_SUCCESS;
}

CUresult cuMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
    REQUIRE(current_context(), INVALID_CONTEXT);
    const std::lock_guard lock(mutex);
    *free_bytes = TOTAL_BYTES - used_bytes;
    *total_bytes = TOTAL_BYTES;
    return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t bytes, CUstream stream) {
    return copy(pointer(to), true, from, false, bytes, stream);
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t bytes, CUstream stream) {
    return copy(to, false, pointer(from), true, bytes, stream);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
    return copy(pointer(to), true, pointer(from), true, bytes, stream);
}

CUresult cuStreamWriteValue32(CUstream stream, CUdeviceptr to, cuuint32_t value, unsigned flags) {
    TRY(resolve(stream));
    REQUIRE(flags == CU_STREAM_WRITE_VALUE_DEFAULT, NOT_SUPPORTED);
    REQUIRE(to % sizeof value == 0 && kind_of(pointer(to), sizeof value) != Kind::PAGEABLE, INVALID_VALUE);
    stream->submit([=] { __atomic_store_n(static_cast<cuuint32_t *>(pointer(to)), value, __ATOMIC_RELEASE); });
    return CUDA_SUCCESS;
}
