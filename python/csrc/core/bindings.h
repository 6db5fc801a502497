// The parts of the module `opdock._C`.
#pragma once

#include <pybind11/pybind11.h>

namespace opdock_torch {

void bind_operator(pybind11::module_ &module);
void bind_event(pybind11::module_ &module);
void bind_metrics(pybind11::module_ &module);
void bind_distributed(pybind11::module_ &module);

} // namespace opdock_torch
