#include "device/reference_kernel.h"

#include "core/tensor.h"
#include "device/fallback.h"

#include <ATen/ops/from_blob.h>

#include <bit>
#include <cmath>

namespace opdock_torch {
namespace {

template <class Item> std::span<const Item> items_in(uint64_t slot) {
    const auto &list = *reinterpret_cast<const opdock_list *>(slot);
    return {static_cast<const Item *>(list.items), static_cast<size_t>(list.count)};
}

at::Tensor tensor_in(uint64_t slot) {
    const auto &tensor = *reinterpret_cast<const opdock_tensor *>(slot);
    const c10::IntArrayRef sizes(tensor.shape, tensor.ndim), strides(tensor.strides, tensor.ndim);
    void *first = static_cast<char *>(tensor.data) + tensor.byte_offset;
    return at::from_blob(first, sizes, strides, at::dtype(scalar_type_of(tensor.dtype)));
}

c10::IValue scalar_in(uint64_t slot) {
    const auto &scalar = *reinterpret_cast<const opdock_scalar *>(slot);
    switch (scalar.kind) {
    case OPDOCK_SCALAR_INTEGER:
        return scalar.integer;
    case OPDOCK_SCALAR_BOOL:
        return scalar.integer != 0;
    case OPDOCK_SCALAR_REAL:
        return scalar.real;
    default:
        return c10::complex<double>(scalar.real, scalar.imaginary);
    }
}

c10::TypePtr unless_none(const c10::TypePtr &type) {
    const auto optional = type->cast<c10::OptionalType>();
    return optional ? optional->getElementType() : type;
}

bool is_exact_integer(double real) { return std::abs(real) <= MAX_EXACT_INTEGER && real == std::trunc(real); }

// The reverse of `PackedArguments::push`. `wanted` is torch's type.
c10::IValue value_in(uint64_t slot, int32_t type, const c10::TypePtr &wanted) {
    if (type == OPDOCK_TYPE_I64) {
        return wanted->kind() == c10::TypeKind::BoolType ? c10::IValue(slot != 0) : static_cast<int64_t>(slot);
    }
    if (type == OPDOCK_TYPE_F64) {
        const double real = std::bit_cast<double>(slot);
        // An item of a `Scalar[]`, which integer tensors accept only as an integer.
        const bool is_integer = wanted->kind() == c10::TypeKind::NumberType && is_exact_integer(real);
        return is_integer ? c10::IValue(static_cast<int64_t>(real)) : real;
    }
    if (slot == 0) {
        return wanted->kind() == c10::TypeKind::TensorType ? at::Tensor() : c10::IValue();
    }
    switch (type) {
    case OPDOCK_TYPE_TENSOR:
        return tensor_in(slot);
    case OPDOCK_TYPE_SCALAR:
        return scalar_in(slot);
    case OPDOCK_TYPE_STRING:
        return std::string(reinterpret_cast<const char *>(slot));
    default:
        const c10::TypePtr item = unless_none(wanted)->containedType(0);
        const int32_t item_type = type == OPDOCK_TYPE_TENSOR_LIST ? OPDOCK_TYPE_TENSOR
                                  : type == OPDOCK_TYPE_I64_LIST  ? OPDOCK_TYPE_I64
                                                                  : OPDOCK_TYPE_F64;
        c10::impl::GenericList list(item);
        for (const uint64_t item_slot : items_in<uint64_t>(slot)) {
            list.push_back(value_in(item_slot, item_type, item));
        }
        return list;
    }
}

// A `Tensor?[]`, from its tensors and their positions.
c10::IValue with_gaps(const c10::IValue &tensors, std::span<const int64_t> positions) {
    c10::List<std::optional<at::Tensor>> list;
    for (size_t item = 0; item < positions.size(); ++item) {
        list.resize(positions[item]);
        list.push_back(tensors.toListRef()[item].toTensor());
    }
    return list;
}

class ReferenceKernel {
  public:
    ReferenceKernel(const Operator &op, const opdock::Op &kernel, std::vector<size_t> sources)
        : op_(op), declared_(arguments_declared_by(kernel)), sources_(std::move(sources)) {}

    void operator()(const opdock_call &call, const void *args) const {
        const uint64_t *slots = static_cast<const uint64_t *>(args) + 1;
        const BelowAutograd below_autograd;
        try {
            Stack stack = arguments_in(slots);
            call_on_cpu(op_, stack);
            deliver(call, slots, stack);
        } catch (const c10::Error &error) {
            // Declined, so that the call is reported as not compared, or else raises its error by torch's own route.
            throw opdock::Error(OPDOCK_UNSUPPORTED, message_of(error));
        }
    }

  private:
    Stack arguments_in(const uint64_t *slots) const {
        const std::vector<c10::Argument> &wanted = op_.schema().arguments();
        Stack stack(wanted.size());
        const std::optional<int> dtype = op_.schema().argumentIndexWithName("dtype");
        for (size_t position = 0; position < declared_.size(); ++position) {
            const size_t source = sources_[position];
            const uint64_t slot = slots[position];
            if (source < wanted.size()) {
                c10::IValue &value = stack[source];
                value = value.isOptionalTensorList() ? with_gaps(value, items_in<int64_t>(slot))
                                                     : value_in(slot, declared_[position].value_type, wanted[source].type());
            }
            // The kernel's schema leaves out `dtype`, which its first result shows.
            const bool is_result = declared_[position].access == OPDOCK_ACCESS_OUT && slot != 0;
            if (dtype && is_result && declared_[position].value_type == OPDOCK_TYPE_TENSOR && stack[*dtype].isNone()) {
                stack[*dtype] = tensor_in(slot).scalar_type();
            }
        }
        return stack;
    }

    void deliver(const opdock_call &call, const uint64_t *slots, const Stack &results) const {
        const size_t argument_count = op_.schema().arguments().size();
        for (size_t position = 0; position < declared_.size(); ++position) {
            if (sources_[position] < argument_count) {
                continue;
            }
            size_t item = 0;
            const uint64_t slot = slots[position];
            for_each_tensor(results[sources_[position] - argument_count], [&](const at::Tensor &result) {
                if (declared_[position].access == OPDOCK_ACCESS_NEW) {
                    allocate_like(call, position, result).copy_(result);
                } else if (declared_[position].value_type == OPDOCK_TYPE_TENSOR_LIST) {
                    tensor_in(items_in<uint64_t>(slot)[item++]).copy_(result);
                } else if (slot != 0) {
                    tensor_in(slot).copy_(result);
                }
            });
        }
    }

    static at::Tensor allocate_like(const opdock_call &call, size_t position, const at::Tensor &result) {
        int64_t strides[OPDOCK_MAX_DIMS];
        opdock_tensor made;
        check(call.host->output_allocate(call.context, static_cast<int64_t>(position), dtype_of(result.scalar_type()),
                                         static_cast<int32_t>(result.dim()), result.sizes().data(), strides, &made));
        return tensor_in(reinterpret_cast<uint64_t>(&made));
    }

    Operator op_;
    std::vector<opdock_argument_info> declared_;
    std::vector<size_t> sources_;
};

} // namespace

void register_reference_kernel(const Operator &op, const opdock::Op &kernel, std::vector<size_t> sources) {
    const uint64_t args_size = sizeof(uint64_t) * (1 + sources.size());
    kernel.register_kernel("cpu", args_size, ReferenceKernel(op, kernel, std::move(sources)));
}

} // namespace opdock_torch
