// What opdock/device calls.
#include "core/bindings.h"
#include "device/fallback.h"
#include "device/generator.h"
#include "device/hooks.h"
#include "device/kernels.h"
#include "device/memory.h"
#include "device/runtime.h"

#include <pybind11/stl.h>
#include <torch/csrc/Generator.h>
#include <torch/library.h>

namespace opdock_torch {
namespace {

namespace py = pybind11;

int64_t count_from(opdock_status (*counter)(int64_t *)) {
    int64_t count = 0;
    check(counter(&count));
    return count;
}

std::string load_adapter(const std::string &path) { return opdock::load_adapter(path).name; }

py::list list_adapters() {
    py::list adapters;
    for (int64_t index = 0; index < count_from(api().opdock_adapter_count); ++index) {
        auto info = sized<opdock_adapter_info>();
        check(api().opdock_adapter_describe(index, &info));
        adapters.append(py::make_tuple(info.name, info.note));
    }
    return adapters;
}

py::list list_devices() {
    py::list devices;
    for (int64_t index = 0; index < count_from(api().opdock_device_count); ++index) {
        const opdock_device *device = nullptr;
        check(api().opdock_device_at(index, &device));
        const opdock_device_info info = opdock::Device(device).info();
        devices.append(py::make_tuple(info.name, info.kind, info.description, info.adapter));
    }
    return devices;
}

py::list list_arguments(const opdock::Op &op) {
    py::list arguments;
    for (int64_t index = 0; index < op.info().argument_count; ++index) {
        const opdock_argument_info info = op.argument(index);
        arguments.append(py::make_tuple(info.name, info.value_type, info.access,
                                        (info.flags & OPDOCK_ARGUMENT_OPTIONAL) != 0,
                                        (info.flags & OPDOCK_ARGUMENT_HOST) != 0));
    }
    return arguments;
}

py::list list_operators(const std::string &device) {
    py::list operators;
    for (int64_t index = 0; index < count_from(api().opdock_op_count); ++index) {
        const opdock_op *handle = nullptr;
        check(api().opdock_op_at(index, &handle));
        const opdock::Op op(handle);
        const opdock_route_info route = op.route(opdock::Device(device));
        operators.append(py::make_tuple(op.info().name, op.info().schema, list_arguments(op),
                                        route.route != OPDOCK_ROUTE_NONE, route.reason, route.fallback_calls,
                                        route.fallback_seconds));
    }
    return operators;
}

py::list list_fallbacks() {
    py::list fallbacks;
    for (const auto &[name, count] : fallback_counts()) {
        fallbacks.append(py::make_tuple(name, count.calls, count.seconds, count.reason));
    }
    return fallbacks;
}

void install(const std::vector<std::string> &names) {
    install_runtime(names);
    install_allocator();
    install_hooks();
}

torch::CppFunction kernel_named(const std::string &name) {
#define OPDOCK_TORCH_KERNEL(kernel) {#kernel, c10::BoxedKernel::makeFromFunction<&run_##kernel>()}
    const std::map<std::string, c10::BoxedKernel> kernels{
        {"fallthrough", c10::BoxedKernel::makeFallthrough()},
        OPDOCK_TORCH_KERNEL(operator),
        OPDOCK_TORCH_KERNEL(batch_norm),
        OPDOCK_TORCH_KERNEL(batch_norm_backward),
        OPDOCK_TORCH_KERNEL(metadata_only),
        OPDOCK_TORCH_KERNEL(sparse_metadata_only),
        OPDOCK_TORCH_KERNEL(empty),
        OPDOCK_TORCH_KERNEL(empty_strided),
        OPDOCK_TORCH_KERNEL(resize),
        OPDOCK_TORCH_KERNEL(set_storage),
        OPDOCK_TORCH_KERNEL(set_empty),
        OPDOCK_TORCH_KERNEL(record_stream),
        OPDOCK_TORCH_KERNEL(copy_from),
        OPDOCK_TORCH_KERNEL(item),
        OPDOCK_TORCH_KERNEL(in_lower_precision),
        OPDOCK_TORCH_KERNEL(in_float),
        OPDOCK_TORCH_KERNEL(in_widest_type),
    };
#undef OPDOCK_TORCH_KERNEL
    return torch::CppFunction::makeFromBoxedKernel(kernels.at(name));
}

// A registration lasts as long as its library, so none is ever destroyed.
torch::Library &new_library(const char *name_space, const std::string &key) {
    return *new torch::Library(torch::Library::IMPL, name_space, c10::parseDispatchKey(key), __FILE__, __LINE__);
}

void register_kernels(const std::string &key, const std::map<std::string, std::string> &kernels) {
    torch::Library &library = new_library("aten", key);
    for (const auto &[op, kernel] : kernels) {
        library.impl(op.c_str(), kernel_named(kernel));
    }
}

void register_default_kernel(const std::string &key, const std::string &kernel) {
    new_library("_", key).fallback(kernel_named(kernel));
}

void take_over_named(const std::string &name, const std::vector<size_t> &sources) {
    const opdock::Op kernel(name);
    const c10::OperatorName parts = torch::jit::parseName(name);
    take_over(c10::Dispatcher::singleton().findSchemaOrThrow(parts.name.c_str(), parts.overload_name.c_str()), kernel,
              sources);
}

py::object default_generator_object(int index) {
    const c10::Device device(c10::kPrivateUse1, static_cast<c10::DeviceIndex>(index));
    return py::reinterpret_steal<py::object>(THPGenerator_Wrap(default_generator(device)));
}

} // namespace

void bind_device(py::module_ &module) {
    module.def_submodule("device")
        .def("load_adapter", load_adapter)
        .def("adapters", list_adapters)
        .def("devices", list_devices)
        .def("operators", list_operators)
        .def("fallbacks", list_fallbacks)
        .def("install", install)
        .def("register_kernels", register_kernels)
        .def("register_default_kernel", register_default_kernel)
        .def("take_over", take_over_named)
        .def("forbid_fallback", forbid_fallback)
        .def("default_generator", default_generator_object)
        .def("in_forked_child", in_forked_child);
}

} // namespace opdock_torch
