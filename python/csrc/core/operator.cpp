// Calls an opdock operator from Python, by its schema.
#include "core/arguments.h"
#include "core/bindings.h"
#include "core/context.h"
#include "core/tensor.h"

#include <pybind11/complex.h>
#include <pybind11/stl.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

namespace opdock_torch {
namespace {

namespace py = pybind11;

// Converts the Python values of one call.
class ArgumentReader {
  public:
    // That of the call's tensors, once one has been read.
    std::optional<c10::Device> device;
    LazyOutputs lazy_outputs;

    c10::IValue read(py::handle value, const opdock_argument_info &argument) {
        if (!value || value.is_none()) {
            return {};
        }
        switch (argument.value_type) {
        case OPDOCK_TYPE_I64:
            return value.cast<int64_t>();
        case OPDOCK_TYPE_F64:
            return value.cast<double>();
        case OPDOCK_TYPE_I64_LIST:
            return value.cast<std::vector<int64_t>>();
        case OPDOCK_TYPE_F64_LIST:
            return value.cast<std::vector<double>>();
        case OPDOCK_TYPE_SCALAR:
            return read_scalar(value);
        case OPDOCK_TYPE_STRING:
            return read_string(value, argument);
        case OPDOCK_TYPE_TENSOR:
            return read_tensor(value, argument);
        case OPDOCK_TYPE_TENSOR_LIST: {
            c10::List<at::Tensor> tensors;
            for (const py::handle item : value) {
                tensors.push_back(read_tensor(item, argument));
            }
            return tensors;
        }
        default:
            TORCH_CHECK_TYPE(false, "opdock: the type of ", argument.name, " cannot be passed from Python");
        }
    }

  private:
    static c10::Scalar read_scalar(py::handle value) {
        if (PyBool_Check(value.ptr())) {
            return value.cast<bool>();
        }
        if (PyLong_Check(value.ptr())) {
            return value.cast<int64_t>();
        }
        if (PyComplex_Check(value.ptr())) {
            return c10::complex<double>(value.cast<std::complex<double>>());
        }
        return value.cast<double>();
    }

    static std::string read_string(py::handle value, const opdock_argument_info &argument) {
        std::string text = value.cast<std::string>();
        TORCH_CHECK_VALUE(text.find('\0') == std::string::npos, "opdock: ", argument.name, " has a NUL character");
        return text;
    }

    at::Tensor read_tensor(py::handle value, const opdock_argument_info &argument) {
        TORCH_CHECK_TYPE(THPVariable_Check(value.ptr()), "opdock: ", argument.name, ": expected a tensor, got ",
                         Py_TYPE(value.ptr())->tp_name);
        const at::Tensor &tensor = THPVariable_Unpack(value.ptr());
        if (!(argument.flags & OPDOCK_ARGUMENT_HOST)) {
            device = device.value_or(tensor.device());
            TORCH_CHECK_VALUE(tensor.device() == *device, "opdock: expected all tensors on ", *device, ", but ",
                              argument.name, " is on ", tensor.device());
        }
        return argument.access == OPDOCK_ACCESS_IN ? materialized(tensor) : lazy_outputs.writable(tensor);
    }
};

class KeywordOperator {
  public:
    explicit KeywordOperator(const std::string &name) : op_(name) {
        for (int64_t index = 0; index < op_.info().argument_count; index++) {
            arguments_.push_back(op_.argument(index));
            names_.emplace_back(arguments_.back().name);
        }
    }

    // An argument that is missing or None is 0. Gives the `new` tensors.
    py::list operator()(const py::kwargs &values) const { return call({}, values); }

    // For a call that may have no tensor to show the device.
    py::list call_on(c10::Device device, const py::kwargs &values) const { return call(device, values); }

  private:
    py::list call(std::optional<c10::Device> device, const py::kwargs &values) const {
        PackedArguments packed;
        ArgumentReader reader;
        reader.device = device;
        size_t known = 0;
        for (size_t index = 0; index < arguments_.size(); index++) {
            const py::handle value = PyDict_GetItem(values.ptr(), names_[index].ptr());
            if (value) {
                known++;
            }
            packed.push(arguments_[index].value_type, reader.read(value, arguments_[index]));
        }
        TORCH_CHECK_TYPE(known == values.size(), "opdock: an argument is not among those of ", op_.info().schema);
        const Context context(reader.device.value_or(c10::kCPU));
        {
            const py::gil_scoped_release unlocked;
            check(context.dispatch(op_, packed.data()));
            reader.lazy_outputs.write_back();
        }
        py::list made;
        for (size_t index = 0; index < arguments_.size(); index++) {
            if (arguments_[index].access == OPDOCK_ACCESS_NEW) {
                made.append(py::reinterpret_steal<py::object>(THPVariable_Wrap(context.output(index))));
            }
        }
        return made;
    }

    opdock::Op op_;
    std::vector<opdock_argument_info> arguments_;
    std::vector<py::str> names_;
};

} // namespace

void bind_operator(py::module_ &module) {
    py::class_<KeywordOperator>(module, "Operator")
        .def(py::init<const std::string &>())
        .def("__call__", &KeywordOperator::operator())
        .def("call_on", &KeywordOperator::call_on);
}

} // namespace opdock_torch
