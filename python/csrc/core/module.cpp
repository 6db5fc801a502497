#include "core/bindings.h"
#include "core/library.h"
#include "device/bind.h"

PYBIND11_MODULE(_C, module) {
    using namespace opdock_torch;
    module.def("open_library", opdock::load);
    bind_operator(module);
    bind_event(module);
    bind_metrics(module);
    bind_distributed(module);
    bind_device(module);
}
