#include "lowering/pointwise.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/TensorIterator.h>
#include <ATen/native/Resize.h>
#include <ATen/native/TypeProperties.h>

namespace opdock_torch {
namespace {

using Role = Terms::Role;

// The releases of torch that have named tensors pass their names too.
#if __has_include(<ATen/core/Dimname.h>)
#define NAMES_OF_DIMENSIONS , at::DimnameList
#else
#define NAMES_OF_DIMENSIONS
#endif

// Torch's broadcasting, overlap checks and choice of strides, with an allocation that skips the dispatcher.
struct ResultIterator final : at::TensorIteratorBase {
    const at::Tensor &maybe_get_output(int64_t index) override { return output(index); }

    void set_output_raw_strided(int64_t index, at::IntArrayRef sizes, at::IntArrayRef strides,
                                at::TensorOptions options NAMES_OF_DIMENSIONS) override {
        at::OperandInfo &result = operands_[index];
        std::vector<int64_t> of_format;
        if (options.memory_format_opt() == c10::MemoryFormat::ChannelsLast) {
            strides = of_format = c10::get_channels_last_strides_2d(sizes);
        }
        if (!result.tensor_base().defined()) {
            result.tensor(c10::MaybeOwned<at::TensorBase>::owned(new_tensor(sizes, result.target_dtype, strides)));
            result.current_dtype = result.target_dtype;
        } else if (result.will_resize && at::native::resize_output(result.tensor(), sizes) && !strides.empty()) {
            result.tensor().unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
        }
    }
};

Role role_of(const c10::Argument &argument) {
    const std::string &name = argument.name();
    if (argument.is_out()) {
        return Role::Out;
    }
    if (name == "condition" || name == "mask") {
        return Role::Mask;
    }
    const bool is_tensor = argument.type()->isSubtypeOf(*c10::OptionalType::ofTensor());
    const bool stands_for_tensor = name == "self" || name == "other" || name == "exponent" || name == "min" ||
                                   name == "max";
    return stands_for_tensor || (is_tensor && name != "value" && name != "buffer") ? Role::Operand : Role::Parameter;
}

unsigned trait_of(c10::ScalarType type) {
    if (type == c10::kBool) {
        return BOOLS;
    }
    return is_integer(type) ? INTEGERS : FLOATS;
}

struct Evaluate {
    Terms &terms;

    Expr operator()(Expr (*formula)(Terms &)) const { return formula(terms); }

    template <class... Exprs> Expr operator()(Expr (*formula)(Exprs...)) const {
        return [&]<size_t... INDEX>(std::index_sequence<INDEX...>) {
            // Braces fix the order, so that inputs are numbered as the arguments are.
            const Expr values[] = {terms[INDEX]...};
            return formula(values[INDEX]...);
        }(std::index_sequence_for<Exprs...>());
    }
};

// One overload of a row.
class PointwiseLowering {
  public:
    PointwiseLowering(const PointwiseRow &row, const Operator &op) : row_(row), written_(argument_returned(op, 0)) {
        std::ranges::transform(op.schema().arguments(), std::back_inserter(roles_), role_of);
    }

    void operator()(const Operator &, Stack &stack) const {
        const std::span<const c10::IValue> arguments = std::span(stack).last(roles_.size());
        Pass pass;
        const auto [value, type, inputs] = evaluate(pass, arguments);
        const at::Tensor out = written_ ? arguments[*written_].toTensor() : at::Tensor();
        if (out.defined()) {
            const bool has_numbers = std::ranges::any_of(arguments, &c10::IValue::isScalar);
            const bool is_strict = has(SAME_OUT) || (has(SAME_OUT_WITH_NUMBERS) && has_numbers);
            require(is_strict ? out.scalar_type() == type : c10::canCast(type, out.scalar_type()));
            require(at::has_internal_overlap(out) != at::MemOverlap::Yes);
        }
        at::Tensor result = pointwise_result(inputs, type, out);
        if (has(CONTIGUOUS) && !out.defined() && !result.is_contiguous()) {
            result.unsafeGetTensorImpl()->empty_tensor_restride(c10::MemoryFormat::Contiguous);
        }
        pass.store(result, result.scalar_type() == type ? value : value.cast(element_of(type)));
        pass.map();
        torch::jit::drop(stack, roles_.size());
        stack.emplace_back(std::move(result));
    }

    PointwiseValue evaluate(Pass &pass, std::span<const c10::IValue> arguments) const {
        const c10::ScalarType common = common_type(arguments);
        c10::SmallVector<at::Tensor, 4> inputs;
        for (size_t index = 0; index < roles_.size(); ++index) {
            if ((roles_[index] == Role::Operand || roles_[index] == Role::Mask) && arguments[index].isTensor()) {
                inputs.push_back(arguments[index].toTensor());
                require(!has(SAME_INPUTS) || roles_[index] == Role::Mask || inputs.back().scalar_type() == common);
            }
        }
        Terms terms(pass, arguments, roles_, common, row_.traits);
        return {std::visit(Evaluate{terms}, row_.formula), has(PREDICATE) ? c10::kBool : common, std::move(inputs)};
    }

  private:
    bool has(unsigned trait) const { return (row_.traits & trait) == trait; }

    c10::ScalarType common_type(std::span<const c10::IValue> arguments) const {
        at::native::ResultTypeState state;
        bool names_a_mode = false;
        for (size_t index = 0; index < roles_.size(); ++index) {
            const c10::IValue &value = arguments[index];
            names_a_mode |= value.isString();
            if (roles_[index] == Role::Operand && !value.isNone()) {
                state = value.isTensor() ? at::native::update_result_type_state(value.toTensor(), state)
                                         : at::native::update_result_type_state(value.toScalar(), state);
            }
        }
        const c10::ScalarType type = at::native::result_type(state);
        require_element_type(type);
        require(has(trait_of(type)));
        const bool becomes_float = has(TO_FLOAT) && !names_a_mode && !c10::isFloatingType(type);
        return becomes_float ? c10::get_default_dtype_as_scalartype() : type;
    }

    const PointwiseRow &row_;
    const std::optional<size_t> written_;
    std::vector<Role> roles_;
};

// Filled in before the first tensor is on the device, and only read from then on.
auto &pointwise_rows = *new std::unordered_map<Operator, const PointwiseRow *>;

} // namespace

Expr Terms::operator[](size_t index) {
    if (!loaded_[index]) {
        loaded_[index] = load(index);
    }
    return *loaded_[index];
}

Expr Terms::load(size_t index) {
    const c10::IValue &argument = arguments_[index];
    if (roles_[index] == Role::Mask) {
        require(type_of(index) == c10::kBool);
        return pass.load(argument.toTensor());
    }
    if (roles_[index] == Role::Parameter && !argument.isTensor()) {
        require_to_fit(argument.toScalar(), c10::isFloatingType(type) ? wide_type(type) : type);
        return number(argument.toScalar());
    }
    const bool is_single = !argument.isTensor() || argument.toTensor().dim() == 0;
    const bool stays_wide = (traits_ & WIDE_FACTOR) && index == 1 && is_single && c10::isFloatingType(type);
    const c10::ScalarType as = stays_wide ? wide_type(type) : type;
    const bool is_on_device = argument.isTensor() && !argument.toTensor().is_cpu();
    const Expr element =
        argument.isTensor() ? pass.load(argument.toTensor(), as) : pass.scalar(argument.toScalar(), as);
    const Expr rounded = is_on_device ? element : element.cast(element_of(as));
    return type == c10::kBool ? rounded.cast(OPDOCK_I32) : rounded;
}

Expr Terms::stored(size_t index) {
    const std::optional<c10::Scalar> known = on_host(index);
    if (!known) {
        return (*this)[index];
    }
    require_to_fit(*known, type);
    const Expr rounded = pass.scalar(*known, type).cast(element_of(type));
    return type == c10::kBool ? rounded.cast(OPDOCK_I32) : rounded;
}

const c10::IValue &Terms::value(size_t index) const {
    static const c10::IValue none;
    const bool is_absent = index >= arguments_.size() || roles_[index] == Role::Out ||
                           (arguments_[index].isTensor() && !arguments_[index].toTensor().defined());
    return is_absent ? none : arguments_[index];
}

std::optional<c10::Scalar> Terms::on_host(size_t index) const {
    const c10::IValue &argument = arguments_[index];
    if (!argument.isTensor()) {
        return argument.toScalar();
    }
    const at::Tensor &tensor = argument.toTensor();
    return tensor.is_cpu() && tensor.dim() == 0 ? std::optional(tensor.item()) : std::nullopt;
}

c10::ScalarType Terms::type_of(size_t index) const {
    const c10::IValue &argument = arguments_[index];
    return argument.isTensor() ? argument.toTensor().scalar_type() : argument.toScalar().type();
}

void add_pointwise(Table &table, std::span<const PointwiseRow> rows) {
    for (const PointwiseRow &row : rows) {
        for (const Operator &op : table.family(row.family)) {
            add_lowering(op, PointwiseLowering(row, op));
            pointwise_rows.try_emplace(op, &row);
        }
    }
}

PointwiseFormula pointwise_formula(const Operator &op) {
    const auto found = pointwise_rows.find(op);
    if (found == pointwise_rows.end() || op.schema().is_mutable()) {
        return {};
    }
    return std::bind_front(&PointwiseLowering::evaluate, PointwiseLowering(*found->second, op));
}

at::Tensor pointwise_result(at::TensorList inputs, c10::ScalarType type, const at::Tensor &out) {
    at::TensorIteratorConfig config;
    config.check_all_same_dtype(false).add_output(out);
    std::optional<c10::Device> device;
    for (const at::Tensor &input : inputs) {
        if (input.defined() && !input.is_cpu()) {
            config.add_const_input(input);
            device = input.device();
        }
    }
    require(device.has_value());
    ResultIterator iterator;
    iterator.build(config.declare_static_dtype_and_device(type, *device));
    return iterator.output();
}

} // namespace opdock_torch
