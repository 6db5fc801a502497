#include "device/adapter_kernel.h"

#include "core/arguments.h"
#include "core/context.h"
#include "core/tensor.h"
#include "device/generator.h"
#include "device/transfer.h"

#include <ATen/native/IndexingUtils.h>
#include <ATen/ops/empty_strided.h>

namespace opdock_torch {
namespace {

bool is_made_by_kernel(const opdock_argument_info &argument) { return argument.access == OPDOCK_ACCESS_NEW; }

// Python's numbers are doubles and longs, but beside floating-point data torch computes with them in its precision.
c10::ScalarType type_for_number(const at::Tensor &number, std::span<const c10::IValue> arguments) {
    bool beside_float = false;
    bool beside_double = false;
    for (const c10::IValue &value : arguments) {
        for_each_tensor(value, [&](const at::Tensor &tensor) {
            beside_float |= !tensor.is_cpu() && tensor.is_floating_point();
            beside_double |= !tensor.is_cpu() && tensor.scalar_type() == c10::kDouble;
        });
    }
    if (!beside_float || number.is_complex()) {
        return number.scalar_type();
    }
    return beside_double ? c10::kDouble : c10::kFloat;
}

// For what torch lets stay on the CPU, such as the 2 in `x * 2`.
at::Tensor upload_input(const at::Tensor &tensor, c10::Device device, std::span<const c10::IValue> arguments) {
    const bool is_number = tensor.unsafeGetTensorImpl()->is_wrapped_number();
    const c10::ScalarType type = is_number ? type_for_number(tensor, arguments) : tensor.scalar_type();
    return upload_without_waiting(tensor.to(type, /*non_blocking=*/false, /*copy=*/true), device);
}

at::Tensor broadcast_like(const at::Tensor &input, const at::Tensor &result) {
    return input.sizes() == result.sizes() ? input : input.expand(result.sizes());
}

at::Tensor allocate_like(const at::Tensor &shape, c10::Device device) {
    return at::empty_strided(shape.sizes(), shape.strides(), shape.options().device(device));
}

// Allocates a result that should look like `shape`, or resizes the argument that it is.
at::Tensor prepare_result(const Operator &op, std::span<const c10::IValue> arguments, size_t result,
                          const at::Tensor &shape, c10::Device device) {
    if (const std::optional<size_t> returned = argument_returned(op, result)) {
        const at::Tensor &out = arguments[*returned].toTensor();
        if (shape.defined() && out.sizes() != shape.sizes()) {
            reshape_in_place(out, shape.sizes(), shape.strides());
        }
        return out;
    }
    return shape.defined() ? allocate_like(shape, device) : at::Tensor();
}

// Such as `torch.sum(x, 0, out=x)`, where resizing the result would change the input.
bool resizes_an_input(const Operator &op, std::span<const c10::IValue> arguments, std::span<const Alias> aliases,
                      const Shapes &shapes) {
    for (const Alias &alias : aliases) {
        for (size_t result = 0; result < shapes.results.size(); ++result) {
            const at::Tensor &shape = shapes.results[result];
            if (argument_returned(op, result) == alias.written.argument && shape.defined() &&
                arguments[alias.written.argument].toTensor().sizes() != shape.sizes()) {
                return true;
            }
        }
    }
    return false;
}

// Such as `_foreach_add_([a, b], [b, a])`, whose second sum reads the result of the first.
bool reads_another_position(const Operator &op, std::span<const c10::IValue> arguments,
                            std::span<const Alias> aliases) {
    return is_foreach(op) && std::ranges::any_of(aliases, [&](const Alias &alias) {
               return !arguments[alias.input.argument].isList() || alias.input.item != alias.written.item;
           });
}

bool has_scalar_beyond_doubles(const c10::IValue &value) {
    if (!value.isList() || value.toList().elementType()->kind() != c10::TypeKind::NumberType) {
        return false;
    }
    return std::ranges::any_of(value.toListRef(), [](const c10::IValue &item) {
        return item.isComplexDouble() ||
               (item.isInt() && (item.toInt() > MAX_EXACT_INTEGER || item.toInt() < -MAX_EXACT_INTEGER));
    });
}

// Replaces each mask among the indices of `self[indices]` with the positions at which it is true.
void expand_masks(std::span<c10::IValue> arguments) {
    if (arguments.size() < 2 || !arguments[1].isOptionalTensorList()) {
        return;
    }
    const c10::List<std::optional<at::Tensor>> indices = arguments[1].toOptionalTensorList();
    c10::List<std::optional<at::Tensor>> expanded;
    for (const at::Tensor &index : at::native::expandTensors(arguments[0].toTensor(), indices)) {
        expanded.push_back(index.defined() ? std::optional(index) : std::nullopt);
    }
    arguments[1] = expanded;
}

// A kernel gets a `Tensor?[]` as two lists: the tensors that are there, and their positions.
c10::IValue without_gaps(const c10::IValue &list, int32_t type) {
    c10::List<at::Tensor> tensors;
    c10::List<int64_t> positions;
    for (size_t position = 0; position < list.toListRef().size(); ++position) {
        if (const at::Tensor tensor = tensor_or_none(list.toListRef()[position]); tensor.defined()) {
            tensors.push_back(tensor);
            positions.push_back(static_cast<int64_t>(position));
        }
    }
    return type == OPDOCK_TYPE_TENSOR_LIST ? c10::IValue(tensors) : positions;
}

} // namespace

std::vector<opdock_argument_info> arguments_declared_by(const opdock::Op &op) {
    std::vector<opdock_argument_info> declared;
    for (int64_t index = 0; index < op.info().argument_count; ++index) {
        declared.push_back(op.argument(index));
    }
    return declared;
}

AdapterKernel::AdapterKernel(const opdock::Op &op, KernelMapping mapping)
    : op_(op), mapping_(std::move(mapping)), declared_(arguments_declared_by(op)),
      makes_own_results_(std::ranges::any_of(declared_, is_made_by_kernel)),
      shapes_(/*depends_on_data=*/makes_own_results_ && !mapping_.broadcasts) {}

std::optional<std::string> AdapterKernel::run(const Operator &op, Stack &stack, c10::Device device) {
    const std::span<c10::IValue> arguments = arguments_of(op, stack);
    if (!are_plain_tensors(arguments)) {
        return NOT_PLAIN;
    }
    if (is_foreach(op) && std::ranges::any_of(arguments, has_scalar_beyond_doubles)) {
        return "one of its scalars is complex, or an integer that f64 cannot hold";
    }
    expand_masks(arguments);
    Aliasing aliasing = find_aliasing(op, arguments);
    Shapes shapes = shapes_.check_and_shape(op, arguments, aliasing.aliases);
    if (!shapes.left_to_host.empty()) {
        return shapes.left_to_host;
    }
    if (aliasing.overlaps || reads_another_position(op, arguments, aliasing.aliases) ||
        resizes_an_input(op, arguments, aliasing.aliases, shapes)) {
        return ORDER_MATTERS;
    }

    Call call{op, arguments, device, std::move(aliasing.aliases), std::move(shapes), {}};
    call.results.resize(call.shapes.results.size());
    if (call.shapes.list.isList()) {
        call.results[0] = map_tensors(call.shapes.list, [&](const at::Tensor &it) { return allocate_like(it, device); });
    } else if (!makes_own_results_) {
        for (size_t result = 0; result < call.results.size(); ++result) {
            call.results[result] = prepare_result(op, arguments, result, call.shapes.results[result], device);
        }
    }
    if (std::optional<std::string> declined = dispatch(call)) {
        return declined;
    }
    finish(op, stack, std::move(call.results));
    return std::nullopt;
}

std::optional<std::string> AdapterKernel::dispatch(Call &call) const {
    PackedArguments packed;
    for (size_t position = 0; position < declared_.size(); ++position) {
        packed.push(declared_[position].value_type, kernel_argument(call, position));
    }
    const Context context(call.device);
    const opdock_status status = context.dispatch(op_, packed.data());
    // In both cases nothing was written. Torch allows more than opdock does, such as more dimensions.
    if (status == OPDOCK_UNSUPPORTED || status == OPDOCK_INVALID_ARGUMENT) {
        return api().opdock_last_error();
    }
    check(status);

    for (size_t position = 0; position < declared_.size(); ++position) {
        const opdock_argument_info &declared = declared_[position];
        if (is_made_by_kernel(declared)) {
            const at::Tensor made = context.output(static_cast<int64_t>(position));
            TORCH_CHECK(made.defined() || (declared.flags & OPDOCK_ARGUMENT_OPTIONAL), "opdock: the kernel for ",
                        call.op.operator_name(), " succeeded without making '", declared.name, "'");
            call.results[mapping_.sources[position] - call.arguments.size()] = made;
        }
    }
    return std::nullopt;
}

c10::IValue AdapterKernel::kernel_argument(const Call &call, size_t position) const {
    const size_t source = mapping_.sources[position];
    if (source == call.arguments.size() + call.results.size()) {
        return static_cast<int64_t>(draw_seed(std::nullopt, call.device));
    }
    if (source >= call.arguments.size()) {
        return call.results[source - call.arguments.size()];
    }
    const c10::IValue &given = call.arguments[source];
    const c10::IValue value = given.isOptionalTensorList() ? without_gaps(given, declared_[position].value_type) : given;
    if (is_generator(call.op.schema().arguments()[source])) {
        return static_cast<int64_t>(draw_seed(value.toOptional<at::Generator>(), call.device));
    }
    if (declared_[position].access != OPDOCK_ACCESS_IN) {
        return value;
    }
    size_t items = 0;
    return map_tensors(value, [&](const at::Tensor &tensor) { return kernel_input(call, tensor, {source, items++}); });
}

at::Tensor AdapterKernel::kernel_input(const Call &call, const at::Tensor &tensor, TensorIndex index) const {
    at::Tensor input = tensor;
    if (tensor.is_cpu()) {
        input = upload_input(tensor, call.device, call.arguments);
    } else if (must_copy(call, index)) {
        input = queue_clone(tensor, call.device);
    }
    if (!mapping_.broadcasts) {
        return input;
    }
    if (!is_foreach(call.op)) {
        return broadcast_like(input, call.shapes.results[0]);
    }
    // A single tensor among the lists holds factors for all positions.
    const bool in_list = call.arguments[index.argument].isList();
    const c10::IValue &results = call.shapes.list.isList() ? call.shapes.list : call.arguments[0];
    return in_list ? broadcast_like(input, results.toListRef()[index.item].toTensor()) : input;
}

// Whether the call writes this input, and the kernel's schema does not allow that.
bool AdapterKernel::must_copy(const Call &call, TensorIndex input) const {
    const auto is_allowed = [&](size_t written) {
        return std::ranges::count(mapping_.allowed_aliases, std::pair(written, input.argument)) != 0;
    };
    // An in-place operator that is served by the kernel of its `out=` form.
    if (is_marked_written(call.op.schema().arguments()[input.argument]) && !is_allowed(input.argument)) {
        return true;
    }
    return std::ranges::any_of(
        call.aliases, [&](const Alias &alias) { return alias.input == input && !is_allowed(alias.written.argument); });
}

} // namespace opdock_torch
