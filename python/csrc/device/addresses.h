// Addresses for memory that the adapter gives as handles.
//
// Torch adds offsets to a storage's data pointer, and compares pointers. So each allocation of such an adapter gets a
// range of made-up addresses, at which nothing is mapped, and they turn back into a handle and an offset for each call.
#pragma once

#include "core/devices.h"

namespace opdock_torch {

// Gives the start of a range that no other allocation ever has.
uintptr_t assign_addresses(void *handle, size_t bytes);
void forget_addresses(uintptr_t start);

// A pointer outside every range is the adapter's own, such as one that came through DLPack.
AdapterAddress look_up_address(const void *pointer);

} // namespace opdock_torch
