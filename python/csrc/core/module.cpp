#include "core/bindings.h"
#include "core/library.h"

#include <torch/csrc/Exceptions.h>

PYBIND11_MODULE(_C, module) {
    using namespace opdock_torch;
    // For what the classes of opdock.hpp throw.
    pybind11::register_local_exception_translator([](std::exception_ptr thrown) {
        try {
            std::rethrow_exception(thrown);
        } catch (const opdock::Error &error) {
            try {
                throw_for_torch(error.status(), error.what());
            } catch (const c10::Error &) {
                torch::translate_exception_to_python(std::current_exception());
            }
        }
    });
    module.def("open_library", opdock::load);
    bind_operator(module);
    bind_event(module);
    bind_distributed(module);
    bind_metrics(module);
    bind_sync_batch_norm(module);
    bind_profile(module);
    bind_device(module);
    bind_lowering(module);
    bind_fusion(module);
}
