#include "device/block_pool.h"

#include <algorithm>
#include <iterator>
#include <memory>
#include <tuple>

namespace opdock_torch {
namespace {

bool is_better_fit(const Block *first, const Block *second) {
    return std::tie(first->bytes, first->segment->serial, first->offset) <
           std::tie(second->bytes, second->segment->serial, second->offset);
}

// Leaves `block` with its first `bytes`, and gives the rest.
Block *split_block(Block *block, size_t bytes) {
    Block *rest = new Block{block->segment, block->offset + bytes, block->bytes - bytes, block, block->after};
    if (rest->after) {
        rest->after->before = rest;
    }
    block->after = rest;
    block->bytes = bytes;
    return rest;
}

void join_with_next(Block *block) {
    const std::unique_ptr<Block> next(block->after);
    block->bytes += next->bytes;
    block->after = next->after;
    if (block->after) {
        block->after->before = block;
    }
}

} // namespace

std::span<Block *const> BlockPool::free_blocks_from(size_t bytes) const {
    return {std::ranges::lower_bound(free_, bytes, {}, &Block::bytes), free_.end()};
}

std::vector<Block *> BlockPool::idle_segments() const {
    std::vector<Block *> idle;
    std::copy_if(free_.rbegin(), free_.rend(), std::back_inserter(idle), std::mem_fn(&Block::is_whole_segment));
    return idle;
}

Block *BlockPool::add(const Segment &segment) {
    Block *block = new Block{new Segment(segment), 0, segment.bytes};
    list_as_free(block);
    in_all(stats_.segment).increase(1);
    in_all(stats_.reserved_bytes).increase(segment.bytes);
    return block;
}

Segment BlockPool::remove(Block *block) {
    unlist(block);
    const std::unique_ptr<Block> removed(block);
    const std::unique_ptr<Segment> segment(block->segment);
    in_all(stats_.segment).decrease(1);
    in_all(stats_.reserved_bytes).decrease(segment->bytes);
    return *segment;
}

Block *BlockPool::take(Block *block, size_t bytes, End end) {
    unlist(block);
    if (block->bytes == bytes) {
        return block;
    }
    if (end == End::Front) {
        list_as_free(split_block(block, bytes));
        return block;
    }
    Block *back = split_block(block, block->bytes - bytes);
    list_as_free(block);
    return back;
}

void BlockPool::give_back(Block *block) {
    if (block->after && block->after->is_free) {
        unlist(block->after);
        join_with_next(block);
    }
    if (block->before && block->before->is_free) {
        block = block->before;
        unlist(block);
        join_with_next(block);
    }
    list_as_free(block);
}

void BlockPool::list_as_free(Block *block) {
    free_.insert(std::ranges::lower_bound(free_, block, is_better_fit), block);
    block->is_free = true;
    if (!block->is_whole_segment()) {
        in_all(stats_.inactive_split).increase(1);
        in_all(stats_.inactive_split_bytes).increase(block->bytes);
    }
}

void BlockPool::unlist(Block *block) {
    free_.erase(std::ranges::lower_bound(free_, block, is_better_fit));
    block->is_free = false;
    if (!block->is_whole_segment()) {
        in_all(stats_.inactive_split).decrease(1);
        in_all(stats_.inactive_split_bytes).decrease(block->bytes);
    }
}

} // namespace opdock_torch
