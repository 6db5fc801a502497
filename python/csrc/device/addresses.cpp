#include "device/addresses.h"

#include <map>
#include <mutex>

namespace opdock_torch {
namespace {

// Past what a process can map, so that a read from the host faults.
constexpr uintptr_t FIRST_ADDRESS = uintptr_t{1} << 61;
constexpr size_t PAGE_BYTES = 4096;

struct AddressRanges {
    struct Range {
        void *handle;
        size_t bytes;
    };

    std::mutex mutex;
    std::map<uintptr_t, Range> by_start;
    uintptr_t next_start = FIRST_ADDRESS;
};

// Never destroyed, since tensors are still freed while the process exits.
AddressRanges &address_ranges = *new AddressRanges;

} // namespace

uintptr_t assign_addresses(void *handle, size_t bytes) {
    const std::lock_guard lock(address_ranges.mutex);
    const uintptr_t start = address_ranges.next_start;
    // The gap keeps the end of one range from being the start of the next.
    address_ranges.next_start += (bytes / PAGE_BYTES + 1) * PAGE_BYTES;
    address_ranges.by_start[start] = {handle, bytes};
    return start;
}

void forget_addresses(uintptr_t start) {
    const std::lock_guard lock(address_ranges.mutex);
    address_ranges.by_start.erase(start);
}

AdapterAddress look_up_address(const void *pointer) {
    const auto address = reinterpret_cast<uintptr_t>(pointer);
    const AdapterAddress as_given{const_cast<void *>(pointer), 0};
    if (address < FIRST_ADDRESS) {
        return as_given;
    }
    const std::lock_guard lock(address_ranges.mutex);
    const auto after = address_ranges.by_start.upper_bound(address);
    if (after == address_ranges.by_start.begin()) {
        return as_given;
    }
    const auto &[start, range] = *std::prev(after);
    return address - start <= range.bytes ? AdapterAddress{range.handle, address - start} : as_given;
}

} // namespace opdock_torch
