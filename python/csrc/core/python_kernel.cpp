#include "core/python_kernel.h"

#include <torch/csrc/DynamicTypes.h>
#include <torch/csrc/jit/python/pybind_utils.h>

#include <span>

namespace opdock_torch {
namespace {

// On the stack a dtype, a layout and a memory format are plain integers.
pybind11::object python_value(const c10::Argument &argument, const c10::IValue &value) {
    const auto optional = argument.real_type()->cast<c10::OptionalType>();
    switch (value.isInt() ? (optional ? optional->getElementType() : argument.real_type())->kind()
                          : c10::TypeKind::AnyType) {
    case c10::TypeKind::ScalarTypeType:
        return pybind11::cast(value.toScalarType());
    case c10::TypeKind::MemoryFormatType:
        return pybind11::cast(value.toMemoryFormat());
    case c10::TypeKind::LayoutType:
        return pybind11::reinterpret_borrow<pybind11::object>(
            reinterpret_cast<PyObject *>(torch::getTHPLayout(value.toLayout())));
    default:
        return torch::jit::toPyObject(value);
    }
}

bool has_default_value(const c10::Argument &argument, const c10::IValue &value) {
    return argument.default_value() && !value.isTensor() && *argument.default_value() == value;
}

} // namespace

bool call_python_kernel(pybind11::handle function, const c10::FunctionSchema &schema, torch::jit::Stack &stack) {
    const std::vector<c10::Argument> &declared = schema.arguments();
    const std::span<const c10::IValue> values = std::span(stack).last(declared.size());
    const pybind11::gil_scoped_acquire locked;
    pybind11::list positional;
    pybind11::dict keywords;
    for (size_t index = 0; index < declared.size(); ++index) {
        if (!declared[index].kwarg_only()) {
            positional.append(python_value(declared[index], values[index]));
        } else if (!has_default_value(declared[index], values[index])) {
            keywords[declared[index].name().c_str()] = python_value(declared[index], values[index]);
        }
    }
    const pybind11::object result = function(*positional, **keywords);
    if (result.ptr() == Py_NotImplemented) {
        return false;
    }
    torch::jit::drop(stack, declared.size());
    const std::vector<c10::Argument> &returns = schema.returns();
    for (size_t index = 0; index < returns.size(); ++index) {
        const pybind11::object item = returns.size() == 1 ? result : result[pybind11::int_(index)];
        stack.push_back(torch::jit::toIValue(item, returns[index].real_type()));
    }
    return true;
}

} // namespace opdock_torch
