#include "device/adapter_kernel.h"

#include "core/context.h"
#include "core/tensor.h"
#include "device/generator.h"
#include "device/transfer.h"

#include <ATen/ops/empty_strided.h>

#include <bit>
#include <list>

namespace opdock_torch {
namespace {

// The `args` of a dispatch, and the descriptors that they point to.
class PackedArguments {
  public:
    void push(int32_t type, const c10::IValue &value) {
        const bool absent = value.isNone() || (value.isTensor() && !value.toTensor().defined());
        words_.push_back(absent ? 0 : slot_of(type, value));
        words_[0] += sizeof(uint64_t);
    }

    const void *data() const { return words_.data(); }

  private:
    template <class Item> static uint64_t keep(std::list<Item> &items, Item item) {
        return reinterpret_cast<uint64_t>(&items.emplace_back(std::move(item)));
    }

    uint64_t slot_of(int32_t type, const c10::IValue &value) {
        switch (type) {
        case OPDOCK_TYPE_I64:
            return value.isBool() ? value.toBool() : value.toInt();
        case OPDOCK_TYPE_F64:
            return std::bit_cast<uint64_t>(value.toDouble());
        case OPDOCK_TYPE_TENSOR:
            return keep(tensors_, describe(value.toTensor()));
        case OPDOCK_TYPE_SCALAR:
            return keep(scalars_, scalar_of(value.toScalar()));
        case OPDOCK_TYPE_STRING:
            return reinterpret_cast<uint64_t>(value.toStringRef().c_str());
        case OPDOCK_TYPE_TENSOR_LIST:
            return list_of(OPDOCK_TYPE_TENSOR, value);
        default:
            return list_of(type == OPDOCK_TYPE_I64_LIST ? OPDOCK_TYPE_I64 : OPDOCK_TYPE_F64, value);
        }
    }

    uint64_t list_of(int32_t item_type, const c10::IValue &value) {
        std::vector<uint64_t> &items = list_items_.emplace_back();
        for (const c10::IValue &item : value.toListRef()) {
            items.push_back(slot_of(item_type, item));
        }
        return keep(lists_, {sizeof(opdock_list), static_cast<int64_t>(items.size()), items.data()});
    }

    static opdock_scalar scalar_of(const c10::Scalar &value) {
        auto scalar = sized<opdock_scalar>();
        if (value.isIntegral(true)) {
            scalar.kind = value.isBoolean() ? OPDOCK_SCALAR_BOOL : OPDOCK_SCALAR_INTEGER;
            scalar.integer = value.toLong();
        } else {
            scalar.kind = value.isComplex() ? OPDOCK_SCALAR_COMPLEX : OPDOCK_SCALAR_REAL;
            scalar.real = value.toComplexDouble().real();
            scalar.imaginary = value.toComplexDouble().imag();
        }
        return scalar;
    }

    std::vector<uint64_t> words_{sizeof(uint64_t)};
    std::list<opdock_tensor> tensors_;
    std::list<opdock_scalar> scalars_;
    std::list<opdock_list> lists_;
    std::list<std::vector<uint64_t>> list_items_;
};

bool can_be_described(std::span<const c10::IValue> arguments) {
    bool plain = true;
    for (const c10::IValue &value : arguments) {
        for_each_tensor(value, [&](const at::Tensor &tensor) {
            plain &= tensor.layout() == c10::kStrided && !tensor.is_conj() && !tensor.is_neg() &&
                     try_dtype_of(tensor.scalar_type());
        });
    }
    return plain;
}

// Python's numbers are doubles and longs, but beside floating-point data torch computes with them in its precision.
std::optional<c10::ScalarType> type_for_numbers(std::span<const c10::IValue> arguments) {
    std::optional<c10::ScalarType> type;
    for (const c10::IValue &value : arguments) {
        for_each_tensor(value, [&](const at::Tensor &tensor) {
            if (!tensor.is_cpu() && tensor.is_floating_point() && type != c10::kDouble) {
                type = tensor.scalar_type() == c10::kDouble ? c10::kDouble : c10::kFloat;
            }
        });
    }
    return type;
}

// Uploads what torch lets stay on the CPU, such as the 2 in `x * 2`.
at::Tensor on_device(const at::Tensor &tensor, c10::Device device, std::span<const c10::IValue> arguments) {
    if (!tensor.is_cpu()) {
        return tensor;
    }
    const bool is_number = tensor.unsafeGetTensorImpl()->is_wrapped_number() && !tensor.is_complex();
    const auto type = (is_number ? type_for_numbers(arguments) : std::nullopt).value_or(tensor.scalar_type());
    return upload_without_waiting(tensor.to(type, /*non_blocking=*/false, /*copy=*/true), device);
}

// The argument that a result is, as with in-place and `out=` operators.
const c10::IValue *argument_returned(const Operator &op, std::span<const c10::IValue> arguments, size_t result) {
    const c10::AliasInfo *alias = op.schema().returns()[result].alias_info();
    for (size_t index = 0; alias && index < arguments.size(); ++index) {
        const c10::AliasInfo *candidate = op.schema().arguments()[index].alias_info();
        if (candidate && *candidate == *alias) {
            return &arguments[index];
        }
    }
    return nullptr;
}

// The tensor for a result that should look like `shape`.
at::Tensor prepare_result(const c10::IValue *argument, const at::Tensor &shape, c10::Device device) {
    if (!argument) {
        return shape.defined() ? at::empty_strided(shape.sizes(), shape.strides(), shape.options().device(device))
                               : at::Tensor();
    }
    if (shape.defined() && argument->toTensor().sizes() != shape.sizes()) {
        reshape_in_place(argument->toTensor(), shape.sizes(), shape.strides());
    }
    return argument->toTensor();
}

} // namespace

AdapterKernel::AdapterKernel(const opdock_op *op, const std::vector<size_t> &sources) : op_(op) {
    for (const size_t source : sources) {
        auto info = sized<opdock_argument_info>();
        check(api().opdock_op_argument_describe(op, static_cast<int64_t>(slots_.size()), &info));
        makes_own_results_ |= info.access == OPDOCK_ACCESS_NEW;
        slots_.push_back({source, info});
    }
}

std::optional<std::string> AdapterKernel::run(const Operator &op, Stack &stack, c10::Device device) {
    const std::span<const c10::IValue> arguments = arguments_of(op, stack);
    if (!can_be_described(arguments)) {
        return "a tensor is sparse, lazily conjugated or negated, or of a dtype that adapters cannot be given";
    }
    std::vector<at::Tensor> shapes(op.schema().returns().size());
    if (!makes_own_results_ && !shapes.empty()) {
        try {
            shapes = shapes_(op, arguments);
        } catch (const std::exception &error) {
            // If the call is wrong, the CPU kernel says so in the words that users know.
            const std::string_view message = error.what();
            return c10::str("torch's meta kernel could not shape the result: ", message.substr(0, message.find('\n')));
        }
    }
    std::vector<c10::IValue> results;
    for (size_t index = 0; index < shapes.size(); ++index) {
        results.emplace_back(prepare_result(argument_returned(op, arguments, index), shapes[index], device));
    }

    const bool broadcasts = op.hasTag(at::Tag::pointwise) && !shapes.empty() && shapes[0].defined();
    const auto prepare_input = [&](const at::Tensor &tensor) {
        const at::Tensor input = on_device(tensor, device, arguments);
        return broadcasts && input.sizes() != shapes[0].sizes() ? input.expand(shapes[0].sizes()) : input;
    };
    std::vector<c10::IValue> values;
    PackedArguments packed;
    for (const auto &[source, info] : slots_) {
        if (source >= arguments.size()) {
            values.push_back(results[source - arguments.size()]);
        } else if (is_generator(op.schema().arguments()[source])) {
            values.emplace_back(static_cast<int64_t>(draw_seed(arguments[source].toOptional<at::Generator>(), device)));
        } else {
            values.push_back(info.access == OPDOCK_ACCESS_IN ? map_tensors(arguments[source], prepare_input)
                                                             : arguments[source]);
        }
        packed.push(info.value_type, values.back());
    }

    const Context context(device);
    const opdock_status status = api().opdock_dispatch(op_, context, packed.data());
    // Either way nothing was written, and torch allows more than opdock does: more dimensions, more overlap.
    if (status == OPDOCK_UNSUPPORTED || status == OPDOCK_INVALID_ARGUMENT) {
        return api().opdock_last_error();
    }
    check(status);
    for (size_t index = 0; index < slots_.size(); ++index) {
        if (const auto &[source, info] = slots_[index]; info.access == OPDOCK_ACCESS_NEW) {
            const at::Tensor made = context.output(static_cast<int64_t>(index));
            TORCH_CHECK(made.defined() || (info.flags & OPDOCK_ARGUMENT_OPTIONAL), "opdock: the kernel for ",
                        op.operator_name(), " succeeded without making '", info.name, "'");
            results[source - arguments.size()] = made;
        }
    }
    finish(op, stack, std::move(results));
    return std::nullopt;
}

} // namespace opdock_torch
