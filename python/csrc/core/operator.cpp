// Calls any opdock operator from Python, by its schema.
#include "core/bindings.h"
#include "core/context.h"
#include "core/group_owner.h"
#include "core/tensor.h"

#include <pybind11/stl.h>
#include <torch/csrc/autograd/python_variable.h>

#include <bit>
#include <forward_list>

namespace opdock_torch {
namespace {

namespace py = pybind11;

// One call's slots, and everything that they point to.
class Call {
  public:
    void set(size_t index, const opdock_argument_info &argument, py::handle value) {
        uint64_t &slot = slots_[1 + index];
        switch (argument.value_type) {
        case OPDOCK_TYPE_I64:
            slot = value.cast<int64_t>();
            break;
        case OPDOCK_TYPE_F64:
            slot = std::bit_cast<uint64_t>(value.cast<double>());
            break;
        case OPDOCK_TYPE_TENSOR:
            slot = std::bit_cast<uint64_t>(borrow(argument, value));
            break;
        case OPDOCK_TYPE_TENSOR_LIST: {
            std::vector<int64_t> items;
            for (py::handle item : value) {
                items.push_back(std::bit_cast<int64_t>(borrow(argument, item)));
            }
            slot = keep(std::move(items));
            break;
        }
        case OPDOCK_TYPE_I64_LIST:
            slot = keep(value.cast<std::vector<int64_t>>());
            break;
        case OPDOCK_TYPE_GROUP:
            group_owner_ = value.cast<GroupOwner *>();
            group_slot_ = &slot;
            break;
        default:
            TORCH_CHECK_TYPE(false, "opdock: the type of ", argument.name, " cannot be passed from Python");
        }
    }

    c10::Device device() const { return device_.value_or(c10::kCPU); }

    void dispatch(const opdock::Op &op, const Context &context) {
        slots_[0] = op.info().args_size;
        if (!group_owner_) {
            return check(api().opdock_dispatch(op.get(), context, slots_));
        }
        group_owner_->with_group(device(), [&](opdock_group *group) {
            *group_slot_ = std::bit_cast<uint64_t>(group);
            check(api().opdock_dispatch(op.get(), context, slots_));
        });
    }

  private:
    const opdock_tensor *borrow(const opdock_argument_info &argument, py::handle value) {
        TORCH_CHECK_TYPE(THPVariable_Check(value.ptr()), "opdock: ", argument.name, ": expected a tensor, got ",
                         Py_TYPE(value.ptr())->tp_name);
        const at::Tensor &tensor = THPVariable_Unpack(value.ptr());
        if (!(argument.flags & OPDOCK_ARGUMENT_HOST)) {
            device_ = device_.value_or(tensor.device());
            TORCH_CHECK(tensor.device() == *device_, "opdock: expected all tensors on ", *device_, ", but ",
                        argument.name, " is on ", tensor.device());
        }
        return &tensors_.emplace_front(tensor, describe(tensor)).second;
    }

    uint64_t keep(std::vector<int64_t> items) {
        auto &[kept, list] = lists_.emplace_front(std::move(items), sized<opdock_list>());
        list.count = static_cast<int64_t>(kept.size());
        list.items = kept.data();
        return std::bit_cast<uint64_t>(&list);
    }

    uint64_t slots_[1 + OPDOCK_MAX_ARGUMENTS] = {};
    std::optional<c10::Device> device_;
    GroupOwner *group_owner_ = nullptr;
    uint64_t *group_slot_ = nullptr;
    std::forward_list<std::pair<at::Tensor, opdock_tensor>> tensors_;
    std::forward_list<std::pair<std::vector<int64_t>, opdock_list>> lists_;
};

class Operator {
  public:
    explicit Operator(const std::string &name) : op_(name) {
        for (int64_t index = 0; index < op_.info().argument_count; index++) {
            arguments_.push_back(op_.argument(index));
            names_.emplace_back(arguments_.back().name);
        }
    }

    // An argument that is missing or None is 0. Gives the `new` tensors.
    py::list operator()(const py::kwargs &values) const {
        Call call;
        size_t known = 0;
        for (size_t index = 0; index < arguments_.size(); index++) {
            const py::handle value = PyDict_GetItem(values.ptr(), names_[index].ptr());
            known += static_cast<bool>(value);
            if (value && !value.is_none()) {
                call.set(index, arguments_[index], value);
            }
        }
        TORCH_CHECK_TYPE(known == values.size(), "opdock: an argument is not among those of ", op_.info().schema);
        const Context context(call.device());
        {
            const py::gil_scoped_release unlocked;
            call.dispatch(op_, context);
        }
        py::list made;
        for (size_t index = 0; index < arguments_.size(); index++) {
            if (arguments_[index].access == OPDOCK_ACCESS_NEW) {
                made.append(py::reinterpret_steal<py::object>(THPVariable_Wrap(context.output(index))));
            }
        }
        return made;
    }

  private:
    opdock::Op op_;
    std::vector<opdock_argument_info> arguments_;
    std::vector<py::str> names_;
};

} // namespace

void bind_operator(py::module_ &module) {
    py::class_<GroupOwner, std::shared_ptr<GroupOwner>>(module, "GroupOwner");
    py::class_<Operator>(module, "Operator")
        .def(py::init<const std::string &>())
        .def("__call__", &Operator::operator());
}

} // namespace opdock_torch
