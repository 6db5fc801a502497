#include "core/library.h"

#include <pybind11/pybind11.h>

PYBIND11_MODULE(_C, module) {
    using namespace opdock_torch;
    module.def("open_library", open_library);
}
