// Runs an operator that the adapter lacks with torch's CPU kernel, and keeps count.
#pragma once

#include "device/call.h"

#include <map>
#include <string>

namespace opdock_torch {

struct FallbackCount {
    uint64_t calls = 0;
    double seconds = 0;
    // Of the latest call.
    std::string reason;
};

// For a stack that holds only the arguments, all on the host.
void call_on_cpu(const Operator &op, Stack &stack);

void run_on_host(const Operator &op, Stack &stack, c10::Device device, const std::string &reason);

std::map<std::string, FallbackCount> fallback_counts();

} // namespace opdock_torch
