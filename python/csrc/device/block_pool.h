// The cached memory of one stream: the adapter's allocations, cut into blocks. It never calls the adapter.
#pragma once

#include <c10/core/CachingDeviceAllocator.h>

#include <span>
#include <vector>

namespace opdock_torch {

using MemoryStats = c10::CachingDeviceAllocator::DeviceStats;

// Torch keeps each figure for small and large blocks too, which are not told apart here.
inline c10::CachingAllocator::Stat &in_all(c10::CachingAllocator::StatArray &stats) {
    return stats[static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE)];
}

// Scratch memory lasts for one call of an operator.
enum class Purpose { Tensor, Scratch };

// One allocation of the adapter.
struct Segment {
    void *base;
    // Where torch sees it: at `base`, or at a made-up address if that is a handle.
    uintptr_t address;
    size_t bytes;
    // Decides between equal blocks, so that no choice depends on what addresses the adapter gives.
    uint64_t serial;
    // Of the request that it was allocated for.
    Purpose purpose;
    c10::Stream stream;
};

struct Block {
    Segment *segment;
    size_t offset;
    size_t bytes;
    // Its neighbours in the segment.
    Block *before = nullptr;
    Block *after = nullptr;
    bool is_free = false;
    // Before rounding.
    size_t requested_bytes = 0;
    // The streams that use it, besides the segment's.
    std::vector<c10::Stream> other_streams{};

    bool is_whole_segment() const { return bytes == segment->bytes; }
};

class BlockPool {
  public:
    enum class End { Front, Back };

    // Counts the segments and the free parts of them in `stats`.
    explicit BlockPool(MemoryStats &stats) : stats_(stats) {}

    // The free blocks of at least that size, the smallest first. Any change to the pool ends the span.
    std::span<Block *const> free_blocks_from(size_t bytes) const;

    // The free blocks that are a whole segment, the largest first.
    std::vector<Block *> idle_segments() const;

    // Gives the segment as one free block.
    Block *add(const Segment &segment);
    // Takes a free block that is a whole segment.
    Segment remove(Block *block);

    // Cuts a block for use from one end of a free one.
    Block *take(Block *block, size_t bytes, End end);
    // Frees it, and joins it with its free neighbours.
    void give_back(Block *block);

  private:
    void list_as_free(Block *block);
    void unlist(Block *block);

    MemoryStats &stats_;
    // Sorted. Unlike a tree, it allocates nothing for each tensor.
    std::vector<Block *> free_;
};

} // namespace opdock_torch
