#include "fusion/chain.h"

#include "core/profile.h"
#include "lowering/reduction.h"

#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/record_function.h>
#include <c10/core/DeviceGuard.h>

namespace opdock_torch {
namespace {

using Kind = Step::Kind;

// Stands for a step's result in the arguments of later steps.
at::Tensor without_data(at::IntArrayRef sizes, c10::ScalarType type) {
    at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(c10::DispatchKeySet(c10::DispatchKey::Meta),
                                                                 c10::scalarTypeToTypeMeta(type), c10::kMeta);
    tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
    return tensor;
}

at::Tensor new_in_order(const at::Tensor &like, at::IntArrayRef order) {
    require(std::ssize(order) == like.dim());
    at::DimVector strides(order.size());
    int64_t stride = 1;
    for (auto dim = order.rbegin(); dim != order.rend(); ++dim) {
        strides[*dim] = stride;
        stride *= std::max<int64_t>(like.size(*dim), 1);
    }
    return new_tensor(like.sizes(), like.scalar_type(), strides);
}

// The tensors' device. Nothing if they are on several, or if one is more than its data: fake, sparse or lazily negated.
std::optional<c10::Device> device_of_inputs(std::span<const c10::IValue> inputs) {
    std::optional<c10::Device> device;
    for (const c10::IValue &input : inputs) {
        if (!input.isTensor()) {
            continue;
        }
        const at::Tensor &tensor = input.toTensor();
        const bool is_plain = !tensor.key_set().has_any(c10::python_ks | c10::functorch_transforms_ks) &&
                              tensor.has_storage() && !tensor.is_nested() && !tensor.is_neg() && !tensor.is_conj() &&
                              !tensor._is_zerotensor();
        if (!is_plain || (!tensor.is_cpu() && tensor.device() != device.value_or(tensor.device()))) {
            return std::nullopt;
        }
        if (tensor.is_privateuseone()) {
            device = tensor.device();
        }
    }
    return device;
}

bool has_function(const opdock_program &program) {
    constexpr int FUNCTIONS[] = {
        OPDOCK_OPCODE_EXP,   OPDOCK_OPCODE_LOG,  OPDOCK_OPCODE_SIN,    OPDOCK_OPCODE_COS,  OPDOCK_OPCODE_EXPM1,
        OPDOCK_OPCODE_LOG1P, OPDOCK_OPCODE_POW,  OPDOCK_OPCODE_TAN,    OPDOCK_OPCODE_TANH, OPDOCK_OPCODE_ATAN2,
        OPDOCK_OPCODE_ERF,   OPDOCK_OPCODE_ERFC, OPDOCK_OPCODE_LGAMMA,
    };
    return std::ranges::any_of(FUNCTIONS, [&](int opcode) { return (program.opcodes >> opcode & 1) != 0; });
}

} // namespace

// The pass for one call, with its outputs allocated.
class Chain::Call {
  public:
    Call(const Chain &chain, std::vector<c10::IValue> inputs) : values_(std::move(inputs)) {
        const size_t first_step = values_.size();
        values_.reserve(first_step + chain.steps_.size());
        pass_.share_loads();
        for (const Step &step : chain.steps_) {
            add(step);
        }
        for (const ChainOutput &output : chain.outputs_) {
            store(chain.steps_[output.step], values_[first_step + output.step].toTensor(), output.order);
        }
    }

    ChainCost cost() const {
        const opdock_program *program = pass_.builder().finish().get();
        // The program's own count is without repeated instructions, which the limit counts too.
        return {pass_.builder().size(), program->integers, program->reals, has_function(*program)};
    }

    std::vector<at::Tensor> launch() {
        if (!over_) {
            pass_.map();
            return std::move(results_);
        }
        over_->run(pass_, reduction_);
        return {over_->result(results_[0])};
    }

  private:
    using Arguments = c10::SmallVector<c10::IValue, 6>;

    Arguments arguments_of(const Step &step) const {
        Arguments arguments(step.arguments.begin(), step.arguments.end());
        for (const Step::Link &link : step.links) {
            arguments[link.argument] = values_.at(link.value);
        }
        return arguments;
    }

    void add(const Step &step) {
        const Arguments arguments = arguments_of(step);
        switch (step.kind) {
        case Kind::Pointwise:
            return add_pointwise(step.formula(pass_, std::span(arguments.data(), arguments.size())));
        case Kind::Convert:
            return add_copy(arguments[0].toTensor(), arguments[1].toScalarType());
        case Kind::Fill:
            return add_fill(tensor_or_none(arguments[0]), arguments[1].toScalar(), arguments[2].toScalarType());
        case Kind::Write:
            return add_copy(arguments[1].toTensor(), arguments[0].toTensor().scalar_type());
        case Kind::Sum:
            return add_reduction(OPDOCK_REDUCE_SUM, arguments);
        case Kind::Maximum:
            return add_reduction(OPDOCK_REDUCE_MAX, arguments);
        case Kind::Minimum:
            return add_reduction(OPDOCK_REDUCE_MIN, arguments);
        }
    }

    void add_pointwise(const PointwiseValue &computed) {
        at::DimVector sizes;
        for (const at::Tensor &input : computed.inputs) {
            if (input.defined() && input.sizes() != at::IntArrayRef(sizes)) {
                sizes = at::infer_size_dimvector(sizes, input.sizes());
            }
        }
        add_value(computed.value, sizes, computed.type);
    }

    void add_copy(const at::Tensor &from, c10::ScalarType type) {
        add_value(load_to_copy(pass_, from, type), from.sizes(), type);
    }

    void add_fill(const at::Tensor &like, const c10::Scalar &number, c10::ScalarType type) {
        require_to_fit(number, type);
        add_value(pass_.scalar(number, type), like.defined() ? like.sizes() : at::IntArrayRef(), type);
    }

    void add_reduction(int64_t reduction, const Arguments &arguments) {
        const at::Tensor &input = arguments[0].toTensor();
        const c10::ScalarType type = arguments[1].toScalarType();
        over_.emplace(input.sizes(), arguments[2].toIntVector(), arguments[3].toBool());
        reduction_ = reduction;
        const at::Tensor terms = without_data(input.sizes(), type);
        pass_.define(terms, pass_.load(input, type));
        values_.emplace_back(terms);
    }

    // Adds a step's result to the chain's values, rounded as a store and a load would.
    void add_value(const Expr &value, at::IntArrayRef sizes, c10::ScalarType type) {
        const opdock_dtype element = element_of(type);
        const at::Tensor result = without_data(sizes, type);
        pass_.define(result, pass_.constant(value, type).cast(opdock::widened(element)).cast(element));
        values_.emplace_back(result);
    }

    void store(const Step &step, const at::Tensor &value, at::IntArrayRef order) {
        if (over_) {
            results_.push_back(over_->new_kept(value.scalar_type()));
        } else if (step.kind == Kind::Write) {
            results_.push_back(arguments_of(step)[0].toTensor());
            require(at::has_internal_overlap(results_.back()) != at::MemOverlap::Yes);
        } else {
            results_.push_back(new_in_order(value, order));
        }
        pass_.store(results_.back(), pass_.load(value));
    }

    Pass pass_;
    std::vector<c10::IValue> values_;
    std::vector<at::Tensor> results_;
    std::optional<Reduction> over_;
    int64_t reduction_ = 0;
};

Chain::Chain(std::string name, std::vector<Step> steps, std::vector<ChainOutput> outputs)
    : name_(std::move(name)), steps_(std::move(steps)), outputs_(std::move(outputs)) {}

std::optional<std::vector<at::Tensor>> Chain::run(std::vector<c10::IValue> inputs) const {
    const std::optional<c10::Device> device = device_of_inputs(inputs);
    if (!device) {
        return std::nullopt;
    }
    RECORD_FUNCTION(name_.c_str(), c10::ArrayRef<const c10::IValue>(inputs.data(), inputs.size()));
    const c10::DeviceGuard on_device(*device);
    try {
        std::vector<at::Tensor> results;
        const auto launch = [&] { results = Call(*this, std::move(inputs)).launch(); };
        is_profiling ? profile_operator(name_, launch) : launch();
        return results;
    } catch (const Declined &) {
        return std::nullopt;
    }
}

std::optional<ChainCost> Chain::cost(std::vector<c10::IValue> inputs) const {
    try {
        return Call(*this, std::move(inputs)).cost();
    } catch (const Declined &) {
        return std::nullopt;
    }
}

} // namespace opdock_torch
