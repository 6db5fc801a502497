// The parts of the module `opdock._C`.
#pragma once

#include <pybind11/pybind11.h>

namespace opdock_torch {

using Unlocked = pybind11::call_guard<pybind11::gil_scoped_release>;

void bind_operator(pybind11::module_ &module);
void bind_event(pybind11::module_ &module);
void bind_distributed(pybind11::module_ &module);
void bind_metrics(pybind11::module_ &module);
void bind_sync_batch_norm(pybind11::module_ &module);
void bind_profile(pybind11::module_ &module);
void bind_device(pybind11::module_ &module);
void bind_lowering(pybind11::module_ &module);
void bind_fusion(pybind11::module_ &module);

} // namespace opdock_torch
