// The device's random numbers, which come from a CPU generator of its own.
#pragma once

#include <ATen/core/Generator.h>

namespace opdock_torch {

at::Generator new_generator(c10::Device device);
const at::Generator &default_generator(c10::Device device);

// The CPU generator behind an operator's `generator` argument, which may be absent.
at::Generator host_generator(const std::optional<at::Generator> &generator, c10::Device device);

// Advances the generator, and gives a seed for an adapter's kernel.
uint64_t draw_seed(const std::optional<at::Generator> &generator, c10::Device device);

} // namespace opdock_torch
