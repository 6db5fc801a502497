// How torch finds the device's generators and pinned memory.
#pragma once

namespace opdock_torch {

void install_hooks();

} // namespace opdock_torch
