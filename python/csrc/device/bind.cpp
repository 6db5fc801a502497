// What opdock/device calls.
#include "core/bindings.h"
#include "device/bind_debug.h"
#include "device/bind_dlpack.h"
#include "device/fallback.h"
#include "device/generator.h"
#include "device/hooks.h"
#include "device/host_memory.h"
#include "device/kernels.h"
#include "device/memory.h"
#include "device/profilers.h"
#include "device/reference_kernel.h"
#include "device/runtime.h"
#include "device/switches.h"

#include <ATen/ops/empty.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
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
        adapters.append(py::make_tuple(info.name, info.note, info.abi_minor));
    }
    return adapters;
}

// With those of `kind`, if its adapter is loaded on demand.
py::list list_devices(const std::string &kind) {
    const opdock_device *first = nullptr;
    api().opdock_device_find(kind.c_str(), &first);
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
        const bool on_device = route.route == OPDOCK_ROUTE_NATIVE || route.route == OPDOCK_ROUTE_COMPOSITE;
        operators.append(py::make_tuple(op.info().name, op.info().schema, list_arguments(op),
                                        route.route != OPDOCK_ROUTE_NONE, route.reason, route.fallback_calls,
                                        route.fallback_seconds, on_device));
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

void install(const std::vector<std::string> &names, bool caches_memory) {
    install_runtime(names);
    install_allocator(caches_memory);
    install_pinned_allocator();
    install_hooks();
    install_kineto_profiler();
    install_legacy_profiler();
}

uint64_t features_of(const std::string &device) { return opdock::Device(device).info().features; }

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
        OPDOCK_TORCH_KERNEL(can_set_data),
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

Operator operator_named(const std::string &name) {
    const c10::OperatorName parts = torch::jit::parseName(name);
    return c10::Dispatcher::singleton().findSchemaOrThrow(parts.name.c_str(), parts.overload_name.c_str());
}

void take_over_named(const std::string &name, const std::string &kernel, const std::vector<size_t> &sources,
                     const std::vector<std::pair<size_t, size_t>> &allowed_aliases, bool broadcasts) {
    take_over(operator_named(name), opdock::Op(kernel), {sources, allowed_aliases, broadcasts});
}

void give_reference_kernel(const std::string &name, const std::vector<size_t> &sources) {
    register_reference_kernel(operator_named(name), opdock::Op(name), sources);
}

void run_named_through_functional(const std::string &name, const std::string &functional) {
    run_through_functional(operator_named(name), operator_named(functional));
}

void force_named_to_host(const std::string &name) { force_to_host(operator_named(name)); }

void forbid_fallback(const std::string &patterns) {
    check(api().opdock_debug_set(OPDOCK_DEBUG_FORBID_FALLBACK, patterns.c_str()));
}

template <int32_t WHICH> std::vector<std::string> switched_on_among(std::vector<std::string> names) {
    std::erase_if(names, [](const std::string &name) { return !is_switched_on(WHICH, name); });
    return names;
}

// In C++, so that autograd's thread is left with no Python object to release: it could not while Python exits.
void run_empty_backward() {
    const c10::InferenceMode no_inference(false);
    const c10::AutoGradMode with_gradients(true);
    const at::Tensor leaf = at::empty({0}, at::device(c10::kPrivateUse1)).requires_grad_();
    leaf.view({0}).backward(leaf.detach());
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
        .def("devices", list_devices, py::arg("kind") = "cpu")
        .def("features", features_of)
        .def("operators", list_operators)
        .def("fallbacks", list_fallbacks)
        .def("install", install)
        .def("register_kernels", register_kernels)
        .def("register_default_kernel", register_default_kernel)
        .def("take_over", take_over_named)
        .def("give_reference_kernel", give_reference_kernel)
        .def("compared_among", switched_on_among<OPDOCK_DEBUG_COMPARE>)
        .def("captured_among", switched_on_among<OPDOCK_DEBUG_CAPTURE>)
        .def("run_through_functional", run_named_through_functional)
        .def("forbid_fallback", forbid_fallback)
        .def("force_to_host", force_named_to_host)
        .def("forced_among", switched_on_among<OPDOCK_DEBUG_FORCE_FALLBACK>)
        .def("forbidden_among", switched_on_among<OPDOCK_DEBUG_FORBID_FALLBACK>)
        .def("run_empty_backward", run_empty_backward, py::call_guard<py::gil_scoped_release>())
        .def("default_generator", default_generator_object)
        .def("wait_count", wait_count)
        .def("in_forked_child", in_forked_child);
    bind_debug(module.attr("device"));
    bind_dlpack(module.attr("device"));
}

} // namespace opdock_torch
