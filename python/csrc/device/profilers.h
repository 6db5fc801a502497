// Gives torch's two profilers the device's time.
#pragma once

namespace opdock_torch {

// For `torch.profiler`.
void install_kineto_profiler();

// For `torch.autograd.profiler.profile(use_device=...)`.
void install_legacy_profiler();

} // namespace opdock_torch
