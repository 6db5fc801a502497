// Chains, for opdock/device/_compile.
#include "core/bindings.h"
#include "fusion/chain.h"

#include <ATen/ScalarOps.h>
#include <c10/core/DeviceGuard.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

namespace opdock_torch {
namespace {

namespace py = pybind11;

// A tensor or a real number. Nothing for anything else, such as a symbolic size.
std::optional<c10::IValue> input_from(py::handle value) {
    if (py::detail::make_caster<at::Tensor> tensor; tensor.load(value, false)) {
        return static_cast<at::Tensor &>(tensor);
    }
    if (PyBool_Check(value.ptr())) {
        return value.ptr() == Py_True;
    }
    if (PyFloat_Check(value.ptr())) {
        return PyFloat_AS_DOUBLE(value.ptr());
    }
    if (!PyLong_Check(value.ptr())) {
        return std::nullopt;
    }
    int overflows = 0;
    const int64_t integer = PyLong_AsLongLongAndOverflow(value.ptr(), &overflows);
    return overflows ? std::nullopt : std::optional<c10::IValue>(integer);
}

c10::IValue constant_from(py::handle value) {
    if (value.is_none()) {
        return {};
    }
    if (const std::optional<c10::IValue> number = input_from(value)) {
        return *number;
    }
    if (py::isinstance<py::str>(value)) {
        return value.cast<std::string>();
    }
    if (py::isinstance<py::tuple>(value)) {
        return value.cast<std::vector<int64_t>>();
    }
    return value.cast<c10::ScalarType>();
}

PointwiseFormula formula_named(const std::string &name, const std::string &overload) {
    return pointwise_formula(c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload.c_str()));
}

// `links` gives the value for each argument that is not a constant.
Step make_step(Step::Kind kind, PointwiseFormula formula, const py::list &constants,
               const std::map<size_t, size_t> &links) {
    Step step{kind, std::move(formula), {}, {}};
    std::ranges::transform(constants, std::back_inserter(step.arguments), constant_from);
    for (const auto &[argument, value] : links) {
        step.links.push_back({argument, value});
    }
    return step;
}

std::optional<std::vector<at::Tensor>> run_chain(const Chain &chain, const py::tuple &given) {
    std::vector<c10::IValue> inputs;
    for (const py::handle value : given) {
        std::optional<c10::IValue> input = input_from(value);
        if (!input) {
            return std::nullopt;
        }
        inputs.push_back(std::move(*input));
    }
    const py::gil_scoped_release unlocked;
    return chain.run(std::move(inputs));
}

// A real tensor with the dtype, the number of dimensions and the kind of device of one that is being traced.
at::Tensor example_of(const at::Tensor &traced) {
    if (traced.is_cpu()) {
        return at::detail::scalar_tensor_static(7, traced.scalar_type(), c10::kCPU);
    }
    return new_tensor(at::DimVector(traced.dim(), 0), traced.scalar_type());
}

// What the step alone costs, or nothing if it declines such inputs.
std::optional<ChainCost> cost_of_step(const Step &step, const py::list &traced, const std::vector<int64_t> &order,
                                      c10::Device device) {
    const c10::DeviceGuard on_device(device);
    std::vector<c10::IValue> inputs;
    for (const py::handle value : traced) {
        const c10::IValue input = input_from(value).value();
        inputs.push_back(input.isTensor() ? example_of(input.toTensor()) : input);
    }
    return Chain("", {step}, {{0, order}}).cost(std::move(inputs));
}

} // namespace

void bind_fusion(py::module_ &parent) {
    using Links = std::map<size_t, size_t>;
    using Outputs = std::vector<std::pair<size_t, std::vector<int64_t>>>;
    py::module_ module = parent.def_submodule("fusion");
    module.attr("MAX_INSTRUCTIONS") = OPDOCK_MAX_INSTRUCTIONS;
    module.attr("MAX_INPUTS") = OPDOCK_MAX_INPUTS;
    module.attr("MAX_OUTPUTS") = OPDOCK_MAX_OUTPUTS;
    module.attr("MAX_SCALARS") = OPDOCK_MAX_SCALARS;
    module.def("has_primitives", has_primitives);
    module.def("has_formula", [](const std::string &name, const std::string &overload) {
        return static_cast<bool>(formula_named(name, overload));
    });

    py::enum_<Step::Kind>(module, "Kind")
        .value("POINTWISE", Step::Kind::Pointwise)
        .value("CONVERT", Step::Kind::Convert)
        .value("FILL", Step::Kind::Fill)
        .value("WRITE", Step::Kind::Write)
        .value("SUM", Step::Kind::Sum)
        .value("MAXIMUM", Step::Kind::Maximum)
        .value("MINIMUM", Step::Kind::Minimum);

    py::class_<ChainCost>(module, "Cost")
        .def_readonly("instructions", &ChainCost::instructions)
        .def_readonly("integers", &ChainCost::integers)
        .def_readonly("reals", &ChainCost::reals)
        .def_readonly("has_function", &ChainCost::has_function);

    py::class_<Step>(module, "Step")
        .def(py::init([](Step::Kind kind, const std::string &name, const std::string &overload,
                         const py::list &constants, const Links &links) {
            const bool has_row = kind == Step::Kind::Pointwise;
            return make_step(kind, has_row ? formula_named(name, overload) : nullptr, constants, links);
        }))
        .def("cost", torch::wrap_pybind_function(cost_of_step));

    py::class_<Chain>(module, "Chain")
        .def(py::init([](std::string name, std::vector<Step> steps, const Outputs &given) {
            std::vector<ChainOutput> outputs;
            for (const auto &[step, order] : given) {
                outputs.push_back({step, order});
            }
            return Chain(std::move(name), std::move(steps), std::move(outputs));
        }))
        .def("run", torch::wrap_pybind_function(run_chain));
}

} // namespace opdock_torch
