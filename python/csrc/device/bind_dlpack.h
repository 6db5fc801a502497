#pragma once

#include <pybind11/pybind11.h>

namespace opdock_torch {

void bind_dlpack(pybind11::module_ module);

} // namespace opdock_torch
