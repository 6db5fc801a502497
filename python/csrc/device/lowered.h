// The middle of the route: operators that are computed with the adapter's primitives. ../lowering has the rows.
#pragma once

#include "device/call.h"

#include <functional>
#include <set>
#include <string>

namespace opdock_torch {

// Replaces the arguments on the stack with the results, or declines. It runs below autograd, with the call's device as
// the current one. Its tensors are dense and hold their values; those on the CPU have no dimensions, or are indices.
using Lowering = std::function<void(const Operator &op, Stack &stack)>;

struct Declined {
    std::string reason;
};

// Leaves the call to the next lowering, or to the host. Decline before writing to any argument.
[[noreturn]] inline void decline(std::string reason) { throw Declined{std::move(reason)}; }

// Declines a call that looks invalid. Torch's CPU kernel then raises its own error, even if fallback is forbidden.
inline void require(bool condition) {
    if (!condition) {
        decline("the primitives do not take these arguments");
    }
}

// Whether the adapter has all five, so that lowerings are in use.
bool has_primitives();

// An operator's lowerings are tried in the order of these calls, which all come before `enable_lowerings`.
void add_lowering(const Operator &op, Lowering lowering);
bool has_lowering(const Operator &op);

// Gives the names of the operators that must now be sent to `run_operator`. `routed` are those that already are.
// Torch keeps computing the composite forms of a family in `claimed`, so that they reach the form that the adapter
// has a kernel for, or that is forced to the host.
std::vector<std::string> enable_lowerings(const std::set<std::string> &routed, const std::set<std::string> &claimed);

// Tries each of the operator's lowerings, and declines if all do.
void run_lowerings(const Operator &op, Stack &stack);

// Runs a call of an operator that has a lowering, or gives the reason why it must go to the host.
// Every lowered call comes through here.
std::optional<std::string> run_lowered(const Operator &op, Stack &stack, c10::Device device);

} // namespace opdock_torch
